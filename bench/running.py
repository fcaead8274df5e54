"""What a launcher costs a job that is under way."""

import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from launchers import LAUNCHERS, job_seconds, node_commands
from measures import NO_GPU, Scoreboard, alternate

TRAIN = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
model, batch, ends = torch.nn.parallel.DistributedDataParallel(layers), torch.randn(256, 512), []
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(220):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    print(step)
    ends.append(time.perf_counter())
if dist.get_rank() == 0:
    print(200 / (ends[-1] - ends[19]), file=open(sys.argv[1], "w"))
dist.destroy_process_group()
"""
GIGABYTE = f"yes {'x' * 99} | head -c 1000000000"


def steps_per_second(launcher: Sequence[str]) -> float:
    with tempfile.NamedTemporaryFile() as rate:
        worker = ["--no-python", sys.executable, "-c", TRAIN, rate.name]
        job_seconds(node_commands(launcher, 1, "--nproc-per-node=2", *worker), NO_GPU)
        return float(Path(rate.name).read_text())


def tee_seconds(launcher: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as logs:
        return job_seconds(
            node_commands(launcher, 1, "--tee=3", f"--log-dir={logs}", "--no-python", "sh", "-c", GIGABYTE), NO_GPU
        )


def training(board: Scoreboard) -> None:
    measures = {name: functools.partial(steps_per_second, words) for name, words in LAUNCHERS.items()}
    ours, theirs = alternate(5, measures, "steps/s")
    board.compare("Training, 2 workers", ours, theirs)
    # Equal rates would miss a plain comparison of medians half of the time.
    board.hold("against torchrun's slowest run", ours.median / min(theirs.values), at_least=1)


def tee(board: Scoreboard) -> None:
    ours, theirs = alternate(3, {name: functools.partial(tee_seconds, words) for name, words in LAUNCHERS.items()})
    board.compare("1 GB through --tee", ours, theirs, at_most=1)
