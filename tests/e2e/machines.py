"""Machines with stand-in GPUs, and Python environments that hold only a package's version."""

import sysconfig
import venv
from pathlib import Path

from harness import STANDINS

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
    (packages / "torch" / "__init__.py").write_text("raise SystemExit('the launcher must not import torch')")
    (packages / "torch" / "version.py").write_text(f"__version__ = {version!r}\ncuda: str = {cuda!r}\n")
    return directory / "bin" / "python", packages


def give_gpus(sandbox, count):
    """Every later launch of this sandbox sees stand-in GPUs, and a CUDA torch with the stand-in NCCL as its wheel."""
    python, packages = python_with_torch(sandbox.directory / "cuda-env")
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
