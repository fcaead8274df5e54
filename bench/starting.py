"""How long a job takes to start and to restart, and what its launcher holds in memory meanwhile."""

import functools
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from launchers import (
    LAUNCHERS,
    RELEASED,
    Commands,
    commands_of,
    free_port,
    launch_seconds,
    other_launchers,
    process_tree,
    running,
)
from measures import BINARY, NO_GPU, ONE_GPU, Sample, Scoreboard, alternate, wait_for

WORKER = str(Path(__file__).with_name("worker.py"))
UNPRELOADABLE = str(Path(__file__).with_name("unpreloadable.py"))
TORCHRUN = LAUNCHERS["torchrun"]
OURS_AND_TORCHRUN = {name: commands_of(*words) for name, words in LAUNCHERS.items()}
# A restart that takes longer has failed.
PATIENCE = 40


def released() -> dict[str, Commands]:
    return {"0.1.0": commands_of(str(RELEASED))} if RELEASED.exists() else {}


def compare_with_all(board: Scoreboard, title: str, samples: list[Sample], share_of_torchrun: float) -> None:
    ours, *others = samples
    for other in others:
        limits = {"torchrun": {"at_most": share_of_torchrun}, "0.1.0": {"at_most": 1.0}}.get(other.name, {})
        board.compare(title, ours, other, **limits)


def launch(board: Scoreboard) -> None:
    for title, nodes, workers in [("1 node with 8 workers", 1, 8), ("8 nodes", 8, 1)]:
        # Two quick ones need more turns to tell apart.
        for turns, others in [(3, OURS_AND_TORCHRUN | other_launchers()), (41, released())]:
            launchers = {"gpulaunch": commands_of(BINARY)} | others
            measures = {
                name: functools.partial(launch_seconds, each, nodes, workers) for name, each in launchers.items()
            }
            compare_with_all(board, f"Launching true, {title}", alternate(turns, measures), 1 / 50)


def mebibytes(pids: list[int], measure: str) -> float:
    """Rss counts a shared page in each process that has it, and Pss once in all."""
    sums = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(each.split(f"\n{measure}:")[1].split()[0]) for each in sums) / 1024


def idle_mebibytes(commands: Commands, env: Mapping[str, str] = NO_GPU, measure: str = "Rss") -> float:
    """Of every process but the worker."""
    with running(commands(1, "--no-python", "sleep", "999"), env) as roots:
        names: dict[int, str] = {}
        while "sleep\n" not in names.values():
            time.sleep(4)
            names = {pid: Path(f"/proc/{pid}/comm").read_text() for root in roots for pid in process_tree(root.pid)}
        return mebibytes([pid for pid, name in names.items() if name != "sleep\n"], measure)


