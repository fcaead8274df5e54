"""Our store against PyTorch's own server, under PyTorch's client and under a large job's connections."""

import contextlib
import functools
import os
import resource
import socket
import struct
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launchers import free_port, process_tree, running
from measures import BINARY, NO_GPU, Sample, Scoreboard, alternate

CONNECTIONS = 8192
VALIDATE, SET, GET, ADD, WAIT = b"\0\xce\xf7\x85\x3c", b"\1", b"\3", b"\4", b"\6"

# Each says that it is ready with a key.
OURS = "import os, time, torch.distributed as d; s = d.TCPStore('127.0.0.1', {port}); s.set('up', '1'); time.sleep(999)"
THEIRS = OURS.replace("{port})", "{port}, is_master=True)")


def processor_seconds(pid: int) -> float:
    threads = [stat for each in process_tree(pid) for stat in Path(f"/proc/{each}/task").glob("*/stat")]
    ticks = sum(int(field) for stat in threads for field in stat.read_text().rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def served(load: Callable[[int], None], by_gpulaunch: bool, costs: list[float]) -> float:
    from torch.distributed import TCPStore

    port = free_port()
    command = [sys.executable, "-c", THEIRS.format(port=port)]
    if by_gpulaunch:
        command = [BINARY, f"--master-port={port}", "--", "-c", OURS.format(port=port)]
    with running([command], NO_GPU) as (server,):
        while True:
            time.sleep(1)
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
        TCPStore("127.0.0.1", port).wait(["up"])
        spent, started = processor_seconds(server.pid), time.perf_counter()
        load(port)
        seconds = time.perf_counter() - started
        costs.append(processor_seconds(server.pid) - spent)
        return seconds


def real_clients(port: int) -> None:
    from torch.distributed import TCPStore

    def work(client: int) -> None:
        store = TCPStore("127.0.0.1", port)
        for step in range(2000):
            store.set(f"{client}/{step}", "x" * 128)
            store.add("steps", 1)
            assert len(store.get(f"{client}/{step}")) == 128

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def field(words: str) -> bytes:
    return struct.pack("Q", len(words)) + words.encode()


def large_job(port: int) -> None:
    """As at a job's start: each rank publishes an address, meets the others at a barrier, and reads its neighbour's."""
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(CONNECTIONS)]
        for number, rank in enumerate(ranks):
            arrive = ADD + field("here") + struct.pack("q", 1) + WAIT + struct.pack("Q", 1) + field("all")
            rank.sendall(VALIDATE + SET + field(f"address/{number}") + field(f"{number:128}") + arrive)
        counts = {struct.unpack("q", rank.recv(8, socket.MSG_WAITALL))[0] for rank in ranks}
        assert len(counts) == CONNECTIONS
        ranks[0].sendall(SET + field("all") + field("1"))
        for number, rank in enumerate(ranks):
            assert rank.recv(1) == b"\0"
            rank.sendall(GET + field(f"address/{(number + 1) % CONNECTIONS}"))
        for number, rank in enumerate(ranks):
            assert int(rank.recv(136, socket.MSG_WAITALL)[8:]) == (number + 1) % CONNECTIONS
            # So that the next run finds its ports free.
            rank.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def store(board: Scoreboard) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for title, load in [("48,000 calls from 8 PyTorch clients", real_clients), ("8,192 connections", large_job)]:
        costs = [Sample("gpulaunch", []), Sample("PyTorch's server", [])]
        measures = {cost.name: functools.partial(served, load, cost is costs[0], cost.runs) for cost in costs}
        ours, theirs = alternate(5, measures)
        board.compare(f"The store, {title}", ours, theirs, at_most=1)
        # The clients take most of that time, whatever the server.
        board.compare("The server's own processor time", costs[0], costs[1])
