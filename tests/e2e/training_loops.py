"""Training loops of the usual kinds, over NCCL where there is a GPU. They run until the file "go" exists.

While the file "slow" holds "1 host 0.1" or "1 gpu 0.1", rank 1 takes a tenth longer over each step.
"""

import argparse
import os
import pathlib
import random
import statistics
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--pause", type=float, default=0.1, help="seconds of each step that stand for more layers")
parser.add_argument("--steps", type=int)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--alone", type=float, default=60, help="seconds for which rank 0 saves or evaluates")
options = parser.parse_args()

rank, size, width = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), options.width
device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).to(device)
torch.manual_seed(rank)
batch = torch.randn(width, width, device=device)


def work(seconds):
    if device.type == "cpu":
        time.sleep(seconds)
    else:
        torch.cuda._sleep(int(seconds * 1.9e9))


def learn(model, pause=lambda: options.pause):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(_number):
        work(pause())
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def ddp():
    return learn(torch.nn.parallel.DistributedDataParallel(layers))


def uneven():
    """Each rank's batch has another length in each step."""
    return learn(torch.nn.parallel.DistributedDataParallel(layers), lambda: options.pause * random.uniform(0.3, 1.7))


def gathers():
    """The ranks share their features, whose length changes from step to step."""
    train = ddp()

    def step(number):
        features = batch[: random.Random(number).randint(width // 4, width)]
        dist.all_gather([torch.empty_like(features) for _ in range(size)], features)
        train(number)

    return step


def unbucketed():
    """Each of many gradients is reduced by itself."""

    def step(_number):
        work(options.pause)
        for waiting in [dist.all_reduce(row[: 64 + place], async_op=True) for place, row in enumerate(batch[:60])]:
            waiting.wait()

    return step


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (size,))
    for module in [*layers, layers]:
        fully_shard(module, mesh=mesh)
    return learn(layers)


def pipeline():
    """The last stage has the loss too, and so more to do."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    layers.register_forward_pre_hook(lambda *_: work(options.pause / 8 * (1.5 if rank == size - 1 else 1)))
    stage = PipelineStage(layers, rank, size, device)
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layers.parameters(), lr=1e-3)

    def step(_number):
        optimizer.zero_grad()
        schedule.step(*[batch][: rank == 0], target=batch if rank == size - 1 else None)
        optimizer.step()

    return step


def subgroups():
    """Two models, of which one takes longer."""
    group, _ = dist.new_subgroups(size // 2)
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
    return learn(model, lambda: options.pause * (1 if rank < size // 2 else 1.5))


def saves():
    train = ddp()

    def step(number):
        train(number)
        if number % 200 == 60:
            if rank == 0:
                time.sleep(options.alone)  # writing the checkpoint
            dist.barrier()

    return step


def evaluates():
    """Rank 0 goes through its batches alone, and tells the others of each."""
    train = ddp()

    def step(number):
        train(number)
        for _ in range(int(options.alone / options.pause) if number % 200 == 60 else 0):
            if rank == 0:
                work(options.pause)
                layers(batch).sum().item()
            dist.all_reduce(torch.zeros(1, device=device))

    return step


def graphs():
    return replay(dist.new_group())


def mixed_graphs():
    """The graph shares its group with the loop's own all-reduce."""
    return replay(dist.group.WORLD)


def replay(group):
    """The same step twice, since a slow GPU is slow inside a graph."""

    def whole_step(pause):
        work(pause)
        gradients = torch.autograd.grad(layers(batch).square().mean(), list(layers.parameters()))
        dist.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]), group=group)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        whole_step(options.pause)
    stream.synchronize()
    with torch.cuda.graph(usual := torch.cuda.CUDAGraph()):
        whole_step(options.pause)
    with torch.cuda.graph(slower := torch.cuda.CUDAGraph()):
        whole_step(options.pause * 1.11)
    return lambda _number: (slower if slowness("gpu") else usual).replay()


def slowness(where):
    order = pathlib.Path("slow").read_text().split() if os.path.exists("slow") else []
    return float(order[2]) if order[:2] == [str(rank), where] else 0


def delay(times):
    if share := slowness("host"):
        time.sleep(statistics.median(times[10:30]) * share)
    if (share := slowness("gpu")) and not options.kind.endswith("graphs"):
        work(statistics.median(times[10:30]) * share)


def train(step):
    times = []
    while len(times) != options.steps:
        started = time.monotonic()
        delay(times)
        if os.path.exists(f"sleep.{rank}"):
            time.sleep(40)  # a stalled read
            os.remove(f"sleep.{rank}")
        step(len(times))
        dist.all_reduce(stop := torch.tensor([float(os.path.exists("go"))], device=device))
        if stop.item():
            break
        times.append(time.monotonic() - started)
        if len(times) == 30:
            pathlib.Path(f"rank{rank}.tmp").write_text(str(os.getpid()))
            os.rename(f"rank{rank}.tmp", f"rank{rank}.pid")


train(globals()[options.kind]())
if options.steps:
    print("weights", sum(weights.double().sum().item() for weights in layers.parameters()).hex())
dist.barrier()
dist.destroy_process_group()
