"""Fails each spawn, pipe, socket, thread and file write of the launcher in turn, in a job that restarts."""

import os
import random
import struct
import tempfile
from pathlib import Path

import pytest

from harness import STANDINS, Sandbox, processes_in, site_plugin, unsanitized, wait_until
from machines import give_gpus

pytestmark = unsanitized

# In the stand-in's order, with the system's words for the failure.
KINDS = {
    "spawn": "Resource temporarily unavailable",
    "pipe": "Too many open files",
    "socket": "Too many open files",
    "thread": "Resource temporarily unavailable",
    "file write": "No space left on device",
}
WORKER = """
    print("attempt", attempt := os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt == "0" and rank == 1:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    ready(f"{attempt}.{rank}")
"""
DEADLINE = 90


def launch(kind=None, at=0):
    """Returns the number of calls of each kind, and what was wrong with the launch."""
    with tempfile.TemporaryDirectory() as directory:
        box = Sandbox(Path(directory))
        try:
            return launch_in(box, kind, at)
        finally:
            box.close()


def launch_in(box, kind, at):
    give_gpus(box, 2)
    counts = box.directory / "counts"
    counts.write_bytes(bytes(4 * len(KINDS)))
    number = list(KINDS).index(kind) if kind else -1
    env = {
        "LD_PRELOAD": STANDINS / "faults/libfaults.so.1",
        "FAULT_COUNTS": counts,
        "FAULT_KIND": number,
        "FAULT_AT": at,
    }
    flags = [
        "--nodes=2",
        "--max-restarts=1",
        "--hang-timeout=99",
        "--tee=3",
        "--log-dir=logs",
        "--report=r",
        "--events=e",
    ]
    job = box.start(*flags, *site_plugin(box, inspect={}, diagnose={}, cleanup={}), box.script(WORKER), env=env)
    wait_until(lambda: not job.running, f"the job in which {kind} {at} fails", DEADLINE)

    status, problems = job.process.returncode, []
    if status == 0 and not (box.exists("1.0.pid") and box.exists("1.1.pid")):
        problems.append("success without the work")
    if status != 0 and (not kind or KINDS[kind] not in job.err):
        problems.append(f"status {status} without the cause")
    if left := processes_in(box.directory):
        problems.append(f"processes left: {left}")
    if left := [*(box.directory / "tmp").iterdir(), *box.directory.glob("r.*")]:
        problems.append(f"files left: {left}")
    made = dict(zip(KINDS, struct.unpack(f"{len(KINDS)}i", counts.read_bytes()), strict=True))
    return made, [f"{kind} {at}: {problem}\n{job.err[-1500:]}" for problem in problems]


@pytest.fixture(scope="module")
def calls():
    made, problems = launch()
    assert problems == []
    assert min(made.values()) > 0
    return made


def fail_in_turn(kind, places):
    results = {at: launch(kind, at) for at in places}
    problems = [problem for _, found in results.values() for problem in found]
    assert not problems, "\n".join(problems)
    # The number of calls varies a little from run to run.
    assert sum(made[kind] >= at for at, (made, _) in results.items()) > len(results) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_of_the_calls_fails(calls, kind):
    dice = random.Random(int(os.environ.get("GPULAUNCH_TESTS_SEED", 1)))
    fail_in_turn(kind, dice.sample(range(1, calls[kind] + 1), min(calls[kind], 8)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_call_fails(calls, kind):
    print(f"{calls[kind]} calls")
    fail_in_turn(kind, range(1, calls[kind] + 1))
