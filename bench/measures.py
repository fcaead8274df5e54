"""What every benchmark shares: alternating runs, and figures held against their targets."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BINARY = str(ROOT / "build" / "gpulaunch")
# Some images have no bytecode and forbid writing any. That doubles `import torch`, which torchrun pays twice.
ENV = {"PYTHONPYCACHEPREFIX": str(ROOT / "build" / "bytecode"), **os.environ, "PYTHON_EXEC": sys.executable}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)
NO_GPU = ENV | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
ONE_GPU = ENV | {"CUDA_VISIBLE_DEVICES": ENV.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@dataclass
class Sample:
    name: str
    runs: list[float]  # NaN for one that failed
    unit: str = "s"

    @property
    def values(self) -> list[float]:
        return [run for run in self.runs if not math.isnan(run)] or [math.nan]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        failed = sum(map(math.isnan, self.runs))
        spread = f"{min(self.values):.4g} to {max(self.values):.4g}"
        spread += f"; {failed} of {len(self.runs)} failed" if failed else ""
        return f"{self.name} {self.median:.4g} {self.unit} ({spread})"


def alternate(runs: int, contenders: Mapping[str, Callable[[], float]], unit: str = "s") -> list[Sample]:
    """In turn, so that all meet the same machine. A first turn warms the page cache and the bytecode."""
    turns = [[measure() for measure in contenders.values()] for _ in range(runs + 1)][1:]
    return [Sample(name, [turn[place] for turn in turns], unit) for place, name in enumerate(contenders)]


def seconds(command: Sequence[str], env: Mapping[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


class Scoreboard:
    def __init__(self) -> None:
        self.missed = 0

    def hold(self, what: str, figure: float, at_most: float | None = None, at_least: float | None = None) -> None:
        met = (at_most is None or figure <= at_most) and (at_least is None or figure >= at_least)
        limits = [f"{words} {limit:.3g}" for words, limit in [("at least", at_least), ("at most", at_most)] if limit]
        verdict = f"; target {' and '.join(limits)}: {'met' if met else 'MISSED'}" if limits else ""
        print(f"  {what} {figure:.3g}{verdict}", flush=True)
        self.missed += not met

    def compare(self, title: str, ours: Sample, theirs: Sample, **limits: float) -> None:
        print(f"{title}: {ours}; {theirs}")
        self.hold("ratio", ours.median / theirs.median, **limits)


def wait_for(condition: Callable[[], object], patience: float) -> float:
    """The seconds that it took; none if it never came."""
    started = time.monotonic()
    while not condition():
        if time.monotonic() > started + patience:
            return math.nan
        time.sleep(0.02)
    return time.monotonic() - started
