"""Lets gpulaunch ask a worker where it is. Nothing here may fail the job, or slow its start."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import faulthandler
import fcntl
import os
import sys

# By name, since gevent replaces them later.
from _thread import allocate_lock, get_ident, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# Out of the way of a script that closes every descriptor, and opens its own files under the same numbers.
LOWEST_DESCRIPTOR = 200
# Only wakes the thread.
NO_QUESTION = b"."


def open_aside(path: str, flags: int) -> int:
    low = os.open(path, flags, 0o600)
    try:
        return fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR)
    finally:
        os.close(low)


def leave_note(path: str, content: object) -> None:
    with open(path + ".partial", "w", encoding="utf-8") as note:
        note.write(str(content))
    os.replace(path + ".partial", path)


def hasten_next_import() -> None:
    """Python spends a seventh of torch's import in looking for garbage, among objects that live for good."""
    import gc

    bootstrap: Any = sys.modules["_frozen_importlib"]
    load = bootstrap._load_unlocked

    def load_without_collecting(spec: ModuleSpec) -> object:
        bootstrap._load_unlocked = load
        if spec.name != "torch":
            return load(spec)
        thresholds = gc.get_threshold()
        gc.set_threshold(0)
        try:
            return load(spec)
        finally:
            # That makes it all old, and so spares the next collections too.
            gc.freeze()
            gc.unfreeze()
            if gc.get_threshold()[0] == 0:
                gc.set_threshold(*thresholds)

    # Tracebacks and warnings pass over the frames of that file.
    load_without_collecting.__code__ = load_without_collecting.__code__.replace(co_filename=load.__code__.co_filename)
    bootstrap._load_unlocked = load_without_collecting


class Witness:
    """Answers from a thread of its own, which starts with the import of torch."""

    def __init__(self, stem: str, stacks: int) -> None:
        self.stem, self.stacks = stem, stacks
        self.pid, self.main_thread = os.getpid(), get_ident()
        given = ("RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE")
        self.given = {name: os.environ[name] for name in given if name in os.environ}
        self.files: dict[str, dict[str, Any]] = {}
        self.counter: Any = None
        self.progress: object = None
        self.has_started = self.is_leaving = False
        self.serving = allocate_lock()

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        if name != "torch":
            return
        self.start()
        try:
            hasten_next_import()
        except Exception:
            return

    def start(self) -> None:
        if self.has_started or os.getpid() != self.pid:
            return
        self.has_started = True
        try:
            # Here and not in the thread, where a fork could copy the import's lock.
            import json
            import select

            self.to_json, self.questions = json.dumps, select.poll()
            if not os.path.exists(self.stem + ".ask"):
                os.mkfifo(self.stem + ".ask", 0o600)
            self.questions.register(pipe := open_aside(self.stem + ".ask", os.O_RDWR | os.O_NONBLOCK), select.POLLIN)
            atexit.register(self.take_leave)
            start_new_thread(self.serve, (pipe,))
        except Exception:
            return

    def ask(self, file: str, function: str, *arguments: object) -> object:
        """Compiling those files would double what this one adds to the start."""
        if file not in self.files:
            with open(os.path.join(os.path.dirname(self.stem), file + ".py"), "rb") as source:
                exec(source.read(), self.files.setdefault(file, {}))
        return self.files[file][function](*arguments)

    def count(self) -> None:
        world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
        if not (groups := dict(getattr(world, "pg_map", {}))) and self.counter is None:
            return
        self.counter = self.counter or self.ask("collectives", "Counter", self.main_thread)
        if (progress := self.counter.look(groups)) != self.progress:
            leave_note(self.stem + ".progress", self.to_json(progress))
            self.progress = progress

    def answer(self, question: bytes) -> None:
        if b"s" in question:
            faulthandler.dump_traceback(self.stacks)
        if question.strip(b"s" + NO_QUESTION):
            frame = sys._current_frames().get(self.main_thread)
            answer = self.ask("whereabouts", "describe", self.given, self.main_thread, frame, b"c" in question)
            leave_note(self.stem + ".answer", self.to_json(answer))

    def serve(self, pipe: int) -> None:
        with self.serving:
            try:
                identity = os.fstat(pipe)
                while True:
                    is_asked = self.questions.poll(500)
                    if self.is_leaving or not os.path.samestat(os.fstat(pipe), identity):
                        return
                    if is_asked:
                        self.answer(os.read(pipe, 64))
                    try:
                        self.count()
                    except Exception:  # a full disk may have room again later
                        continue
            except Exception:
                return

    def end_thread(self) -> bool:
        """Python ends a thread that outlives it by unwinding, which aborts inside torch. Even an idle one gets there,
        when it happens to collect the script's garbage."""
        self.is_leaving = True
        try:
            # By its name, since the script may have closed our descriptor.
            with open(os.open(self.stem + ".ask", os.O_RDWR | os.O_NONBLOCK), "wb", 0) as pipe:
                pipe.write(NO_QUESTION)
        except OSError:
            pass
        return self.serving.acquire(timeout=2)

    def take_leave(self) -> None:
        if os.getpid() != self.pid or not self.end_thread():
            return
        try:
            last = self.ask("whereabouts", "describe_exit", self.given, self.main_thread)
            leave_note(self.stem + ".last", self.to_json(last))
        except Exception:
            return


def answer_signals(all_stacks: int, urgent_stack: int, stacks: int) -> None:
    def dump_stacks_for_gpulaunch(*_: object) -> None:
        faulthandler.dump_traceback(stacks)

    _signal.signal(all_stacks, dump_stacks_for_gpulaunch)
    _signal.siginterrupt(all_stacks, False)
    # As Python exits, the default would let a late question kill it. faulthandler puts back what it found.
    atexit.register(_signal.signal, all_stacks, _signal.SIG_IGN)
    _signal.signal(urgent_stack, _signal.SIG_IGN)
    # This handler takes no GIL, so another thread's frames could change under it.
    faulthandler.register(urgent_stack, stacks, all_threads=False)


def watch() -> None:
    order = os.environ.pop("GPULAUNCH_WATCH_ORDER", "")
    try:
        signals, recorder_size, stem = order.split(":", 2)
        if recorder_size:
            # Past os.environ, so that a default of the script's own still takes effect.
            os.putenv("TORCH_FR_BUFFER_SIZE", recorder_size)
        stacks = open_aside(stem + ".stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if "PYTHONFAULTHANDLER" not in os.environ and not faulthandler.is_enabled():
            faulthandler.enable(stacks)
        all_stacks, urgent_stack = map(int, signals.split(","))
        answer_signals(all_stacks, urgent_stack, stacks)
        # An earlier Python of a wrapper script's has left this.
        if os.path.exists(stem + ".last"):
            os.remove(stem + ".last")
        leave_note(stem + ".pid", os.getpid())
        witness = Witness(stem, stacks)
        if "torch" in sys.modules:
            witness.start()
        else:
            sys.meta_path.insert(0, witness)
    except Exception:
        return


def step_aside() -> None:
    """Leaves no trace for the script's children, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if others := [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != here]:
        os.environ["PYTHONPATH"] = ":".join(others)
    sys.modules["_gpulaunch_watch"] = ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


watch()
# A preloaded worker runs this file by itself.
if __name__ == "sitecustomize":
    step_aside()
