import os

import pytest

from harness import BINARY, Sandbox
from hosts import Lab, isolate_network

# Where it can, each test process gets a network of its own, with free ports and no route out.
ISOLATED = isolate_network()


def pytest_sessionstart():
    if not BINARY.exists():
        pytest.exit(f"{BINARY} is missing: run ./dev build", returncode=2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        (pytest.fail if os.environ.get("GPULAUNCH_TESTS_NEED_GPU") else pytest.skip)("needs an NVIDIA GPU")


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture
def lab(tmp_path):
    if not ISOLATED:
        pytest.skip("needs root, to make namespaces")
    hosts = Lab(tmp_path)
    yield hosts
    hosts.close()


@pytest.fixture
def whole_gpu(one_real_gpu):
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run it without -n")


@pytest.fixture
def one_real_gpu(box):
    box.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    box.env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other tests' processes hold the GPU's memory too
        box.env["GPULAUNCH_CONFIG"] = box.write("shared.toml", "[plugin.health]\nstray_megabytes = 1_000_000")
    yield
    for launch in box.launches:
        print(f"\n$ {' '.join(launch.process.args)}\n{launch.err}{launch.out[:1500]}")
