"""Times gpulaunch against a baseline, alternating the two in one run. Exits 1 when a target is missed."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

BINARY = str(Path(__file__).resolve().parents[1] / "build" / "gpulaunch")
RUNS = 9
# Without a GPU to start, doctor does nothing but the static checks.
ENV = os.environ | {"PYTHON_EXEC": sys.executable, "CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Comparison:
    name: str
    ours: list[str]
    baseline_name: str
    baseline: list[str]
    target: float


COMPARISONS = [
    Comparison("static checks", [BINARY, "doctor"], "import torch", [sys.executable, "-c", "import torch"], 0.25),
]


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, env=ENV, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def describe(name: str, times: list[float]) -> str:
    return f"{name}: median {statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})"


def describe_environment() -> str:
    report = json.loads(subprocess.check_output([BINARY, "doctor", "--json"], env=ENV))
    stack = next(check["details"] for check in report["checks"] if check["plugin"] == "cuda_compat")
    if not stack["cudnn"]:
        sys.exit("The benchmark needs a CUDA build of torch, or there is little to check")
    return f"{stack['framework']}, cuDNN {stack['cudnn']}, extensions: {', '.join(stack['extensions']) or 'none'}"


def meets_target(comparison: Comparison) -> bool:
    # The first pair warms the page cache.
    pairs = [(seconds(comparison.ours), seconds(comparison.baseline)) for _ in range(RUNS + 1)][1:]
    ours, baseline = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    ratio = statistics.median(ours) / statistics.median(baseline)
    print(f"{describe(comparison.name, ours)}; {describe(comparison.baseline_name, baseline)}")
    print(
        f"  ratio {ratio:.3f}, target at most {comparison.target}: {'met' if ratio <= comparison.target else 'MISSED'}"
    )
    return ratio <= comparison.target


if __name__ == "__main__":
    print(describe_environment())
    results = [meets_target(comparison) for comparison in COMPARISONS]
    sys.exit(0 if all(results) else 1)
