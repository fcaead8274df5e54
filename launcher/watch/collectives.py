"""Counts and times a worker's collectives, from PyTorch's own records. sitecustomize.py loads this once it has any."""

from __future__ import annotations

import math
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

RELAXED_CAPTURE = 2
# Reading a recorder holds the GIL, so a pause of so many times as long follows.
PAUSE_RATIO = 100
SHORTEST_PAUSE = 0.9
STILL_SECONDS = 2
# The agent reads at its own pace, so a note repeats the batches before its own.
BATCHES = 3


def read_recorder(name: str, **options: object) -> list[dict[str, Any]]:
    try:
        # To name frames, torch imports its compiler, which takes seconds.
        dump = getattr(sys.modules["torch._C._distributed_c10d"], name)(includeStackTraces=False, **options)
        return list(sys.modules["pickle"].loads(dump)["entries"])
    except Exception:
        return []


def fit_thread_for_cuda() -> bool:
    """NCCL's recorder asks CUDA about its calls. That must not end a graph's capture, or make a context on GPU 0."""
    try:
        ctypes, torch = sys.modules["ctypes"], sys.modules["torch"]._C
        device = next(filter(torch._cuda_hasPrimaryContext, range(torch._cuda_getDeviceCount())))
        cuda, context, mode = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_int(RELAXED_CAPTURE)
        return not (
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or cuda.cuCtxSetCurrent(context)
            or cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        )
    except Exception:
        return False


def is_finished(entry: dict[str, Any]) -> bool:
    return bool(entry.get("retired") or entry["state"] == "completed")


def describe_call(entry: dict[str, Any]) -> dict[str, Any]:
    is_p2p = bool(entry.get("is_p2p"))
    backend, _, name = entry["profiling_name"].partition(":")
    return {
        "id": entry["record_id"],
        "group": str(entry["process_group"][0]),
        "backend": backend,
        "name": name,
        "number": 0 if is_p2p else entry["collective_seq_id"],
        "is_point_to_point": is_p2p,
        "elements": sum(math.prod(shape) for shape in entry["input_sizes"] or entry["output_sizes"]),
        "started": entry["time_created_ns"],
        "ended": entry.get("time_discovered_completed_ns") or 0,
    }


def call_on_stack(frame: FrameType | None) -> dict[str, Any] | None:
    """No recorder shows a rank that waits to make a group or a communicator."""
    name = ""
    while frame and frame.f_code.co_filename.endswith(("distributed_c10d.py", "c10d_logger.py")):
        name = name if frame.f_code.co_name == "wrapper" else frame.f_code.co_name
        frame = frame.f_back
    return {"name": name, "is_point_to_point": "send" in name or "recv" in name} if name else None


class Counter:
    def __init__(self, main_thread: int) -> None:
        self.main_thread = main_thread
        self.count, self.moved_at, self.next_reading = 0, time.monotonic(), 0.0
        self.timed_count, self.last_id, self.may_ask_cuda = 0, -1, False
        self.batches: list[list[dict[str, Any]]] = []
        self.pending: dict[str, Any] | None = None

    def time_gloo(self) -> None:
        entries = [entry for entry in read_recorder("_dump_fr_trace") if entry["record_id"] > self.last_id]
        # A receive may be posted long before its sender comes, and must not hold up the calls after it.
        while entries and not is_finished(entries[-1]):
            entries.pop()
        waits = [place for place, entry in enumerate(entries) if not is_finished(entry) and not entry.get("is_p2p")]
        if entries := entries[: waits[0] if waits else None]:
            self.last_id = entries[-1]["record_id"]
            self.batches = [*self.batches[1 - BATCHES :], [describe_call(entry) for entry in entries]]

    def find_pending(self, uses_cuda: bool) -> dict[str, Any] | None:
        entries = read_recorder("_dump_fr_trace", onlyActive=True)
        self.may_ask_cuda = self.may_ask_cuda or (uses_cuda and fit_thread_for_cuda())
        if self.may_ask_cuda:
            # The second is NCCL's since torch 2.15.
            entries += read_recorder("_dump_nccl_trace", onlyActive=True)
            entries += read_recorder("_dump_fr_trace", onlyActive=True, backend="nccl2")
        calls = [describe_call(entry) for entry in entries if not is_finished(entry)]
        oldest = min(calls, key=lambda call: (call["is_point_to_point"], call["started"]), default=None)
        blocking = call_on_stack(sys._current_frames().get(self.main_thread))
        return {**oldest, "blocks": blocking is not None} if oldest else blocking

    def look(self, groups: dict[Any, tuple[str, object]]) -> dict[str, Any]:
        count, sizes, started = 0, {}, time.monotonic()
        for group in groups:
            try:
                count += group._get_sequence_number_for_group()
                sizes[group.group_name] = group.size()
            except Exception:
                continue
        if count != self.count:
            self.count, self.moved_at, self.pending = count, started, None
        # NCCL's recorder gives no times: it knows only when its watchdog noticed an end.
        uses_cuda = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
        is_on_gloo = not uses_cuda or all(backend == "gloo" for backend, _store in groups.values())
        if started >= self.next_reading:
            cost = time.thread_time()
            if started - self.moved_at >= STILL_SECONDS:
                self.pending = self.find_pending(uses_cuda)
            elif is_on_gloo and count != self.timed_count:
                self.timed_count = count
                self.time_gloo()
            self.next_reading = started + max(SHORTEST_PAUSE, PAUSE_RATIO * (time.thread_time() - cost))
        calls = [call for batch in self.batches for call in batch]
        return {"count": count, "groups": sizes, "pending": self.pending, "calls": calls}
