"""The job of the goodput benchmark. In its directory it says who has each rank, and logs each checkpoint."""

import datetime
import hashlib
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS = 0.2
STEPS_TO_A_CHECKPOINT = 10
# How every launcher learns of a hang.
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=3)

here = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
group = dist.new_group(timeout=COLLECTIVE_TIMEOUT)
assert isinstance(group, dist.ProcessGroup)
rank = dist.get_rank()
(here / f"rank{rank}").write_text(f"{socket.gethostname()} {os.getpid()}")
step, weights = torch.load(here / "model.pt") if (here / "model.pt").exists() else (0, torch.zeros(32))

while True:
    step += 1
    time.sleep(STEP_SECONDS)
    while (here / f"hang{os.getpid()}").exists():
        time.sleep(1)
    inputs = torch.randn(8, 32, generator=torch.Generator().manual_seed(step * dist.get_world_size() + rank))
    gradient = inputs.T @ (inputs @ weights - inputs.sum(1))
    dist.all_reduce(gradient, group=group)
    weights -= 1e-5 * gradient
    if rank == 0 and step % STEPS_TO_A_CHECKPOINT == 0:
        torch.save((step, weights), draft := here / f"model{os.getpid()}.pt")
        draft.replace(here / "model.pt")
        with (here / "checkpoints").open("a") as log:
            print(step, hashlib.sha256(repr(weights.tolist()).encode()).hexdigest(), file=log)
