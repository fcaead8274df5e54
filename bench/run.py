"""Runs the benchmarks named, or all that this machine can. Exits 1 when a target is missed."""

import argparse
import os
import sys

import checks
import failing
import goodput
import running
import scale
import starting
import store
import watching
from measures import Scoreboard

ANYWHERE = {
    "static": checks.static,
    "launch": starting.launch,
    "memory": starting.memory,
    "restart": starting.restart_on_cpu,
    "failure": failing.failure,
    "scale": scale.scale,
    "store": store.store,
    "training": running.training,
    "tee": running.tee,
    "watch": watching.over_gloo,
    "watch-cost": watching.cost_over_gloo,
    "judge": watching.judge,
}
BY_NAME_ONLY = {"goodput": goodput.goodput}
ON_A_GPU = {
    "gpu": checks.gpu,
    "gpu-start": starting.start,
    "gpu-restart": starting.restart_on_gpu,
    "gpu-memory": starting.memory_on_gpu,
    "gpu-watch": watching.over_nccl,
    "gpu-watch-cost": watching.cost_over_nccl,
}

if __name__ == "__main__":
    known = ANYWHERE | ON_A_GPU | BY_NAME_ONLY
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(known))
    names = parser.parse_args().names or (ANYWHERE | ON_A_GPU if os.path.exists("/dev/nvidiactl") else ANYWHERE)
    if unknown := set(names) - set(known):
        parser.error(f"no benchmark is named {unknown.pop()}")
    board = Scoreboard()
    for name in names:
        known[name](board)
    sys.exit(board.missed > 0)
