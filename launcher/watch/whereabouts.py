"""What a worker can tell of where it is. sitecustomize.py loads this when it is first asked."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

# The default is Gloo's. Since torch 2.15, NCCL has one under its backend's name.
RECORDERS = [("_dump_nccl_trace", {}), ("_dump_fr_trace", {}), ("_dump_fr_trace", {"backend": "nccl2"})]
NEIGHBOURS = 3
MOST_GROUPS = 32


def process_groups() -> object:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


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
    handled: dict[int, object] = getattr(sys, "_current_exceptions", dict)()
    error = handled.get(thread)
    error = error[1] if isinstance(error, tuple) else error
    return f"{type(error).__name__}: {error}".splitlines()[0][:200] if isinstance(error, Exception) else ""


def describe(
    start: dict[str, str], main_thread: int, frame: FrameType | None, with_collectives: bool
) -> dict[str, Any]:
    """`start` is the environment that the worker was given."""
    rank = int(start.get("RANK", "0"))
    logs = os.path.dirname(start.get("TORCHELASTIC_ERROR_FILE", ""))
    found = read_flight_recorders(logs and f"{logs}/flight_recorder_{rank}") if with_collectives else {}
    changed = [name for name in ("MASTER_ADDR", "MASTER_PORT") if os.environ.get(name) != start.get(name)]
    found["own_address"] = [f"{name}={os.environ.get(name)}" for name in changed]
    return {**found, "handling": handled_exception(main_thread), **read_waits(frame, rank)}


def describe_exit(start: dict[str, str], main_thread: int) -> dict[str, Any]:
    error, trace, frame = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None), None
    while trace:
        frame, trace = trace.tb_frame, trace.tb_next
    words = f"{error!r} {frame.f_code.co_filename if frame else ''}".lower()
    # Reading the recorder takes a tenth of a second, and any other error speaks for itself.
    is_about_peers = any(word in words for word in ("gloo", "nccl", "distributed"))
    return {**describe(start, main_thread, frame, is_about_peers), "is_exiting": not error}
