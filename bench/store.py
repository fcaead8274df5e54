"""Our store against PyTorch's own server, under PyTorch's client and under a large job's connections."""

import contextlib
import functools
import multiprocessing
import os
import resource
import socket
import struct
import sys
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path

from launchers import free_port, process_tree, running
from measures import BINARY, NO_GPU, Sample, Scoreboard, alternate

CLIENTS, CONNECTIONS = 8, 8192
VALIDATE, SET, GET, ADD, WAIT = b"\0\xce\xf7\x85\x3c", b"\1", b"\3", b"\4", b"\6"

# Each says that it is ready with a key.
OURS = "import os, time, torch.distributed as d; s = d.TCPStore('127.0.0.1', {port}); s.set('up', '1'); time.sleep(999)"
THEIRS = OURS.replace("{port})", "{port}, is_master=True)")

Load = Callable[[int, int, Barrier], None]


def processor_seconds(pid: int) -> float:
    threads = [stat for each in process_tree(pid) for stat in Path(f"/proc/{each}/task").glob("*/stat")]
    ticks = sum(int(field) for stat in threads for field in stat.read_text().rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def drive(load: Load, port: int, client: int, everyone: Barrier) -> None:
    everyone.wait()
    load(port, client, everyone)


def served(load: Load, by_gpulaunch: bool, costs: list[float]) -> float:
    from torch.distributed import TCPStore

    port = free_port()
    command = [sys.executable, "-c", THEIRS.format(port=port)]
    if by_gpulaunch:
        command = [BINARY, f"--master-port={port}", "--", "-c", OURS.format(port=port)]
    with running([command], NO_GPU) as (server,):
        while True:
            time.sleep(0.5)
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
        TCPStore("127.0.0.1", port).wait(["up"])
        # Processes, as threads would mostly time Python's lock.
        forks = multiprocessing.get_context("fork")
        everyone = forks.Barrier(CLIENTS + 1, timeout=300)
        clients = [forks.Process(target=drive, args=(load, port, client, everyone)) for client in range(CLIENTS)]
        for client in clients:
            client.start()
        spent = processor_seconds(server.pid)
        everyone.wait()
        started = time.perf_counter()
        everyone.wait()
        seconds = time.perf_counter() - started
        costs.append(processor_seconds(server.pid) - spent)
        for client in clients:
            client.join()
        return seconds


def real_clients(port: int, client: int, finish: Barrier) -> None:
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", port)
    for step in range(2000):
        store.set(f"{client}/{step}", "x" * 128)
        store.add("steps", 1)
        assert len(store.get(f"{client}/{step}")) == 128
    finish.wait()


def field(words: str) -> bytes:
    return struct.pack("Q", len(words)) + words.encode()


def large_job(port: int, client: int, finish: Barrier) -> None:
    """As at a job's start: each rank publishes an address, meets the others at a barrier, and reads its neighbour's."""
    with contextlib.ExitStack() as stack:
        ranks = {}
        for number in range(client, CONNECTIONS, CLIENTS):
            rank = ranks[number] = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            # So that the next run finds its ports free.
            rank.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            arrive = SET + field(f"address/{number}") + field(f"{number:128}") + ADD + field("here")
            rank.sendall(VALIDATE + arrive + struct.pack("q", 1))
        for rank in ranks.values():
            is_last = struct.unpack("q", rank.recv(8, socket.MSG_WAITALL))[0] == CONNECTIONS
            rank.sendall((SET + field("all") + field("1")) * is_last + WAIT + struct.pack("Q", 1) + field("all"))
        for number, rank in ranks.items():
            assert rank.recv(1) == b"\0"
            rank.sendall(GET + field(f"address/{(number + 1) % CONNECTIONS}"))
        for number, rank in ranks.items():
            assert int(rank.recv(136, socket.MSG_WAITALL)[8:]) == (number + 1) % CONNECTIONS
        finish.wait()


def store(board: Scoreboard) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for title, load in [("48,000 calls from 8 PyTorch clients", real_clients), ("8,192 connections", large_job)]:
        costs = [Sample("gpulaunch", []), Sample("PyTorch's server", [])]
        measures = {cost.name: functools.partial(served, load, cost is costs[0], cost.runs) for cost in costs}
        ours, theirs = alternate(5, measures)
        board.compare(f"The store, {title}", ours, theirs, at_most=0.8)
        board.compare("The server's own processor time", costs[0], costs[1])
