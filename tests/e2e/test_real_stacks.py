"""The static checks on real wheels and a real conda environment, held against what Python really does."""

import sys
from pathlib import Path

import pytest

from harness import ROOT, STANDINS, alarms, details, message
from stacks import cudnn

STACKS = ROOT / "build" / "stacks"
slow = pytest.mark.slow
MAPPED = "print(*{line.split()[-1] for line in open('/proc/self/maps')})"


def python_of(name):
    python = Path(sys.executable) if name == "newest" else STACKS / name / "bin" / "python"
    if name == "conda" and not python.exists():
        pytest.skip("needs micromamba")
    return python


@pytest.mark.parametrize(
    "name", ["newest", *(pytest.param(name, marks=slow) for name in ("torch-2.4", "conda", "jax"))]
)
def test_a_healthy_environment_has_no_finding(box, name):
    python = python_of(name)
    report = box.run("doctor", "--json", "--strict", "--check=full", env={"PYTHON_EXEC": python}).json
    assert [finding for finding in report["findings"] if finding["id"].startswith("cuda_compat.")] == []
    stack = details(report, "cuda_compat")
    assert all(stack[fact] for fact in ("cudnn", "nccl_version"))
    assert details(report, "cuda_compat", "verify")["passed"][0] == ("import jax" if name == "jax" else "import torch")
    if name != "jax":
        ask = "import torch; print(torch._C._GLIBCXX_USE_CXX11_ABI, *(torch._C._cudnn.getRuntimeVersion()), sep='.'); "
        facts, mapped = box.spawn([python, "-c", ask + MAPPED]).ends_with(0).out.splitlines()
        assert facts == f"{stack['torch_abi'] == 'cxx11'}.{stack['cudnn']}"
        assert stack["nccl"] in mapped.split()


@pytest.mark.parametrize(("architecture", "expected"), [(90, []), (89, []), (60, ["cuda_compat.no_gpu_code"])])
def test_the_real_torchs_gpu_code_is_read(box, architecture, expected):
    env = {"CUDA_VISIBLE_DEVICES": None, "LD_LIBRARY_PATH": STANDINS / "driver", "STANDIN_ARCHITECTURE": architecture}
    report = box.run("env", "--json", env=env, status=69 if expected else 0).json
    assert [name for name in alarms(report) if name.startswith("cuda_compat.")] == expected


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in ("torch-2.4", "conda")] + ["newest"])
def test_an_older_cudnn_on_the_path_is_repaired_exactly_when_torch_would_load_it(box, name):
    python = python_of(name)
    env = {"PYTHON_EXEC": python, "LD_LIBRARY_PATH": cudnn(box.directory / "old", "9.0.0").parent}
    script = box.write("w.py", "import ctypes, torch; print(ctypes.CDLL('libcudnn.so.9').cudnnGetVersion())")
    shadowed = box.spawn([python, script], env=env).ends_with(0).out == "90000\n"
    job = box.run("--strict", script, env=env)
    assert job.out != "90000\n"
    assert ("repaired" in job.err) == shadowed == (name == "torch-2.4")


@slow
@pytest.mark.parametrize(
    ("package", "load"), [("torchvision", "_C.so"), ("xformers", "_C.so"), ("torchaudio", "lib/libtorchaudio.so")]
)
def test_an_extension_built_for_another_torch_is_named_with_a_symbol_that_is_really_missing(box, package, load):
    (packages,) = (STACKS / "torch-2.4").glob("lib/python*/site-packages")
    (box.directory / "other").mkdir()
    for path in packages.glob(f"{package}*"):
        (box.directory / "other" / path.name).symlink_to(path)
    script = box.write("w.py", f"import ctypes, torch; ctypes.CDLL('other/{package}/{load}'); import {package}")
    matching = box.run("--strict", "--report=report.json", script, env={"PYTHON_EXEC": python_of("torch-2.4")})
    assert package in details(box.read_json("report.json"), "cuda_compat", "audit")["extensions"], matching.err

    # Its CUDA runtime too, so that the loader gets as far as the symbols.
    env = {"PYTHONPATH": box.directory / "other", "LD_LIBRARY_PATH": packages / "nvidia/cuda_runtime/lib"}
    job = box.run("--report=report.json", script, env=env, status=1)
    print(job.err)
    said = message(box.read_json("report.json"), "cuda_compat.extension_abi")
    assert said.startswith(package)
    assert "undefined symbol" in job.err
    symbol = said.partition(", which no loaded")[0].rpartition("(")[2].rstrip(")")
    lookup = (
        f"import ctypes, torch; print(hasattr(ctypes.CDLL(torch.__path__[0] + '/lib/libtorch_python.so'), '{symbol}'))"
    )
    assert box.spawn([sys.executable, "-c", lookup]).ends_with(0).out == "False\n"
    assert box.spawn([python_of("torch-2.4"), "-c", lookup]).ends_with(0).out == "True\n"
    if package != "xformers":  # which catches the error, and runs without its kernels
        box.spawn([sys.executable, "-c", f"import {package}"], env=env).ends_with(1)
