"""Finds what the imports made that no two processes may share, and renews it in a worker or objects to forking."""

from __future__ import annotations

import ast
import atexit
import contextlib
import ctypes
import functools
import gc
import os
import random
import shutil
import stat
import sys
import tempfile
import threading
import time
import weakref
from types import ModuleType
from typing import Any, Callable

from preload_imports import Imports, Module, Patches, globals_of
from preload_plan import is_standard

DRAWS = "draws a random value as it is imported, which all workers would share"
REMOVERS = {"remove", "removedirs", "rmdir", "rmtree", "unlink"}
TORCH_DEFAULT_SEED = 67280421310721


def is_from_clock(seed: object) -> bool:
    return isinstance(seed, (int, float)) and any(
        time.time() - 3600 < abs(seed) // 10**digits < time.time() + 1 for digits in (0, 3, 6, 9) if abs(seed) < 1e20
    )


def is_pid_only_compared(files: list[str]) -> bool:
    """That is how code notices a fork. Any other use may put the pid in a name or a seed."""
    trees = []
    for file in files:
        with open(file, "rb") as source, contextlib.suppress(SyntaxError):
            trees.append(ast.parse(source.read()))

    def word(node: ast.AST) -> str:
        return word(node.func) if isinstance(node, ast.Call) else getattr(node, "id", getattr(node, "attr", ""))

    holders = {"getpid"}
    for tree in trees:
        for parent in ast.walk(tree):
            if isinstance(parent, ast.Assign) and word(parent.value) == "getpid":
                holders.update(map(word, parent.targets))
    for tree in trees:
        for parent in ast.walk(tree):
            for child in ast.iter_child_nodes(parent):
                is_use = word(child) in holders and child is not getattr(parent, "func", None)
                is_kept = isinstance(parent, ast.Assign) and (word(child) == "getpid" or child in parent.targets)
                if is_use and not is_kept and not isinstance(parent, ast.Compare):
                    return False
        # The script's own calls are made in the worker.
        holders.discard("getpid")
    return True


def open_files() -> set[str]:
    """Without devices, which have no position or content to share."""
    files = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not stat.S_ISCHR(os.fstat(int(number)).st_mode):
                files.add(os.readlink(f"/proc/self/fd/{number}"))
    return files


def children() -> set[int]:
    pids: set[int] = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/children") as listing:
            pids.update(map(int, listing.read().split()))
    return pids


def has_started_cuda(maps: str) -> bool:
    end = maps.find("\n", maps.find("/libcuda.so")) if "/libcuda.so" in maps else 0
    return bool(end) and ctypes.CDLL(maps[:end].rsplit(None, 1)[1]).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def instances_under(roots: list[dict[str, Any]], kind: type) -> list[Any]:
    """For a type that the garbage collector does not list."""
    seen = {id(globals_of(name)) for name in list(sys.modules)}
    found: list[Any] = []
    level = gc.get_referents(*roots)
    while level:
        new = {id(item): item for item in level if id(item) not in seen}
        seen.update(new)
        found += [item for item in new.values() if issubclass(type(item), kind)]
        level = gc.get_referents(*(item for item in new.values() if not issubclass(type(item), ModuleType)))
    return found


class Generator:
    """One that starts from the system's entropy, unless a module seeds it."""

    def __init__(
        self,
        look: Callable[[], object],
        save: Callable[[], Any],
        load: Callable[[Any], object],
        seed: Callable[..., Any],
    ) -> None:
        self.look, self.save, self.load, self.seed = look, save, load, seed
        self.last_seen = look()
        self.seeder: Module | None = None
        self.seed_value: object = None


