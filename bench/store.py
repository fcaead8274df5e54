"""Our store against PyTorch's own server, under PyTorch's client and under a large job's connections."""

import contextlib
import functools
import resource
import socket
import struct
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from launchers import free_port, running
from measures import BINARY, NO_GPU, Scoreboard, alternate

CONNECTIONS = 8192
VALIDATE, SET, GET, ADD, WAIT = b"\0\xce\xf7\x85\x3c", b"\1", b"\3", b"\4", b"\6"

# Each says that it is ready with a key.
OURS = "import os, time, torch.distributed as d; s = d.TCPStore('127.0.0.1', {port}); s.set('up', '1'); time.sleep(999)"
THEIRS = OURS.replace("{port})", "{port}, is_master=True)")


def served(load: Callable[[int], None], by_gpulaunch: bool) -> float:
    from torch.distributed import TCPStore

    port = free_port()
    command = [sys.executable, "-c", THEIRS.format(port=port)]
    if by_gpulaunch:
        command = [BINARY, f"--master-port={port}", "--", "-c", OURS.format(port=port)]
    with running([command], NO_GPU):
        while True:
            time.sleep(1)
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
        TCPStore("127.0.0.1", port).wait(["up"])
        started = time.perf_counter()
        load(port)
        return time.perf_counter() - started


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
        servers = {"gpulaunch": True, "PyTorch's server": False}
        ours, theirs = alternate(5, {name: functools.partial(served, load, own) for name, own in servers.items()})
        board.compare(f"The store, {title}", ours, theirs, at_most=1)
