"""The launchers under comparison, and jobs that end with the benchmark."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from measures import BINARY, ENV, ROOT

LAUNCHERS = {"gpulaunch": [BINARY], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
FT_LAUNCHER = ROOT / "build" / "resiliency" / "bin" / "ft_launcher"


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


def job_seconds(commands: Sequence[Sequence[str]], env: Mapping[str, str] = ENV) -> float:
    started = time.perf_counter()
    with running(commands, env) as nodes:
        for node in nodes:
            if node.wait() != 0:
                raise subprocess.CalledProcessError(node.returncode, node.args)
    return time.perf_counter() - started
