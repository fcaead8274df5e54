"""Preloads by default: makes a script's first imports in its own order, and keeps those that a fork cannot change.

Now and then a copy of the process is set aside. If an import turns out to be unsafe, the last copy takes over. One that
was made within an import forks the workers from there, and each finishes that import by itself.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import ctypes
import importlib
import io
import os
import signal
import stat
import sys
import time
from typing import Any, Callable, NoReturn

from preload_imports import BOOTSTRAP, Imports, Patches, assign, globals_of, mentions
from preload_plan import EXAMINED, NEVER_FORKED, Plan, Step, hiding_file, is_standard, is_users_own
from preload_state import State, children, open_files
from preload_worker import die_with_parent

# A copy costs a fork and the page faults after it, and all work since the last one may be lost.
SECONDS_BETWEEN_COPIES = 0.3
SHARE_BETWEEN_COPIES = 0.2
# With this, torch.cuda.is_available() asks NVML, and leaves CUDA unstarted.
ASKS_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Its owner stops it at a fork, and does without it in the child.
ALLOCATORS_THREAD = "jemalloc_bg_thd"
NAMES_OF_A_RANK = ("\0RANK\0", "LOCAL_RANK\0", "WORLD_SIZE\0")
LARGEST_SEARCHED_LIBRARY = 8 << 20


class Unsafe(BaseException):
    """Like an interrupt, it passes a package's handlers, and lets it release its locks."""


def stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return (status.st_ino, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else ()


def threads_that_a_fork_would_lose() -> list[str]:
    """OpenBLAS ends its own before a fork. A child that needs one of OpenMP's waits for ever."""
    if len(os.listdir("/proc/self/task")) > 1:
        os.waitpid(os.fork() or os._exit(0), 0)
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            names.append(name.read().strip())
    return [name for name in names if name != ALLOCATORS_THREAD]


class Copy:
    """A child that waits until it is told to take over, and why."""

    def __init__(self) -> None:
        self.reason = ""
        orders, self.orders = os.pipe()
        self.pid = os.fork()
        os.close(orders if self.pid else self.orders)
        if self.pid == 0:
            die_with_parent()
            with open(orders, "rb") as pipe:
                self.reason = os.fsdecode(pipe.read()) or os._exit(0)

    def dismiss(self) -> None:
        os.close(self.orders)
        os.kill(self.pid, signal.SIGKILL)

    def hand_over(self, reason: str) -> NoReturn:
        """This process is the one that the agent owns, so it stays, without what it has loaded."""
        os.write(self.orders, os.fsencode(reason))
        os.execv(sys.executable, [sys.executable, "-Sc", f"import os; os.waitpid({self.pid}, 0)  # gpulaunch"])


class Failure:
    """Gives the script's own import the error that a worker met as it finished that import."""

    def __init__(self, package: str, error: BaseException) -> None:
        self.package, self.error = package, error

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        sys.meta_path.remove(self)
        if name.partition(".")[0] == self.package:
            raise self.error


class Steps:
    def __init__(self, given: dict[str, Any], plan: Plan) -> None:
        self.plan, self.ending = plan, plan.ending
        self.imports, self.patches = Imports(given["read_by_libraries"]), Patches()
        self.state = State(self.imports, self.patches)
        self.workers_variables, self.terminals = tuple(given["workers_variables"]), given["terminals"]
        self.done: list[Step] = []
        self.copy: Copy | None = None
        self.files: dict[str, tuple[int, ...]] = {}
        self.searched: set[bytes] = set()
        self.environment = dict(os.environ)
        self.started = time.monotonic()
        self.next_copy = self.started + SECONDS_BETWEEN_COPIES
        self.half_done = ""

    def watch(self) -> None:
        self.state.watch()
        self.imports.on_look_up = self.note_look_up
        self.patches.before(BOOTSTRAP, "_load_unlocked", self.admit)
        for owner in (builtins, io):
            self.patches.before(owner, "open", self.note_reading)
        # Logging packages decide on colours as they load.
        for stream, is_terminal in zip((sys.stdout, sys.stderr), self.terminals):
            self.patches.replace(stream, "isatty", lambda answer=is_terminal: answer)
        isatty = os.isatty
        self.patches.replace(
            os, "isatty", lambda number: self.terminals[number - 1] if 0 < number < 3 else isatty(number)
        )

    def refuse(self, deed: str) -> NoReturn:
        self.imports.object_to(deed)
        raise Unsafe

    def admit(self, spec: Any) -> None:
        if self.imports.problem:
            raise Unsafe
        if spec.has_location and is_users_own(spec.origin):
            self.refuse(f"imports {spec.name}, which is the job's own code")
        if spec.name in NEVER_FORKED:
            self.refuse(f"imports {spec.name}, which does not survive a fork")
        if spec.has_location and not is_standard(spec.origin):
            if self.wants_copy_before(spec.name) and self.set_copy_aside():
                self.half_done = f"{self.plan.steps[len(self.done)]} up to {spec.name}"
                self.finish()
            self.files[spec.origin] = stamp(spec.origin)

    def note_look_up(self, name: str) -> None:
        # At once, since with a RANK that the launcher inherited, it could go on to join the job.
        if name.startswith(self.workers_variables):
            self.refuse(f"reads {name} as it is imported, which only a worker has")

    def note_reading(self, file: Any = 0, mode: str = "r", *_: object, **__: object) -> None:
        if not isinstance(file, int) and mode in ("r", "rb", "rt"):
            path = os.path.abspath(os.fsdecode(file))
            if not path.startswith(("/proc/", "/sys/")):
                self.files[path] = stamp(path)

    def examine(self) -> None:
        self.state.look_for_draws(self.imports.current)
        self.state.conclude(sys.argv[0])
        for name in threads_that_a_fork_would_lose():
            self.imports.object_to(f"started a native thread ({name})")
        for module in self.imports.modules.values():
            for library in set(() if module.is_examined else module.libraries) - self.searched:
                self.searched.add(library)
                is_small = os.path.isfile(library) and os.path.getsize(library) <= LARGEST_SEARCHED_LIBRARY
                if is_small and any(mentions(library, name) for name in NAMES_OF_A_RANK):
                    self.imports.object_to("has native code that may read a worker's rank as it loads", module)
        if self.imports.problem:
            raise Unsafe

    def wants_copy_for(self, step: Step) -> bool:
        is_loaded = step.module in sys.modules and globals_of(step.module).keys() >= set(step.names)
        is_due = not self.copy or time.monotonic() > self.next_copy
        return is_due and not step.is_standard and not is_loaded and any(not each.is_standard for each in self.done)

    def wants_copy_before(self, module: str) -> bool:
        imports = self.imports
        if time.monotonic() < self.next_copy or module.partition(".")[0] in EXAMINED:
            return False
        # A worker could not take back a variable that the script was to read first.
        if len(imports.stack) < 2 or self.plan.steps[len(self.done)].read_before:
            return False
        # Half of torch is of no use to anyone.
        if any(each.name == "torch" for each in imports.stack):
            return False
        self.next_copy = time.monotonic() + SECONDS_BETWEEN_COPIES
        # Within an import, a file may well be open for a moment.
        return not self.state.passing_obstacle() and not threads_that_a_fork_would_lose()

    def set_copy_aside(self) -> bool:
        """True in the copy, once it is to take over."""
        self.examine()
        if self.copy:
            self.copy.dismiss()
        now = time.monotonic()
        self.next_copy = now + max(SECONDS_BETWEEN_COPIES, SHARE_BETWEEN_COPIES * (now - self.started))
        sizes = [os.fstat(stream).st_size for stream in (1, 2)]
        copy = Copy()
        if copy.pid:
            self.copy, self.state.own_files = copy, open_files()
            self.state.own_children.add(copy.pid)
            return False
        # The files are shared, and have what the unsafe import printed.
        for stream, size in enumerate(sizes, 1):
            os.ftruncate(stream, size)
        self.ending, self.copy, self.state.own_children = copy.reason, None, set()
        return True

    def make(self, step: Step, names: dict[str, Any]) -> None:
        assigned = len(self.imports.assignments)
        try:
            exec(compile(ast.Module([step.statement], []), step.file, "exec", dont_inherit=True), names)
        except (Exception, SystemExit) as error:
            if not self.half_done:
                self.refuse(f"failed in the import of {step.module}: {error!r}")
            sys.meta_path.insert(0, Failure(step.module.partition(".")[0], error))
        if self.half_done:
            return
        for module, name, _ in self.imports.assignments[assigned:]:
            if name in step.read_before:
                self.imports.object_to(
                    f"sets {name}, which the script has read by then", self.imports.modules.get(module)
                )
        if self.imports.problem:
            raise Unsafe
        self.done.append(step)

    def make_all(self) -> None:
        names = {"__name__": "__main__"}
        if file := hiding_file(self.plan.loaded_at_start):
            self.imports.problem = f"{file} hides a standard module"
            raise Unsafe
        for step in self.plan.steps:
            if self.wants_copy_for(step) and self.set_copy_aside():
                return
            self.make(step, names)
            if self.half_done:
                return
        self.examine()

    def serve(self, fork_workers: Callable[[], None]) -> None:
        """Returns only in a worker."""
        self.fork_workers = fork_workers
        os.environ.setdefault(ASKS_NVML, "1")
        self.watch()
        with contextlib.suppress(Unsafe):
            self.make_all()
        if not self.half_done:
            self.finish()

    def finish(self) -> None:
        self.patches.undo(copies_in=self.imports.modules)
        self.imports.take_back_assignments(self.environment)
        assign(ASKS_NVML, self.environment.get(ASKS_NVML))
        if self.imports.problem:
            self.state.remove_temporaries()
            for child in children() - self.state.own_children:
                os.kill(child, signal.SIGKILL)
        if self.copy:
            self.copy.hand_over(self.imports.problem) if self.imports.problem else self.copy.dismiss()
        self.fork_workers()
        self.begin_worker()

    def summary(self) -> str:
        steps = [str(step) for step in self.done if not step.is_standard]
        imported = ", ".join(dict.fromkeys(filter(None, [*steps, self.half_done])))
        return f"{imported}; the list ends as {self.ending}" if self.ending else imported

    def staleness(self) -> str:
        """Why an ordinary start would now import something else. Empty if it would not."""
        importlib.invalidate_caches()
        changed = next((path for path, before in self.files.items() if stamp(path) != before), "")
        if changed := changed or hiding_file(self.plan.loaded_at_start):
            return f"{changed} has changed"
        again = Plan(self.plan.python, self.plan.loaded_at_start)
        return "" if again.essence == self.plan.essence else "the script's first lines have changed"

    def begin_worker(self) -> None:
        """Its script makes these imports before anything else."""
        for _, name, value in self.imports.assignments:
            assign(name, value)
        for _, seed in self.state.seedings:
            seed()
        # That fixes which GPUs it sees, whatever the script sets later.
        if ASKS_NVML not in self.environment and any(
            ASKS_NVML in module.variables for module in self.imports.modules.values()
        ):
            with contextlib.suppress(OSError):
                ctypes.CDLL("libcuda.so.1").cuInit(0)
