"""A job's failure as an exception, in the shape of torch's."""

from __future__ import annotations

import functools
import importlib
import signal
import sys
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

NOT_AVAILABLE = "<N/A>"


@dataclass
class ProcessFailure:
    local_rank: int
    pid: int
    exitcode: int  # negative for a signal
    host: str
    exception: str  # "Type: text", where there is one
    traceback: str  # or else the worker's last output
    error_file: str = NOT_AVAILABLE
    timestamp: int = field(default_factory=lambda: int(time.time()))

    @property
    def message(self) -> dict[str, Any]:
        return {
            "message": self.exception,
            "extraInfo": {"py_callstack": self.traceback, "timestamp": str(self.timestamp)},
        }

    @property
    def error_file_data(self) -> dict[str, Any]:
        return {"message": self.message}

    def signal_name(self) -> str:
        return next((known.name for known in signal.Signals if known == -self.exitcode), NOT_AVAILABLE)

    def timestamp_isoformat(self) -> str:
        return datetime.fromtimestamp(self.timestamp).isoformat(sep="_")


class ChildFailedError(Exception):
    """Its text is gpulaunch's report. `failures` has the one that caused the rest, under -1 where no rank did."""

    def __init__(self, name: str, failures: dict[int, ProcessFailure], report: str, status: int, cause_id: str) -> None:
        # Not super(): torch's class may come next, and would write a report of its own.
        Exception.__init__(self, f"{name} FAILED: {report}")
        self.name, self.failures, self.report, self.status, self.cause_id = name, failures, report, status, cause_id

    def get_first_failure(self) -> tuple[int, ProcessFailure]:
        return next(iter(self.failures.items()))

    def format_msg(self, *_: str, **__: str) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_error, (self.name, self.failures, self.report, self.status, self.cause_id)


@functools.lru_cache(maxsize=None)
def _also_torchs() -> type[ChildFailedError]:
    try:
        theirs = importlib.import_module("torch.distributed.elastic.multiprocessing.errors").ChildFailedError
    except ImportError:
        return ChildFailedError
    return type("ChildFailedError", (ChildFailedError, theirs), {"__module__": "gpulaunch"})


def _make_error(*fields: Any) -> ChildFailedError:
    # Code that catches torch's class has imported torch.
    return (_also_torchs() if "torch" in sys.modules else ChildFailedError)(*fields)


def error_from(name: str, status: int, report: str, failure: dict[str, Any] | None) -> ChildFailedError:
    """`failure` is as in gpulaunch's JSON report."""
    failure = failure or {}
    first = ProcessFailure(
        local_rank=failure.get("local_rank", -1),
        pid=failure.get("pid", 0),
        exitcode=-failure.get("signal", 0) or status,
        host=failure.get("host", ""),
        exception=failure.get("exception") or report.partition("\n")[0],
        traceback=failure.get("output", ""),
    )
    cause_id = (failure.get("diagnosis") or {}).get("id", "")
    return _make_error(name, {failure.get("rank", -1): first}, report, status, cause_id)
