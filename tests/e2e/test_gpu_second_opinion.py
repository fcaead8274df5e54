"""Jobs that a probe would wrongly refuse, on a real GPU with the real NCCL, under torchrun and gpulaunch alike."""

import os
import sys

import pytest

from harness import BINARY, ROOT, STANDINS, TRAIN, details, free_port

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_real_gpu")]

LAUNCHERS = {"torchrun": [sys.executable, "-m", "torch.distributed.run"], "gpulaunch": [BINARY]}
PLUGIN = {"NCCL_NET_PLUGIN": STANDINS / "plugin/libnccl-net.so.1", "NCCL_NET": "Standin"}


def under_both(box, script, env):
    """Two nodes of one rank each, with the same flags. Returns what gpulaunch's first node said."""
    nodes = []
    for launcher in LAUNCHERS.values():
        flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        for rank in (0, 1):
            command = [*launcher, *flags, f"--node-rank={rank}", script, "--steps=5"]
            nodes.append(box.spawn(command, env=env | {"NCCL_HOSTID": f"host{rank}"}))
    for node in nodes:
        node.ends_with(0)
    assert all("with 2 workers on cuda over nccl" in node.out for node in nodes[::2])
    return [line for line in nodes[2].err.splitlines() if line.startswith("gpulaunch:")]


def warnings(lines):
    return [line for line in lines if line.startswith(("gpulaunch: warning", "gpulaunch: error"))]


def test_a_script_that_corrects_its_interface_for_itself(box):
    script = box.write("train.py", f"import os\nos.environ['NCCL_SOCKET_IFNAME'] = 'lo'\n{TRAIN.read_text()}")
    (warning,) = warnings(under_both(box, script, {"NCCL_SOCKET_IFNAME": "ib7"}))
    assert warning.endswith("[health.collective_failed]")


def test_a_network_plugin_that_works_only_beside_torch(box):
    (warning,) = warnings(under_both(box, TRAIN, PLUGIN | {"STANDIN_PLUGIN_NEEDS": "libc10.so"}))
    assert warning.endswith("[health.collective_failed]")
    assert "torch passes a checked all-reduce via NET/Standin" in warning


def test_an_nccl_that_takes_75_seconds_to_start(box):
    said = under_both(box, TRAIN, PLUGIN | {"STANDIN_PLUGIN_START_SECONDS": 75})
    assert warnings(said) == []
    assert any(line.startswith("gpulaunch: waiting, 60 s so far: NCCL") for line in said)


def test_a_plugin_that_needs_the_frameworks_cuda_runtime_loads_in_the_probe(box):
    import torch

    env = PLUGIN | {"STANDIN_PLUGIN_NEEDS": f"libcudart.so.{torch.version.cuda.split('.')[0]}"}
    assert details(box.run("doctor", "--json", "--strict", "--nodes=2", env=env).json, "health")["network"] == "Standin"


@pytest.mark.parametrize(("needs", "status"), [("xla_cuda_plugin.so", 0), ("libnothing.so", 69)])
def test_jax_gives_the_second_opinion_for_a_jax_script(box, needs, status):
    plugins = pytest.importorskip("jax_plugins")
    folder = next(name for name in os.listdir(plugins.__path__[0]) if name.startswith("xla_cuda"))
    env = PLUGIN | {"STANDIN_PLUGIN_NEEDS": f"{plugins.__path__[0]}/{folder}/{needs}"}
    env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    job = box.run("--nodes=2", ROOT / "examples/frameworks/jax_train.py", env=env, status=status)
    assert ("JAX passes a checked all-reduce" if status == 0 else "JAX fails") in job.err