class State:
    def __init__(self, imports: Imports, patches: Patches) -> None:
        self.imports, self.patches = imports, patches
        self.own_files: set[str] = set()
        self.own_children: set[int] = set()
        self.searched: set[str] = set()  # for torch's generators
        self.shared: dict[str, Generator] = {}  # the global ones, by module
        self.unseeded: dict[int, tuple[random.Random, object]] = {}
        self.being_seeded: random.Random | None = None
        self.entropies: dict[int, Module] = {}
        self.is_numpy_drawing = False
        self.sequences: list[Any] = []
        self.bit_generators: list[Any] = []
        self.pid_takers: dict[str, Module] = {}
        self.temporaries: list[tuple[str, Module]] = []
        self.seedings: list[tuple[str, Callable[[], object]]] = []

    def watch(self) -> None:
        imports, patches, self.own_files = self.imports, self.patches, open_files()
        imports.watch(patches, self.on_switch)
        self.share(
            "random", Generator(random.getstate, random.getstate, random.setstate, random.seed), [random], "seed"
        )
        patches.around(random.Random, "seed", self.before_seeding, self.after_seeding)
        for owner, name in [(os, "urandom"), (os, "getrandom"), (random, "_urandom")]:
            if hasattr(owner, name):
                patches.after(owner, name, self.note_draw)
        patches.after(os, "getpid", self.note_pid)
        patches.after(tempfile, "mkdtemp", lambda path: self.temporaries.append((path, imports.current)))
        patches.after(tempfile, "_mkstemp_inner", lambda made: self.temporaries.append((made[1], imports.current)))
        patches.after(tempfile, "mktemp", self.note_draw)
        patches.before(atexit, "register", self.note_clean_up)
        patches.before(weakref.finalize, "__init__", lambda _, __, call, /, *a, **k: self.note_clean_up(call))

    def share(self, name: str, generator: Generator, owners: list[Any], function: str) -> None:
        def before(*arguments: object, **options: object) -> None:
            self.look_for_draws(self.imports.current)
            if generator.seeder not in (None, self.imports.current):
                self.imports.object_to("seeds a global random generator that another module has seeded")
            generator.seed_value = next(iter([*arguments, *options.values()]), None)
            generator.seeder = None if generator.seed_value is None else self.imports.current
            if is_from_clock(generator.seed_value):
                self.imports.object_to(DRAWS)

        def after(_: object) -> None:
            generator.last_seen = generator.look()

        self.shared[name] = generator
        for owner in owners:
            self.patches.around(owner, function, before, after)

    def on_switch(self, ran: Module, runs: Module) -> None:
        if not (ran.is_examined and runs.is_examined) and (ran.package != runs.package or "." not in ran.name):
            self.look_for_draws(ran)
        # The rest is for a module that has finished.
        if runs not in self.imports.stack or ran.name in self.shared:
            return
        module: Any = sys.modules.get(ran.name)
        if ran.name == "numpy.random" and hasattr(module, "bit_generator"):
            self.watch_numpy(module)
        elif ran.name == "torch" and hasattr(module, "default_generator"):
            self.watch_torch(module)

    def watch_numpy(self, numpy: Any) -> None:
        def look() -> object:
            _, key, *position = numpy.get_state()
            return key.tobytes(), position

        def before(_: int) -> None:
            self.is_numpy_drawing = True

        def after(entropy: int) -> None:
            self.is_numpy_drawing = False
            self.entropies[entropy] = self.imports.current

        self.share("numpy.random", Generator(look, numpy.get_state, numpy.set_state, numpy.seed), [numpy], "seed")
        self.patches.around(numpy.bit_generator, "randbits", before, after)

    def watch_torch(self, torch: Any) -> None:
        own = torch.default_generator
        generator = Generator(lambda: own.get_state().tolist(), own.get_state, own.set_state, torch.manual_seed)
        self.share("torch", generator, [torch, torch.random], "manual_seed")

    def look_for_draws(self, module: Module) -> None:
        """Made since the last look, during which only `module` ran, or others of its kind."""
        for generator in self.shared.values():
            before, generator.last_seen = generator.last_seen, generator.look()
            is_own = generator.seeder and generator.seeder.package == module.package
            if before != generator.last_seen and not is_own and not module.is_examined:
                self.imports.object_to("draws from a global random generator that it has not seeded", module)
        for key, (instance, before) in self.unseeded.items():
            self.unseeded[key] = instance, random.Random.getstate(instance)
            if before != self.unseeded[key][1] and not module.is_examined:
                self.imports.object_to(DRAWS, module)

    def before_seeding(self, instance: random.Random, a: object = None, version: int = 2) -> None:
        if self.unseeded.get(id(instance)):
            self.look_for_draws(self.imports.current)
            del self.unseeded[id(instance)]
        # tempfile makes a new one in each process.
        is_tempfiles = sys._getframe(3).f_globals is vars(tempfile)
        self.being_seeded = instance if a is None and not is_tempfiles else None
        if is_from_clock(a):
            self.imports.object_to(DRAWS)

    def after_seeding(self, _: None) -> None:
        if (instance := self.being_seeded) is not None:
            self.unseeded[id(instance)] = instance, random.Random.getstate(instance)

    def note_draw(self, _: object) -> None:
        if not self.imports.current.is_examined and not self.is_numpy_drawing:
            self.imports.object_to(DRAWS)

    def note_pid(self, _: int) -> None:
        caller = sys._getframe(2)
        module = self.imports.modules.get(caller.f_globals.get("__name__", ""))
        if module and not module.is_examined and not is_standard(caller.f_code.co_filename):
            self.pid_takers[module.name] = module

    def note_clean_up(self, call: Any, /, *_: object, **__: object) -> None:
        call = call.func if isinstance(call, functools.partial) else call
        words = {getattr(call, "__name__", ""), *getattr(getattr(call, "__code__", None), "co_names", ())}
        # A TemporaryDirectory is judged by whether it is still there.
        is_tempfiles = getattr(call, "__module__", "") == "tempfile"
        if words & REMOVERS and not is_tempfiles and not self.imports.current.is_examined:
            self.imports.object_to("removes files at exit, and a restart would not make them again")

    def remove_temporaries(self) -> None:
        """No worker will use them, and the agent kills this process before it can clean up."""
        for path, _ in self.temporaries:
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)

    def reap_own_children(self) -> None:
        while self.own_children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.own_children.pop(), 0)

    def passing_obstacle(self) -> str:
        """What the process holds at this moment that a fork would share or lose. Empty if nothing."""
        with open("/proc/self/maps", errors="replace") as file:
            maps = file.read()
        if has_started_cuda(maps):
            return "a module started CUDA"
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            return f"a module started the thread {thread.name}"
        for path, module in self.temporaries:
            if os.path.lexists(path):
                return f"{module.name} made {os.fsdecode(path)}, which all workers would share"
        for name in sorted(open_files() - self.own_files):
            return f"a module left {name} open, which all workers would share"
        if " rw-s " in maps and any(" rw-s " in line and "/dev/nvidia" not in line for line in maps.splitlines()):
            return "a module made shared memory or a lock between processes, which all workers would share"
        return "a module started a process" if children() - self.own_children else ""

    def conclude(self, script: str) -> None:
        """Wherever workers might be forked."""
        object_to = self.imports.object_to
        self.imports.problem = self.imports.problem or self.passing_obstacle()
        for module in self.pid_takers.values():
            files = [module.file, *filter(os.path.isfile, [script])]
            if not module.file.endswith(".py") or not is_pid_only_compared(files):
                object_to("keeps its pid, which would not be a worker's", module)
        self.pid_takers, self.seedings = {}, []
        for generator in self.shared.values():
            if generator.seeder:
                # Seeding reaches further than the saved state: to the GPUs' generators, for torch.
                self.seedings.append((generator.seeder.name, functools.partial(generator.seed, generator.seed_value)))
                self.seedings.append((generator.seeder.name, functools.partial(generator.load, generator.save())))
        if self.entropies:
            self.find_numpy_generators(sys.modules["numpy.random"])
        if "torch" in self.shared:
            self.find_torch_generators(sys.modules["torch"])

    def find_numpy_generators(self, numpy: Any) -> None:
        kinds = (numpy.SeedSequence, numpy.BitGenerator)
        objects = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
        self.sequences = [
            item for item in objects if type(getattr(item, "entropy", None)) is int and item.entropy in self.entropies
        ]
        bit_generators = [item for item in objects if isinstance(item, numpy.BitGenerator)]
        self.bit_generators = [item for item in bit_generators if item._seed_seq in self.sequences]
        for item in self.bit_generators:
            if flatten(item.state) != flatten(type(item)(item._seed_seq).state):
                self.imports.object_to(DRAWS, self.entropies[item._seed_seq.entropy])
        kept = {sequence.entropy for sequence in self.sequences}
        lost = [module for entropy, module in self.entropies.items() if entropy not in kept and not module.is_examined]
        # RandomState(seed) takes entropy too, and throws it away.
        wasteful = [item for item in bit_generators if item._seed_seq is None]
        if len(lost) > sum(item is not numpy.mtrand._rand._bit_generator for item in wasteful):
            self.imports.object_to(DRAWS, lost[0])
        for entropy, module in self.entropies.items():
            if any(type(value) is int and value == entropy for value in globals_of(module.name).values()):
                self.imports.object_to(DRAWS, module)

    def find_torch_generators(self, torch: Any) -> None:
        """A new one always has the same seed. One from seed() has 64 bits, and cannot be told from a chosen one."""
        new = [m for m in self.imports.modules.values() if not m.is_examined and m.name not in self.searched]
        self.searched.update(module.name for module in new if module not in self.imports.stack)
        users = [
            m for m in new if any(value is torch or value is torch.Generator for value in globals_of(m.name).values())
        ]
        for item in instances_under([globals_of(module.name) for module in users], torch.Generator) if users else ():
            seed = item.initial_seed()
            is_random = is_from_clock(seed) or (seed >= 2**32 and seed != TORCH_DEFAULT_SEED)
            if is_random and item is not torch.default_generator:
                self.imports.object_to("has a torch.Generator with a random seed, which all workers would share")

    def renew(self) -> None:
        """In a new worker. Python has seeded its global generator at the fork."""
        for instance, _ in self.unseeded.values():
            random.Random.seed(instance)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed()
        if "torch" in self.shared:
            sys.modules["torch"].default_generator.seed()
        # Sequences that were spawned from one another stay related.
        entropies = {entropy: random.SystemRandom().getrandbits(128) for entropy in self.entropies}
        for sequence in self.sequences:
            sequence.__init__(**{**sequence.state, "entropy": entropies[sequence.entropy]})
        for item in self.bit_generators:
            item.state = type(item)(item._seed_seq).state
        for name in ("multiprocessing.process", "multiprocess.process"):
            if process := sys.modules.get(name):
                process.current_process().authkey = os.urandom(32)


def flatten(state: Any) -> object:
    if isinstance(state, dict):
        return {key: flatten(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
