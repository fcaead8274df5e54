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
