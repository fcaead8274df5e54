"""What it costs to be able to explain a failure: the hook, the evidence, and the time to the first line."""

import functools
import operator
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from launchers import commands_of, running
from measures import BINARY, NO_GPU, Scoreboard, alternate, seconds
from starting import WORKER, await_all_reduces, restart_seconds

WATCH = ["--watch=on", "--watch=off"]


def first_line_seconds() -> float:
    with tempfile.NamedTemporaryFile() as log, tempfile.NamedTemporaryFile("r") as console:
        command = ["sh", "-c", f'exec "$@" 2>{console.name}', "sh", BINARY, "--nodes=3", WORKER, log.name, "cpu"]
        with running([command], NO_GPU) as (job,):
            victim, _ = await_all_reduces(log.name, 3)
            if not victim:
                raise subprocess.TimeoutExpired(command, 0)
            crashed, said = time.monotonic(), ""
            os.kill(victim, signal.SIGSEGV)
            while "killed by SIGSEGV" not in (said := said + console.read()):
                if job.poll() is not None:
                    sys.exit("The crash was not reported")
                time.sleep(0.002)
            return time.monotonic() - crashed


def failure(board: Scoreboard) -> None:
    (line,) = alternate(5, {"crash to its first line": first_line_seconds})
    print(f"3 nodes: {line}")
    board.hold("seconds", line.median, at_most=1)

    on, off = alternate(
        7, {flag: functools.partial(restart_seconds, commands_of(BINARY, flag), 3, "cpu") for flag in WATCH}
    )
    board.compare("Worker killed to next all-reduce", on, off)
    board.hold("seconds for the evidence", on.median - off.median, at_most=0.1)

    with tempfile.NamedTemporaryFile(suffix=".py") as empty:
        on, off = alternate(
            201, {flag: functools.partial(seconds, [BINARY, flag, "--check=off", empty.name], NO_GPU) for flag in WATCH}
        )
    board.compare("An empty script", on, off)
    # Turn by turn, since a machine's speed drifts by more than the hook costs.
    board.hold("seconds for the hook", statistics.median(map(operator.sub, on.runs, off.runs)), at_most=0.01)
