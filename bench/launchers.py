"""The launchers under comparison, and jobs that end with the benchmark."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from measures import BINARY, ENV, NO_GPU, ROOT

LAUNCHERS = {"gpulaunch": [BINARY], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
FT_LAUNCHER = ROOT / "build" / "resiliency" / "bin" / "ft_launcher"
DLROVER = ROOT / "build" / "dlrover" / "bin"
RELEASED = ROOT / "build" / "released" / "build" / "gpulaunch"

# From a number of nodes and the arguments, the processes to start. The nodes' come first.
Commands = Callable[..., list[list[str]]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def node_commands(launcher: Sequence[str], nodes: int, *arguments: str) -> list[list[str]]:
    """The same words for every launcher."""
    meeting = [
        f"--nnodes={nodes}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-id=bench",
    ]
    return [
        [*launcher, *meeting, "--local-addr=127.0.0.1", f"--rdzv-conf=is_host={int(node == 0)}", *arguments]
        for node in range(nodes)
    ]


def dlrover_commands(nodes: int, *arguments: str) -> list[list[str]]:
    """Its master is a process of its own, which never ends."""
    port = free_port()
    master = [f"{DLROVER}/python", "-m", "dlrover.python.master.main", "--platform=local", "--job_name=bench"]
    job = [f"DLROVER_MASTER_ADDR=127.0.0.1:{port}", "ELASTIC_JOB_NAME=bench", f"NODE_NUM={nodes}", "POD_IP=127.0.0.1"]
    agent = [f"{DLROVER}/dlrover-run", f"--nnodes={nodes}", "--local-addr=127.0.0.1", *arguments]
    agents = [["env", *job, f"NODE_RANK={node}", f"NODE_ID={node}", *agent] for node in range(nodes)]
    return [*agents, [*master, f"--port={port}", f"--node_num={nodes}"]]


def commands_of(*launcher: str) -> Commands:
    return functools.partial(node_commands, launcher)


@functools.cache
def other_launchers() -> dict[str, Commands]:
    """Those that run here."""
    found = {}
    for name, commands in {"ft_launcher": commands_of(str(FT_LAUNCHER)), "DLRover": dlrover_commands}.items():
        try:
            launch_seconds(commands, 1, 1)
            found[name] = commands
        except (OSError, subprocess.SubprocessError):
            print(f"{name} is left out: it is not installed, or does not run here")
    return found


def process_tree(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        for listing in Path(f"/proc/{parent}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, listing.read_text().split())
    return found


@contextlib.contextmanager
def running(commands: Sequence[Sequence[str]], env: Mapping[str, str] = ENV) -> Iterator[list[subprocess.Popen[bytes]]]:
    null = subprocess.DEVNULL
    nodes = [subprocess.Popen(command, env=env, stdin=null, stdout=null, stderr=null) for command in commands]
    try:
        yield nodes
    finally:
        # torchrun's workers would outlive it.
        for pid in [pid for node in nodes if node.poll() is None for pid in reversed(process_tree(node.pid))]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for node in nodes:
            node.wait()


def job_seconds(commands: Sequence[Sequence[str]], env: Mapping[str, str] = ENV, nodes: int | None = None) -> float:
    started = time.perf_counter()
    with running(commands, env) as processes:
        for node in processes[:nodes]:
            if node.wait() != 0:
                raise subprocess.CalledProcessError(node.returncode, node.args)
        return time.perf_counter() - started


def launch_seconds(commands: Commands, nodes: int, workers: int) -> float:
    return job_seconds(commands(nodes, f"--nproc-per-node={workers}", "--no-python", "true"), NO_GPU, nodes)
