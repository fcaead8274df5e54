"""The files that a caller and its workers trade, in a directory that only their user can open.

gpulaunch takes those named in.* to other hosts, and brings those named out.* back.
"""

from __future__ import annotations

import io
import marshal
import types
from pathlib import Path

DIRECTORY_VARIABLE = "GPULAUNCH_INTERNAL_CALL"
CALLER_VARIABLE = "GPULAUNCH_INTERNAL_CALLER"
CONTEXT, CALL, SOURCE = "in.context", "in.call", "in.source.py"
OUTCOME, ERROR = "out.outcome", "out.error"
LARGEST_PICKLE = 256 << 20


def result_file(directory: Path, attempt: int, rank: int) -> Path:
    return directory / f"out.result.{attempt}.{rank}"


def pickled(value: object, what: str) -> bytes:
    # Not at the top, so that python -m gpulaunch starts without it.
    import cloudpickle

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        # cloudpickle drops the name of a function's file, which tracebacks, stacks and inspect need.
        def reducer_override(self, part: object) -> object:
            if isinstance(part, types.CodeType):
                return marshal.loads, (marshal.dumps(part),)
            return super().reducer_override(part)

    Pickler(file := io.BytesIO()).dump(value)
    content = file.getvalue()
    if len(content) > LARGEST_PICKLE:
        raise ValueError(
            f"{what} is {len(content) / 2**20:.1f} MiB as a pickle, and the limit is {LARGEST_PICKLE >> 20} MiB."
            " Save it to a file, and pass the path"
        )
    return content