def preloaders_mebibytes(measure: str) -> float:
    with (
        tempfile.NamedTemporaryFile() as log,
        running([[BINARY, "--max-restarts=1", WORKER, log.name, "cpu"]], NO_GPU) as (node,),
    ):
        await_all_reduces(log.name, 1)
        pids = [
            pid for pid in process_tree(node.pid) if "GPULAUNCH_PRELOADER" in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        return mebibytes(pids, measure)


def memory(board: Scoreboard) -> None:
    for measure in ("Rss", "Pss"):
        launchers = OURS_AND_TORCHRUN | released() | other_launchers()
        samples = [Sample(name, [idle_mebibytes(each, NO_GPU, measure)], "MiB") for name, each in launchers.items()]
        compare_with_all(board, f"{measure} when idle", samples, 1 / 20)
        board.hold("MiB for a preloader with torch that waits beside a worker", preloaders_mebibytes(measure))


def memory_on_gpu(board: Scoreboard) -> None:
    for measure in ("Pss", "Rss"):
        samples = [
            Sample(name, [idle_mebibytes(each, ONE_GPU, measure)], "MiB") for name, each in OURS_AND_TORCHRUN.items()
        ]
        compare_with_all(board, f"{measure} when idle, with the GPU's monitor", samples, 1 / 20)


def await_all_reduces(log: str, count: int) -> tuple[int, float]:
    """The last worker's pid and time, once there have been this many; no time if that never comes."""
    if math.isnan(wait_for(lambda: len(Path(log).read_text().splitlines()) >= count, PATIENCE)):
        return 0, math.nan
    pid, when = Path(log).read_text().splitlines()[count - 1].split()
    return int(pid), float(when)


def no_launcher(ranks: int, *arguments: str) -> list[list[str]]:
    place = [f"WORLD_SIZE={ranks}", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", "NCCL_SOCKET_IFNAME=lo"]
    return [["env", *place, f"RANK={rank}", sys.executable, *arguments] for rank in range(ranks)]


def start_seconds(commands: Commands, ranks: int, script: str = WORKER, device: str = "cuda") -> float:
    with tempfile.NamedTemporaryFile() as log:
        started = time.monotonic()
        with running(commands(ranks, script, log.name, device), ONE_GPU if device == "cuda" else NO_GPU):
            return await_all_reduces(log.name, ranks)[1] - started


def one_command(*launcher: str, flag: str) -> Commands:
    return lambda ranks, *words: [[*launcher, f"{flag}={ranks}", *words]]


# gpulaunch has each GPU to one worker, so ranks that share one are nodes.
ON_ONE_MACHINE = {
    "gpulaunch": one_command(BINARY, flag="--nodes"),
    "torchrun": one_command(*TORCHRUN, flag="--nproc-per-node"),
}


def start(board: Scoreboard) -> None:
    for ranks in (1, 3):
        contenders = ON_ONE_MACHINE | {"no launcher": no_launcher}
        measures = {name: functools.partial(start_seconds, commands, ranks) for name, commands in contenders.items()}
        measures["gpulaunch, unpreloadable"] = functools.partial(measures["gpulaunch"], UNPRELOADABLE)
        ours, theirs, bare, unpreloaded = alternate(3, measures)
        board.compare(f"Start to first all-reduce, {ranks} of them on one GPU", ours, bare, at_most=1.08)
        board.compare("And", ours, theirs)
        board.compare("And", unpreloaded, theirs, at_most=1)


def restart_seconds(commands: Commands, nodes: int, device: str, script: str = WORKER) -> float:
    with (
        tempfile.NamedTemporaryFile() as log,
        running(commands(nodes, "--max-restarts=3", script, log.name, device), ONE_GPU if device == "cuda" else NO_GPU),
    ):
        victim, _ = await_all_reduces(log.name, nodes)
        if not victim:
            return math.nan
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        return await_all_reduces(log.name, 2 * nodes)[1] - killed


def restart_on_cpu(board: Scoreboard) -> None:
    # With its agents' store, which keeps the last attempt's keys, torchrun's restart of several nodes mostly fails.
    torchrun = commands_of("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *TORCHRUN)
    launchers = {"gpulaunch": commands_of(BINARY), "torchrun": torchrun} | other_launchers()
    measures = {name: functools.partial(restart_seconds, each, 3, "cpu") for name, each in launchers.items()}
    measures["gpulaunch, unpreloadable"] = functools.partial(measures["gpulaunch"], UNPRELOADABLE)
    measures["torchrun's cold start"] = functools.partial(start_seconds, torchrun, 3, WORKER, "cpu")
    ours, theirs, *others, unpreloaded, cold = alternate(3, measures)
    board.compare("Worker killed to next all-reduce, 3 nodes", ours, cold, at_most=1 / 5)
    for other in [theirs, *others]:
        board.compare("And", ours, other)
    board.compare("And", unpreloaded, theirs, at_most=1)


def restart_on_gpu(board: Scoreboard) -> None:
    measures = {name: functools.partial(restart_seconds, each, 1, "cuda") for name, each in ON_ONE_MACHINE.items()}
    measures["gpulaunch, unpreloadable"] = functools.partial(measures["gpulaunch"], UNPRELOADABLE)
    ours, theirs, unpreloaded = alternate(5, measures)
    board.compare("Worker killed to next all-reduce, 1 GPU", ours, theirs)
    board.hold("seconds", ours.median, at_most=0.9)
    board.compare("And", unpreloaded, theirs, at_most=1)
