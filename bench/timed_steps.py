"""Writes the mean seconds of a training step, of a small all-reduce and of enqueueing one to a file, as JSON."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

BURST = 50

on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
dist.init_process_group("nccl" if on_gpu else "gloo")


def training() -> Callable[[], float]:
    width, rows, dtype = (1024, 1 << 19, torch.bfloat16) if on_gpu else (512, 256, torch.float32)
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width, device=device, dtype=dtype) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=2)
    batch = torch.randn(rows, width, device=device, dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> float:
        started = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        loss.item()
        return time.perf_counter() - started

    return step


def small(until_done: bool) -> float:
    values = torch.zeros(256, device=device)
    started = time.perf_counter()
    for _ in range(BURST):
        dist.all_reduce(values)
    enqueued = time.perf_counter()
    values[0].item()
    return ((time.perf_counter() if until_done else enqueued) - started) / BURST


def run_for(seconds: float, step: Callable[[], float]) -> list[float]:
    end, times, is_over = time.monotonic() + seconds, [], torch.zeros(1, device=device)
    while not is_over.item():
        times.append(step())
        dist.all_reduce(is_over.fill_(time.monotonic() > end))
    return times


def mean_over(seconds: float, step: Callable[[], float]) -> float:
    """No median, since the watch does its work once a second."""
    run_for(seconds / 5, step)
    return statistics.mean(run_for(seconds, step))


figures = {
    "A training step": mean_over(5, training()),
    "An all-reduce of 1 KiB": mean_over(1, functools.partial(small, True)),
    "Enqueueing one": mean_over(1, functools.partial(small, False)),
}
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(json.dumps(figures))
dist.destroy_process_group()
