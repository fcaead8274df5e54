"""Appends its pid and the time to a file after its first all-reduce, and then reduces until it is ended."""

import os
import sys
import time

import torch
import torch.distributed as dist

log, device = sys.argv[1:]
# NCCL lets ranks share a GPU only when they count as separate hosts.
os.environ.setdefault("NCCL_HOSTID", os.environ["RANK"])
dist.init_process_group("nccl" if device == "cuda" else "gloo")
total = torch.ones(1, device=device)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
with open(log, "a") as out:
    print(os.getpid(), time.monotonic(), file=out)
while True:
    time.sleep(0.05)
    dist.all_reduce(total.zero_())
