"""Lets gpulaunch ask a worker where it is. Nothing here may fail the job, or slow its start."""

from __future__ import annotations

import atexit
import faulthandler
import fcntl
import os
import sys

# By name, since gevent replaces them later.
from _thread import allocate_lock, get_ident, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Out of the way of a script that closes every descriptor, and opens its own files under the same numbers.
LOWEST_DESCRIPTOR = 200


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


class Witness:
    """Answers from a thread of its own, which starts with the import of torch."""

    def __init__(self, stem: str, counts_collectives: bool) -> None:
        self.stem, self.counts_collectives = stem, counts_collectives
        self.pid, self.main_thread = os.getpid(), get_ident()
        given = ("RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE")
        self.given = {name: os.environ[name] for name in given if name in os.environ}
        self.whereabouts: dict[str, Any] = {}
        self.has_started = False
        self.in_torch = allocate_lock()

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        if name == "torch":
            self.start()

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

    def ask(self, function: str, *arguments: object) -> object:
        """Compiling that file would double what this one adds to the start."""
        if not self.whereabouts:
            with open(os.path.join(os.path.dirname(self.stem), "whereabouts.py"), "rb") as source:
                exec(source.read(), self.whereabouts)
        return self.whereabouts[function](*arguments)

    def serve(self, pipe: int) -> None:
        told: object = 0
        try:
            identity = os.fstat(pipe)
            while True:
                is_asked = self.questions.poll(500 if self.counts_collectives else None)
                if not os.path.samestat(os.fstat(pipe), identity):
                    return
                with self.in_torch:
                    if self.counts_collectives and (count := self.ask("collectives_started")) != told:
                        leave_note(self.stem + ".count", told := count)
                    if is_asked:
                        frame, with_collectives = sys._current_frames().get(self.main_thread), b"c" in os.read(pipe, 64)
                        answer = self.ask("describe", self.given, self.main_thread, frame, with_collectives)
                        leave_note(self.stem + ".answer", self.to_json(answer))
                        del frame  # or its tensors would live until the next question
        except Exception:
            return

    def take_leave(self) -> None:
        """Python ends a thread that outlives it by unwinding, which aborts inside torch. So the lock is kept."""
        if os.getpid() != self.pid or not self.in_torch.acquire(timeout=2):
            return
        try:
            leave_note(self.stem + ".last", self.to_json(self.ask("describe_exit", self.given, self.main_thread)))
        except Exception:
            return


def watch() -> None:
    order = os.environ.pop("GPULAUNCH_WATCH_ORDER", "")
    try:
        signal, counts_collectives, stem = order.split(":", 2)
        stacks = open_aside(stem + ".stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if "PYTHONFAULTHANDLER" not in os.environ and not faulthandler.is_enabled():
            faulthandler.enable(stacks)
        # The handler needs no GIL, so it answers from inside any call.
        faulthandler.register(int(signal), stacks)
        # An earlier Python of a wrapper script's has left this.
        if os.path.exists(stem + ".last"):
            os.remove(stem + ".last")
        leave_note(stem + ".pid", os.getpid())
        witness = Witness(stem, counts_collectives == "1")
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
