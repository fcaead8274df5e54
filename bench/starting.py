"""How long a job takes to start and to restart, and what its launcher holds in memory meanwhile."""

import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from launchers import FT_LAUNCHER, LAUNCHERS, free_port, job_seconds, node_commands, process_tree, running
from measures import BINARY, NO_GPU, ONE_GPU, Sample, Scoreboard, alternate, wait_for

WORKER = str(Path(__file__).with_name("worker.py"))
PRELOADED = [BINARY, "--preload=torch"]
# A restart that takes longer has failed.
PATIENCE = 40

Commands = Callable[..., list[list[str]]]


def with_ft_launcher() -> dict[str, list[str]]:
    command = [str(FT_LAUNCHER)]
    try:
        launch_seconds(command, 1, 1)
    except (OSError, subprocess.CalledProcessError):
        print("ft_launcher is left out: it is not installed, or does not run here")
        return LAUNCHERS
    return LAUNCHERS | {"ft_launcher": command}


def launch_seconds(launcher: Sequence[str], nodes: int, workers: int) -> float:
    return job_seconds(node_commands(launcher, nodes, f"--nproc-per-node={workers}", "--no-python", "true"), NO_GPU)


def launch(board: Scoreboard) -> None:
    launchers = with_ft_launcher()
    for title, nodes, workers in [("1 node with 8 workers", 1, 8), ("8 nodes", 8, 1)]:
        ours, theirs, *others = alternate(
            5, {name: functools.partial(launch_seconds, words, nodes, workers) for name, words in launchers.items()}
        )
        board.compare(f"Launching true, {title}", ours, theirs, at_most=1 / 50)
        for other in others:
            board.compare("And", ours, other)


def idle_mebibytes(launcher: Sequence[str], env: Mapping[str, str] = NO_GPU, measure: str = "Rss") -> float:
    """Of every process but the worker. Rss counts a shared page in each process that has it, and Pss once in all."""
    with running(node_commands(launcher, 1, "--no-python", "sleep", "999"), env) as (node,):
        names: dict[int, str] = {}
        while "sleep\n" not in names.values():
            time.sleep(4)
            names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in process_tree(node.pid)}
        own = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid, name in names.items() if name != "sleep\n"]
    return sum(int(sums.split(f"\n{measure}:")[1].split()[0]) for sums in own) / 1024


def memory(board: Scoreboard) -> None:
    measures = {name: functools.partial(idle_mebibytes, words) for name, words in with_ft_launcher().items()}
    ours, theirs, *others = alternate(3, measures, "MiB")
    board.compare("Resident memory when idle", ours, theirs, at_most=1 / 20)
    for other in others:
        board.compare("And", ours, other)


def memory_on_gpu(board: Scoreboard) -> None:
    for measure in ("Pss", "Rss"):
        ours, theirs = (
            Sample(name, [idle_mebibytes(words, ONE_GPU, measure)], "MiB") for name, words in LAUNCHERS.items()
        )
        board.compare(f"{measure} when idle, with the GPU's monitor", ours, theirs, at_most=1 / 20)


def await_all_reduces(log: str, count: int) -> tuple[int, float]:
    """The last worker's pid and time, once there have been this many; no time if that never comes."""
    if math.isnan(wait_for(lambda: len(Path(log).read_text().splitlines()) >= count, PATIENCE)):
        return 0, math.nan
    pid, when = Path(log).read_text().splitlines()[count - 1].split()
    return int(pid), float(when)


def no_launcher(ranks: int, *arguments: str) -> list[list[str]]:
    place = [f"WORLD_SIZE={ranks}", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", "NCCL_SOCKET_IFNAME=lo"]
    return [["env", *place, f"RANK={rank}", sys.executable, *arguments] for rank in range(ranks)]


def start_seconds(commands: Commands, ranks: int) -> float:
    with tempfile.NamedTemporaryFile() as log:
        started = time.monotonic()
        with running(commands(ranks, WORKER, log.name, "cuda"), ONE_GPU):
            return await_all_reduces(log.name, ranks)[1] - started


def start(board: Scoreboard) -> None:
    # gpulaunch has each GPU to one worker, so ranks that share one are nodes.
    contenders: dict[str, Commands] = {
        "gpulaunch": lambda ranks, *words: [[BINARY, f"--nodes={ranks}", *words]],
        "torchrun": lambda ranks, *words: [[*LAUNCHERS["torchrun"], f"--nproc-per-node={ranks}", *words]],
        "--preload torch": lambda ranks, *words: [[*PRELOADED, f"--nodes={ranks}", *words]],
        "no launcher": no_launcher,
    }
    for ranks in (1, 3):
        measures = {name: functools.partial(start_seconds, commands, ranks) for name, commands in contenders.items()}
        ours, theirs, preloaded, bare = alternate(3, measures)
        board.compare(f"Start to first all-reduce, {ranks} of them on one GPU", ours, theirs, at_most=0.75)
        board.compare("And", preloaded, bare, at_most=1.15)


def restart_seconds(launcher: Sequence[str], nodes: int, device: str) -> float:
    with tempfile.NamedTemporaryFile() as log:
        commands = node_commands(launcher, nodes, "--max-restarts=3", WORKER, log.name, device)
        with running(commands, ONE_GPU if device == "cuda" else NO_GPU):
            victim, _ = await_all_reduces(log.name, nodes)
            if not victim:
                return math.nan
            killed = time.monotonic()
            os.kill(victim, signal.SIGKILL)
            return await_all_reduces(log.name, 2 * nodes)[1] - killed


def restarts(runs: int, nodes: int, device: str) -> list[Sample]:
    # With its agents' store, which keeps the last attempt's keys, torchrun's restart of several nodes mostly fails.
    own_store = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"] if nodes > 1 else []
    launchers = {"--preload torch": PRELOADED, "torchrun": [*own_store, *LAUNCHERS["torchrun"]]}
    return alternate(
        runs, {name: functools.partial(restart_seconds, words, nodes, device) for name, words in launchers.items()}
    )


def restart_on_cpu(board: Scoreboard) -> None:
    ours, theirs = restarts(3, 3, "cpu")
    board.compare("Worker killed to next all-reduce, 3 nodes", ours, theirs, at_most=1 / 5)


def restart_on_gpu(board: Scoreboard) -> None:
    ours, theirs = restarts(3, 1, "cuda")
    board.compare("Worker killed to next all-reduce, 1 GPU", ours, theirs)
    board.hold("seconds", ours.median, at_most=1.5)
