"""Has `accelerate launch` read its flags and its file. Prints what it would start, in place of starting that."""

from __future__ import annotations

import functools
import json
import os
import sys
from argparse import Namespace
from typing import Any, NoReturn

before = dict(os.environ)
# As under the accelerate program, the working directory hides no module.
sys.path[:] = filter(None, sys.path)

import torch.distributed.run
from accelerate.commands import launch

STARTERS = {"simple": launch.multi_gpu_launcher, "multi_gpu": launch.multi_gpu_launcher}
STARTERS["deepspeed"] = launch.deepspeed_launcher
answer: dict[str, Any] = {}


def has_accelerator() -> bool:
    return bool(getattr(torch, "accelerator", torch.cuda).is_available())


def start(kind: str, args: Namespace) -> None:
    answer.update(
        kind=kind,
        machines=args.num_machines,
        processes=args.num_processes,
        machine_rank=args.machine_rank or 0,
        address=args.main_process_ip,
        port=args.main_process_port,
        # Without this variable, processes that have no GPU would each train alone.
        uses_cpu=bool(args.cpu or getattr(args, "use_cpu", False) or not has_accelerator()),
        script_words=1 + len(args.training_script_args),
        is_module=args.module,
        is_program=args.no_python,
    )
    args.num_machines, args.main_process_port = 1, 0
    STARTERS[kind](args)


def refuse(*_: object) -> NoReturn:
    sys.exit("this configuration is for TPUs or for SageMaker's own launcher")


def print_answer(_: Namespace) -> None:
    # Accelerate repeats every variable in upper case.
    known = {(name.upper(), value) for name, value in before.items()} | set(before.items())
    answer["variables"] = {name: value for name, value in os.environ.items() if (name, value) not in known}
    print("\ngpulaunch", json.dumps(answer), flush=True)
    os._exit(0)


torch.distributed.run.run = print_answer
for name in STARTERS:
    setattr(launch, f"{name}_launcher", functools.partial(start, name))
launch.tpu_launcher = launch.tpu_pod_launcher = launch.sagemaker_launcher = refuse
arguments = launch.launch_command_parser().parse_args(sys.argv[1:])
answer["has_file"] = bool(arguments.config_file or (os.path.isfile(launch.default_config_file) and not arguments.cpu))
launch.launch_command(arguments)
