"""gpulaunch as a real container's PID 1."""

import re

import pytest
import torch

from clusters import Podman
from hosts import JOB

pytestmark = pytest.mark.slow


@pytest.fixture
def podman(box, lab):
    engine = Podman(box, lab)
    yield engine
    engine.close()


def test_three_containers_train_on_the_fast_network_and_checkpoint_when_stopped(box, lab, podman):
    assert "Ready: 1 worker" in podman.built.out
    pods = lab.case_a()
    shared = box.directory / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    # torch asks for the user's name, and for a temporary directory.
    flags = [f"--volume={shared}:/shared", "--env=USER=someone", "--env=TMPDIR=/shared"]
    training = ["train.py", "--width=512", "--steps=999999", "--every=40", "--checkpoint=/shared/c.pt"]
    nodes = [
        podman.container(f"c{number}", pod, "--nodes=3", *JOB, *["python"] * (number == 1), *training, flags=flags)
        for number, pod in enumerate(pods)
    ]
    # The training must outweigh the probes' longest samples, which busy cores bring about.
    nodes[0].wait_for("step 240:")
    podman.run("stop", "--time=60", "c2")
    for node in nodes:
        node.ends_with(143)
    assert f"stopped at step {torch.load(shared / 'c.pt')['step']}\n" in nodes[0].out
    slow, fast = (sum(pod.sent_bytes(interface) for pod in pods) for interface in ("eth0", "net1"))
    assert fast / (slow + fast) > 0.95


def test_pid_1_reaps_orphans_and_passes_the_status_on_with_nowhere_to_write(lab, podman):
    host = lab.host("a")
    script = "(sleep 0.1 &); sleep 1; cat /proc/1/comm; grep -l 'State:.Z' /proc/[0-9]*/status; exit 7"
    job = podman.container("one", host, "--no-python", "sh", "-c", script, flags=["--ipc=none"])
    assert job.ends_with(7).out == "gpulaunch\n"

    own = podman.container(
        "two", host, "sh", "-c", "echo $$ $NNODES $GLOO_SOCKET_IFNAME", flags=["--env=GPULAUNCH_EXEC=1"]
    )
    assert own.ends_with(0).out == "1 1 lo\n"
    refused = podman.container("three", host, "--nodes=3", "train.py").ends_with(2)
    assert re.search("first process.*--local", refused.err)
