"""The checks: the static ones against importing torch, and the GPU's against a copy and PyTorch's matrix product."""

import json
import subprocess
import sys
from typing import Any

from measures import BINARY, NO_GPU, ONE_GPU, Sample, Scoreboard, alternate, seconds

# The second half of three seconds, as in the full check.
TORCH_MATRIX_RATE = """
import time, torch
a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
for _ in range(2):
    started, products = time.perf_counter(), 0
    while time.perf_counter() - started < 1.5:
        for products in range(products + 1, products + 21):
            a @ b
        torch.cuda.synchronize()
print(products * 2 * 8192**3 / (time.perf_counter() - started) / 1e12)
"""


def check_of(plugin: str, env: dict[str, str], *flags: str) -> Any:  # noqa: ANN401
    report = json.loads(subprocess.check_output([BINARY, "doctor", "--json", "--quiet", *flags], env=env))
    return next(check for check in report["checks"] if check["plugin"] == plugin)


def static(board: Scoreboard) -> None:
    # Without a GPU to start, doctor does nothing else.
    env = NO_GPU
    stack = check_of("cuda_compat", env)["details"]
    if not stack["cudnn"]:
        sys.exit("The benchmark needs a CUDA build of torch, or there is little to check")
    ours, theirs = alternate(
        5,
        {
            "doctor": lambda: seconds([BINARY, "doctor"], env),
            "import torch": lambda: seconds([sys.executable, "-c", "import torch"], env),
        },
    )
    board.compare(f"Static checks of {stack['framework']}", ours, theirs, at_most=0.25)


def gpu(board: Scoreboard) -> None:
    quick, whole = alternate(
        9,
        {
            "health": lambda: check_of("health", ONE_GPU)["seconds"],
            "all of doctor": lambda: seconds([BINARY, "doctor"], ONE_GPU),
        },
    )
    print(f"Quick check of one GPU, with its collective: {quick}; {whole}")
    board.hold("seconds", quick.median, at_most=0.7)

    runs, torch_rates = [], []
    for _ in range(3):
        runs.append(check_of("health", ONE_GPU, "--check=full")["details"]["gpus"][0])
        torch_rates.append(float(subprocess.check_output([sys.executable, "-c", TORCH_MATRIX_RATE], env=ONE_GPU)))
    fill, verify, copy = (
        Sample(name, [run[f"{name}_gigabytes_per_second"] for run in runs], "GB/s")
        for name in ("fill", "verify", "copy")
    )
    board.compare("Memory", fill, copy, at_least=0.85)
    board.compare("Memory", verify, copy, at_least=0.85)
    ours = Sample("full check", [run["teraflops"] for run in runs], "TFLOP/s")
    board.compare("Matrix rate", ours, Sample("PyTorch", torch_rates, "TFLOP/s"), at_least=0.9, at_most=1.1)
