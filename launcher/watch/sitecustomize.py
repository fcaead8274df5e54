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
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

# Out of the way of a script that closes every descriptor, and opens its own files under the same numbers.
LOWEST_DESCRIPTOR = 200
# The default is Gloo's. Since torch 2.15, NCCL has one under its backend's name.
RECORDERS = [("_dump_nccl_trace", {}), ("_dump_fr_trace", {}), ("_dump_fr_trace", {"backend": "nccl2"})]
NEIGHBOURS = 3
MOST_GROUPS = 32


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


def process_groups() -> object:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def collectives_started() -> int:
    count = 0
    for group in list(getattr(process_groups(), "pg_map", ())):
        try:
            count += group._get_sequence_number_for_group()
        except Exception:
            continue
    return count


def describe_input(entry: dict[str, Any]) -> str:
    elements = 0
    for shape in entry["input_sizes"]:
        size = 1
        for length in shape:
            size *= length
        elements += size
    return f"{elements} x {entry['input_dtypes'][0]}" if entry.get("input_dtypes") else ""


def summarise(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls around the first that has not finished. Under NCCL, a rank runs far ahead of that."""
    finished = [entry.get("retired") or entry["state"] == "completed" for entry in entries]
    # A receive may be posted long before its sender comes.
    pending = [place for place, done in enumerate(finished) if not done and not entries[place].get("is_p2p")]
    first = pending[0] if pending else len(entries) - 1
    calls: dict[object, dict[str, Any]] = {}
    for place in range(max(first - NEIGHBOURS, 0), min(first + NEIGHBOURS, len(entries))):
        entry = entries[place]
        group, number, is_p2p = str(entry["process_group"][0]), entry["collective_seq_id"], bool(entry.get("is_p2p"))
        # Coalesced calls share a number, and their last entry stands for them all.
        calls[place if is_p2p else (group, number)] = {
            "group": group,
            "name": entry["profiling_name"],
            "number": number,
            "input": describe_input(entry),
            "is_point_to_point": is_p2p,
            "finished": bool(finished[place]),
        }
    return list(calls.values())


def read_flight_recorders(save_as: str) -> dict[str, Any]:
    c10d, pickle = sys.modules.get("torch._C._distributed_c10d"), sys.modules.get("pickle")
    collectives, groups = [], []
    for name, options in RECORDERS:
        try:
            # To name frames, torch imports its compiler, which takes seconds.
            dump = getattr(c10d, name)(includeStackTraces=False, **options)
            record = pickle.loads(dump)  # type: ignore[union-attr]
            calls = summarise(record["entries"])
            collectives += [call for call in calls if call not in collectives]
            groups += [*record.get("pg_config", ()), *(call["group"] for call in calls)]
            if calls and save_as:
                with open(save_as, "wb") as out:
                    out.write(dump)
        except Exception:
            continue
    # Some releases give a group no name there. No list means any group.
    is_whole = len(groups := sorted(set(groups))) <= MOST_GROUPS and "" not in groups
    return {"collectives": collectives, "groups": groups if is_whole else []}


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def read_waits(innermost: FrameType | None, own_rank: int) -> dict[str, Any]:
    """What the script told its process group, and the lock that it waits for."""
    found: dict[str, Any] = {}
    rank = own_rank
    if (default := getattr(process_groups(), "default_pg", None)) is not None:
        found["world_size"], rank = default.size(), default.rank()
    for frame in callers(innermost):
        name, path = frame.f_code.co_name, frame.f_code.co_filename
        if name == "init_process_group" and path.endswith("distributed_c10d.py"):
            given = frame.f_locals
            found.update(world_size=int(given["world_size"]), awaits_env_peers=given["init_method"] == "env://")
            rank = int(given["rank"])
            if (address := str(given["init_method"])).startswith(("tcp:", "file:")):
                found["own_address"] = [f"init_method={address[:200]}"]
        elif name == "wait" and path.endswith("file_baton.py"):
            found["lock_file"] = os.path.abspath(frame.f_locals["self"].lock_file_path)
        elif name == "acquire" and type(lock := frame.f_locals.get("self")).__name__ == "SoftFileLock":
            found["lock_file"] = os.path.abspath(lock.lock_file)  # type: ignore[union-attr]
    return found if rank in (own_rank, -1) else {**found, "other_rank": rank}


def handled_exception(thread: int) -> str:
    """Only Python 3.10 and later tell, and before 3.12 in a tuple."""
    error = getattr(sys, "_current_exceptions", dict)().get(thread)
    error = error[1] if isinstance(error, tuple) else error
    return f"{type(error).__name__}: {error}".splitlines()[0][:200] if isinstance(error, Exception) else ""


class Witness:
    """Answers from a thread of its own, which starts with the import of torch."""

    def __init__(self, stem: str, counts_collectives: bool) -> None:
        self.stem, self.counts_collectives = stem, counts_collectives
        self.pid, self.main_thread, self.rank = os.getpid(), get_ident(), int(os.environ.get("RANK", "0"))
        logs = os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        self.recorder_file = logs and f"{logs}/flight_recorder_{self.rank}"
        self.address = {name: os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")}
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

    def answer(self, suffix: str, frame: FrameType | None, with_collectives: bool, is_exiting: bool = False) -> None:
        found = read_flight_recorders(self.recorder_file) if with_collectives else {}
        changed = [
            f"{name}={os.environ.get(name)}" for name, was in self.address.items() if os.environ.get(name) != was
        ]
        found.update(is_exiting=is_exiting, own_address=changed, handling=handled_exception(self.main_thread))
        leave_note(self.stem + suffix, self.to_json({**found, **read_waits(frame, self.rank)}))

    def serve(self, pipe: int) -> None:
        told = 0
        try:
            identity = os.fstat(pipe)
            while True:
                is_asked = self.questions.poll(500 if self.counts_collectives else None)
                if not os.path.samestat(os.fstat(pipe), identity):
                    return
                with self.in_torch:
                    if self.counts_collectives and (count := collectives_started()) != told:
                        leave_note(self.stem + ".count", told := count)
                    if is_asked:
                        self.answer(".answer", sys._current_frames().get(self.main_thread), b"c" in os.read(pipe, 64))
        except Exception:
            return

    def take_leave(self) -> None:
        """Python ends a thread that outlives it by unwinding, which aborts inside torch. So the lock is kept."""
        if os.getpid() != self.pid or not self.in_torch.acquire(timeout=2):
            return
        try:
            error, trace, frame = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None), None
            while trace:
                frame, trace = trace.tb_frame, trace.tb_next
            words = f"{error!r} {frame.f_code.co_filename if frame else ''}".lower()
            # Reading the recorder takes a tenth of a second, and any other error speaks for itself.
            self.answer(".last", frame, any(word in words for word in ("gloo", "nccl", "distributed")), not error)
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
