"""One rank of the second opinion: a checked all-reduce, made as a training script would make it.

Built into gpulaunch, and run by the job's interpreter. Its argument is the task as JSON, and stdin is a socket to the
probe, which plugins/libs/local_ranks.hpp describes.
"""

from __future__ import annotations

import sys

# Python put the working directory there, for -c, and it may hold a json.py.
if sys.path[:1] == [""]:
    del sys.path[0]

import contextlib
import datetime
import importlib
import json
import os
import socket
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

TASK = SimpleNamespace(**json.loads(sys.argv[1]))
PROBE = socket.socket(fileno=os.dup(0)).makefile("rw")
CONNECTING, UNDER_WAY = 2, 3  # as kernels/rank_probe.hpp counts progress
FIRST_COUNT, TIMED_PASSES = 1024, 5
PERIOD = 251  # small, so that the sums of any job fit in 32 bits
# These say nothing against the job, which may find the GPU free, or use no NCCL.
OBSTACLES = ("CUDA error: out of memory", "CUDA out of memory", "busy or unavailable", "Duplicate GPU detected")


class UnavailableError(Exception):
    pass


class WrongValuesError(Exception):
    pass


def ask(**message: object) -> Any:  # noqa: ANN401
    print(json.dumps(message), file=PROBE, flush=True)
    return json.loads(PROBE.readline())


def meet() -> tuple[socket.socket, int]:
    """Rank 0's port, and on that rank the socket that holds it."""
    holder = socket.socket(socket.AF_INET6 if ":" in TASK.address else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    is_loopback = TASK.address.startswith("127.") or TASK.address == "::1"
    holder.bind((TASK.address if is_loopback else "", 0))
    if TASK.rank == 0:
        holder.listen(socket.SOMAXCONN)
    return holder, int(ask(ready=str(holder.getsockname()[1])))


def run_passes(all_reduce: Callable[[int], tuple[float, int]], part: Callable[[], None]) -> float:
    """The seconds of the fastest. The first is small, and makes the connections."""
    times, problems = [], []
    for number, count in enumerate([FIRST_COUNT, *[TASK.bytes // 4] * TIMED_PASSES]):
        seconds, wrong = all_reduce(count)
        times.append(seconds)
        # Wrong values end nothing early: the other ranks would wait for us.
        problems += [f"the all-reduce had {wrong} of {count} elements wrong on rank {TASK.rank}"] * bool(wrong)
        ask(progress=UNDER_WAY + 1 + number)
    # A rank that left now could cut off one that is still reading.
    part()
    if problems:
        raise WrongValuesError(problems[0])
    return min(times[1:])


def sum_of_ranks() -> int:
    return sum(rank % PERIOD for rank in range(TASK.ranks))


def open_store(dist: Any, holder: socket.socket, port: int) -> Any:  # noqa: ANN401
    place = (TASK.address, port, TASK.ranks, TASK.rank == 0, datetime.timedelta(seconds=TASK.meeting_seconds))
    try:
        if TASK.rank == 0:
            # Before 2.1, torch can only listen by itself.
            with contextlib.suppress(TypeError):
                return dist.TCPStore(*place, master_listen_fd=os.dup(holder.fileno()))
            holder.shutdown(socket.SHUT_RDWR)
        holder.close()
        return dist.TCPStore(*place)
    except (RuntimeError, OSError) as error:
        raise UnavailableError(f"the ranks could not meet at {TASK.address}: {error}") from error


def with_torch() -> float:
    torch: Any = importlib.import_module("torch")
    dist: Any = importlib.import_module("torch.distributed")
    device = torch.device("cpu")
    if TASK.gpus:
        device = torch.device("cuda", TASK.gpus[0] % max(torch.cuda.device_count(), 1))
        torch.cuda.set_device(device)
    if int((torch.arange(8, device=device) * 2).sum()) != 56:
        raise WrongValuesError(f"rank {TASK.rank} cannot add")
    holder, port = meet()
    if not TASK.collective:
        return 0
    over_gpus = bool(TASK.gpus and TASK.over_gpus)
    if not dist.is_available() or (over_gpus and not dist.is_nccl_available()):
        raise UnavailableError("this torch was built without NCCL")
    store = open_store(dist, holder, port)
    store.set_timeout(datetime.timedelta(days=1))
    ask(progress=CONNECTING)
    backend = "nccl" if over_gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=TASK.rank, world_size=TASK.ranks, timeout=store.timeout)

    def all_reduce(count: int) -> tuple[float, int]:
        places = torch.arange(count, dtype=torch.int32, device=device if over_gpus else "cpu") % PERIOD
        values = places + TASK.rank % PERIOD
        int(values[0])  # waits for the GPU
        started = time.perf_counter()
        dist.all_reduce(values)
        if count == FIRST_COUNT:
            ask(progress=UNDER_WAY)
        int(values[0])
        return time.perf_counter() - started, int((values != places * TASK.ranks + sum_of_ranks()).sum())

    def part() -> None:
        # Once the store has gone, all were done.
        with contextlib.suppress(RuntimeError):
            if store.add("done", 1) == TASK.ranks:
                store.set("all done", "")
            store.wait(["all done"])

    return run_passes(all_reduce, part)


def with_jax() -> float:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax: Any = importlib.import_module("jax")
    numpy: Any = importlib.import_module("numpy")
    holder, port = meet()
    host = f"[{TASK.address}]" if ":" in TASK.address else TASK.address
    if TASK.collective:
        listening = f"{host}:{port}" if holder.getsockname()[0] == TASK.address else None
        holder.close()
        jax.distributed.initialize(
            f"{host}:{port}", TASK.ranks, TASK.rank, TASK.gpus or None, coordinator_bind_address=listening
        )
    platform = "gpu" if TASK.gpus and (TASK.over_gpus or not TASK.collective) else "cpu"
    devices = jax.local_devices(backend=platform)
    if int((jax.device_put(numpy.arange(8), devices[0]) * 2).sum()) != 56:
        raise WrongValuesError(f"rank {TASK.rank} cannot add")
    if not TASK.collective:
        return 0
    ask(progress=CONNECTING)
    # Every rank must compile the same programs: XLA shares that work among them, and would wait for ever.
    put_on_devices = jax.pmap(lambda values: values, backend=platform)
    add_up = jax.pmap(lambda values: jax.lax.psum(values, "all"), "all", backend=platform)
    everyone = jax.devices(platform)
    shares = sum(device.process_index % PERIOD for device in everyone)

    def all_reduce(count: int) -> tuple[float, int]:
        places = numpy.arange(count, dtype=numpy.int32) % PERIOD
        values = put_on_devices(numpy.stack([places + TASK.rank % PERIOD] * len(devices))).block_until_ready()
        started = time.perf_counter()
        sums = add_up(values).block_until_ready()
        return time.perf_counter() - started, int((numpy.asarray(sums) != places * len(everyone) + shares).sum())

    return run_passes(all_reduce, jax.distributed.shutdown)


def main() -> None:
    sys.path.insert(0, TASK.first_on_path)
    try:
        result = {"status": "ok", "seconds": with_jax() if TASK.framework == "jax" else with_torch()}
    except WrongValuesError as error:
        result = {"status": "wrong_values", "problem": str(error)}
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}"
        is_obstacle = isinstance(error, UnavailableError) or any(words in problem for words in OBSTACLES)
        result = {"status": "unavailable" if is_obstacle else "failed", "problem": problem.splitlines()[0][:300]}
    ask(**result)


main()
