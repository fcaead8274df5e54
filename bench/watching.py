"""How soon the watch names a rank, and what it costs."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from launchers import job_seconds, running
from measures import BINARY, NO_GPU, ONE_GPU, ROOT, Sample, Scoreboard, wait_for

LOOPS = str(ROOT / "tests" / "e2e" / "training_loops.py")
TIMED = str(Path(__file__).with_name("timed_steps.py"))
PATIENCE = 60
RANKS = 3


def seconds_to_name(env: Mapping[str, str], kind: str, file: str, order: str = "") -> float:
    """From the start of rank 1's fault. Naming any other rank is a failure."""
    with tempfile.TemporaryDirectory() as directory:
        here = Path(directory)

        def named() -> list[list[int]]:
            events = map(json.loads, (here / "events").read_text().split("\n")[:-1])
            return [event["ranks"] for event in events if event.get("id", "").startswith("watch.")]

        command = ["env", "-C", directory, BINARY, f"--nodes={RANKS}", "--events=events", LOOPS, kind, "--pause=0.2"]
        with running([command], env):
            wait_for(lambda: len(list(here.glob("*.pid"))) == RANKS, PATIENCE)
            (here / file).write_text(order)
            seconds = wait_for(named, PATIENCE)
            return seconds if named() == [[1]] else math.nan


def naming(board: Scoreboard, env: Mapping[str, str], runs: int, delays: Sequence[tuple[str, str]]) -> None:
    cases = {f"A tenth slower, {kind}, on the {where}": (kind, "slow", f"1 {where} 0.1") for kind, where in delays}
    for title, case in (cases | {"Asleep": ("ddp", "sleep.1", "")}).items():
        sample = Sample("named after", [seconds_to_name(env, *case) for _ in range(runs if title in cases else 1)])
        print(f"{title}: {sample}")
        worst = math.nan if any(map(math.isnan, sample.runs)) else max(sample.runs)
        board.hold("the longest", worst, at_most=10 if title in cases else 35)


def timed_steps(env: Mapping[str, str], level: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as figures:
        job_seconds([[BINARY, "--nodes=2", f"--watch={level}", TIMED, figures.name]], env)
        return dict(json.loads(Path(figures.name).read_text()))


def cost(board: Scoreboard, env: Mapping[str, str], most_percent: float | None = None) -> None:
    # Each goes first in half of the turns, as a GPU slows while it warms up.
    turns = [{level: timed_steps(env, level) for level in order} for order in [("on", "off"), ("off", "on")] * 4]
    for place, title in enumerate(turns[0]["on"]):
        on, off = (Sample(f"--watch {level}", [1e6 * turn[level][title] for turn in turns], "us") for level in turns[0])
        print(f"{title}: {on}; {off}")
        percents = [100 * (ours / theirs - 1) for ours, theirs in zip(on.runs, off.runs, strict=True)]
        words = f"percent more (standard error {statistics.stdev(percents) / math.sqrt(len(turns)):.2g})"
        board.hold(words, statistics.mean(percents), at_most=None if place else most_percent)


def over_gloo(board: Scoreboard) -> None:
    naming(board, NO_GPU, 3, [("ddp", "host"), ("fsdp", "host")])


def over_nccl(board: Scoreboard) -> None:
    naming(board, ONE_GPU, 1, [(kind, where) for kind in ("ddp", "graphs") for where in ("host", "gpu")])


def cost_over_gloo(board: Scoreboard) -> None:
    cost(board, NO_GPU)


def cost_over_nccl(board: Scoreboard) -> None:
    cost(board, ONE_GPU, most_percent=0.3)


def judge(board: Scoreboard) -> None:
    figures = json.loads(subprocess.check_output([ROOT / "build" / "swarm", "16384", "40"]))
    if figures["alarms"]:
        sys.exit(f"Healthy ranks raised alarms: {figures['alarms']}")
    print("Watching 16,384 simulated nodes with 8 ranks each:")
    board.hold("the server's share of one core", figures.get("share_of_a_core", math.nan), at_most=0.8)
    board.hold(
        "seconds from a slow rank's first summary to its name", figures.get("seconds_to_name", math.nan), at_most=5
    )
