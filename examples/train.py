"""A small DDP training run, on NCCL where there are GPUs and on gloo elsewhere.

    gpulaunch --nodes 3 examples/train.py --checkpoint model.pt

Every step has one batch for the whole job, so any number of workers reaches the same weights, within rounding.
Run it again with the same checkpoint to resume. SIGUSR1 saves one; SIGTERM saves one and stops.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, as DDP would, it holds the process group for good
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fits a small network to a fixed random function.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=96, help="samples in a step, over all workers")
    parser.add_argument("--width", type=int, default=128, help="of the hidden layers")
    parser.add_argument("--checkpoint", type=Path, help="on a file system that every node can read")
    parser.add_argument("--every", type=int, default=20, help="steps between reports and checkpoints")
    return parser.parse_args()


def join_job() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def make_batch(step: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    teacher = torch.randn(FEATURES, 1, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(step))
    return inputs, torch.tanh(inputs @ teacher / FEATURES**0.5)


def save(path: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    # A worker that is killed in mid-write must not ruin the last good checkpoint.
    draft = path.with_name(path.name + ".partial")
    torch.save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, draft)
    draft.replace(path)


def resume(path: Path | None, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    if path is None or not path.exists():
        return 0
    state = torch.load(path, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return int(state["step"])


def main() -> None:
    args = parse_arguments()
    signalled: set[int] = set()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: signalled.add(received))
    device = join_job()
    rank, workers = dist.get_rank(), dist.get_world_size()

    def say(words: str) -> None:
        if rank == 0:
            print(words, flush=True)

    torch.manual_seed(0)
    width = args.width
    model = nn.Sequential(
        nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0 / width, momentum=0.9)
    step = resume(args.checkpoint, model, optimizer)
    parallel = DistributedDataParallel(model)
    say(f"training from step {step} with {workers} workers on {device.type} over {dist.get_backend()}")

    stop = 0.0
    while step < args.steps and not stop:
        step += 1
        inputs, targets = (whole[rank::workers].to(device) for whole in make_batch(step, args.batch))
        share = (parallel(inputs) - targets).square().sum() / args.batch
        optimizer.zero_grad()
        (share * workers).backward()  # DDP averages the workers' gradients, and we want their sum
        optimizer.step()

        # Signals reach the workers at different moments, and all must act on one at the same step.
        heard = signalled.copy()
        signalled -= heard
        totals = torch.tensor([share.item(), signal.SIGUSR1 in heard, signal.SIGTERM in heard], device=device)
        dist.all_reduce(totals)
        loss, asked_to_save, stop = totals.tolist()
        if asked_to_save or stop or step % args.every == 0 or step == args.steps:
            if args.checkpoint and rank == 0:
                save(args.checkpoint, step, model, optimizer)
            say(f"step {step}: loss {loss:.5f}{', saved' if args.checkpoint else ''}")

    say(f"{'stopped' if stop else 'finished'} at step {step}")
    # Gloo's threads end with the group's last user. One that outlives Python can abort the worker.
    del parallel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
