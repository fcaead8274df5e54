"""Forward compatibility, and a driver that is still starting."""

import subprocess

import pytest

from harness import STANDINS, message, on_standins
from stacks import Stack, expect, fatbin, with_cache

pytestmark = on_standins


@pytest.fixture
def stack(box):
    return Stack(box)


def compat_directory(box, version, *, cuda, error=0, branches=(535, 550, 570)):
    """The stand-in libcuda with the note that a real compat one has."""
    directory = box.write("cuda/compat/STANDIN_CUDA_VERSION", str(cuda)).parent
    box.write("cuda/compat/STANDIN_INIT_ERROR", str(error))
    note = box.write("note", f'NVIDIA Corporation\0\0{{"format":1,"driver":{list(branches)}}}\0')
    copy = directory / f"libcuda.so.{version}"
    subprocess.run(
        ["objcopy", f"--add-section=.note.cuda.fwd_compatibility={note}", STANDINS / "driver/libcuda.so.1", copy],
        check=True,
    )
    (directory / "libcuda.so.1").symlink_to(copy.name)
    box.env["CUDA_HOME"] = directory.parent
    return directory


def host_with_driver(box, lab, version, cuda):
    host = lab.host("a")
    box.write("driver/nvidia/version", f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}")
    host.sh(f"mount --bind {box.directory}/driver /proc/driver")
    box.env["STANDIN_CUDA_VERSION"] = cuda
    return host


def served(box, host, *flags):
    """The CUDA version of the libcuda that a worker gets."""
    script = "from ctypes import *; v = c_int(); CDLL('libcuda.so.1').cuDriverGetVersion(byref(v)); print(v.value)"
    return int(box.run("--strict", *flags, box.write("w.py", script), on=host).out)


def test_forward_compatibility_is_turned_on_only_when_it_is_needed(box, lab, stack):
    compat_directory(box, "580.95.05", cuda=13000)
    host = host_with_driver(box, lab, "535.104.05", 12020)
    assert served(box, host) == 13000
    assert "turned forward compatibility on" in box.launches[-1].err
    assert "error 35" in expect(stack.check("--no-repair", on=host, status=69), "driver_too_old")
    box.write(stack.packages / "torch/version.py", "__version__ = '2.8.0'\ncuda = '12.9'")
    assert served(box, host) == 12020


def test_forward_compatibility_serves_a_jax_beside_an_older_torch(box, lab, stack):
    compat_directory(box, "580.95.05", cuda=13000)
    box.write(stack.jax(13).packages / "torch/version.py", "__version__ = '2.8.0'\ncuda = '12.9'")
    assert served(box, host_with_driver(box, lab, "535.104.05", 12020)) == 13000


def test_forward_compatibility_also_serves_ptx_that_is_too_new(box, lab, stack):
    compat_directory(box, "595.45.04", cuda=13020, branches=[580])
    stack.torch(code=fatbin(["compute_80/9.2"]))
    assert served(box, host_with_driver(box, lab, "580.105.08", 13000)) == 13020


@pytest.mark.parametrize(
    ("driver", "options", "words"),
    [
        ("545.23.08", {}, "branches 535, 550, 570, and not on 545"),
        ("535.104.05", {"error": 804}, "which this GPU does not allow (cuInit gives 804)"),
        ("535.104.05", {"cuda": 12090}, "too old as well"),
    ],
)
def test_forward_compatibility_that_would_not_work_stays_off(box, lab, stack, driver, options, words):
    compat_directory(box, "580.95.05", **{"cuda": 13000} | options)
    report = stack.check(on=host_with_driver(box, lab, driver, 12020), status=69)
    expect(report, "driver_too_old")
    assert words in message(report, "cuda_compat.forward_compat_refused")
    assert "LD_LIBRARY_PATH" not in report["env"]


@pytest.mark.parametrize(
    ("driver", "host_cuda", "error", "expected"),
    [("580.105.08", 13000, 803, 13000), ("525.147.05", 12000, 804, 12000), ("535.104.05", 12020, 0, 12090)],
)
def test_a_compat_directory_in_the_loaders_cache_is_passed_over_only_when_it_fails(
    box, lab, stack, driver, host_cuda, error, expected
):
    box.write(stack.packages / "torch/version.py", "__version__ = '2.8.0'\ncuda = '12.9'")
    compat = compat_directory(box, "575.57.08", cuda=12090, error=error)
    host = with_cache(box, host_with_driver(box, lab, driver, host_cuda), compat, STANDINS / "driver")
    box.env["LD_LIBRARY_PATH"] = None
    assert served(box, host) == expected
    assert ("compat/libcuda.so.1, from the loader's cache" in box.launches[-1].err) == bool(error)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"STANDIN_FABRIC_STATE": 1}, "NVLink fabric: not started"),
        ({"STANDIN_FABRIC_STATE": 2, "GPULAUNCH_CHECK_TIMEOUT": 6}, "NVLink fabric: in progress"),
        ({"STANDIN_FABRIC_STATE": 2, "STANDIN_FABRIC_UP_AT_QUERY": 4}, None),
        ({"STANDIN_FABRIC_STATE": 0, "STANDIN_INIT_ERROR": 0}, None),
        ({"STANDIN_FABRIC_STATE": 3, "STANDIN_INIT_ERROR": 0}, None),
    ],
)
def test_a_fabric_manager_that_is_starting_is_waited_for_and_one_that_is_not_is_named(stack, env, words):
    report = stack.check(env={"STANDIN_INIT_ERROR": 802} | env, status=69 if words else 0)
    if words:
        assert words in expect(report, "driver_failed")
        assert "nvidia-fabricmanager" in report["findings"][0]["fix"]
    else:
        assert (report["findings"], len(report["inventory"]["gpus"])) == ([], 1)
