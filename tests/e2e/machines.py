"""Machines with stand-in GPUs, and Python environments that hold only a package's version."""

import shutil
import sysconfig
import venv
from pathlib import Path

from harness import ROOT, STANDINS

SMALL = """
[plugin.health]
megabytes = 0.25
full_megabytes = 0.25
memory_megabytes = 0.25
matrix_size = 16
"""


def python_with_torch(directory, version="2.11.0+cu130", cuda="13.0"):
    """Returns the interpreter and its site-packages."""
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(directory)}, scheme="posix_prefix"))
    (packages / "torch").mkdir()
    (packages / "torch" / "__init__.py").write_text("raise SystemExit('this torch does not import')")
    (packages / "torch" / "version.py").write_text(f"__version__ = {version!r}\ncuda: str = {cuda!r}\n")
    return directory / "bin" / "python", packages


def give_gpus(sandbox, count, torch_works=True):
    """Every later launch of this sandbox sees stand-in GPUs, and the stand-in torch with its NCCL as a wheel."""
    python, packages = python_with_torch(sandbox.directory / "cuda-env")
    if torch_works:
        shutil.copytree(ROOT / "tests/standins/torch", packages / "torch", dirs_exist_ok=True)
    (packages / "nvidia" / "nccl").mkdir(parents=True)
    (packages / "nvidia" / "nccl" / "lib").symlink_to(STANDINS / "nccl")
    sandbox.env |= {
        "PYTHON_EXEC": python,
        "CUDA_VISIBLE_DEVICES": None,
        "LD_LIBRARY_PATH": STANDINS / "driver",
        "STANDIN_GPUS": count,
        "STANDIN_DIRECTORY": sandbox.directory,
        "GPULAUNCH_CONFIG": sandbox.write("small.toml", SMALL),
    }
    return packages


def tampering_driver(sandbox, real):
    """The environment that puts the tampering libcuda in front of `real`."""
    links = sandbox.directory / "real-driver"
    links.mkdir()
    (links / "libreal_cuda.so").symlink_to(real)
    return {"LD_LIBRARY_PATH": f"{STANDINS / 'tampering'}:{links}:{sandbox.env['LD_LIBRARY_PATH']}"}


def training_script(box, first=""):
    """One all-reduce under the stand-in torch, after the lines `first`. It leaves its network's name and rate."""
    body = f"""
import os
{first}
os.environ["STANDIN_NETWORK_FILE"] = "network." + os.environ["RANK"]
import torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
values = torch.arange(2)
dist.all_reduce(values)
assert values[1] == int(os.environ["WORLD_SIZE"])
"""
    return box.write("train.py", body)


def networks_used(box):
    """Each rank's (transport, Gb/s between hosts), since the last call."""
    files = sorted(box.directory.glob("network.*"))
    used = [(name, int(rate)) for name, rate in (file.read_text().split() for file in files)]
    for file in files:
        file.unlink()
    return used


def torch_imports(box):
    return len((box.directory / "torch-imports").read_text()) if box.exists("torch-imports") else 0
