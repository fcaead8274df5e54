"""Other frameworks and an old torch, in the environments that ./dev test-all makes."""

import pytest

from harness import ROOT, TRAIN, site_plugin

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples" / "frameworks"


@pytest.fixture(autouse=True)
def accelerate_on_cpu(box):
    box.env["ACCELERATE_USE_CPU"] = 1


def assert_trained_together(nodes):
    for rank, node in enumerate(nodes):
        assert f"rank {rank} of 2: weight 1.00" in node.ends_with(0).out


@pytest.mark.parametrize("framework", ["accelerate", "lightning", "deepspeed", "jax"])
def test_two_nodes(box, framework):
    box.activate("frameworks")
    assert_trained_together(box.static_job(2, EXAMPLES / f"{framework}_train.py"))


@pytest.mark.parametrize(
    ("environment", "module", "name"), [("old-torch", "torch", "torch"), ("stacks/jax", "jax", "JAX")]
)
def test_the_second_opinion_under_an_old_torch_and_under_jax(box, environment, module, name):
    box.activate(environment)
    doubt = {"id": "doubt", "severity": "error", "message": "something looks wrong", "certainty": "suspicion"}
    job = box.run("--nodes=2", *site_plugin(box, inspect={"findings": [doubt]}), box.write("w.py", f"import {module}"))
    assert f"own {name} passes a checked all-reduce" in job.err


def test_exec_hands_over_to_accelerate_launch(box):
    box.activate("frameworks")
    launch = (
        "accelerate launch --multi_gpu --num_processes $NNODES --num_machines $NNODES --machine_rank $NODE_RANK"
        f" --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT {TRAIN} --steps=3"
    )
    nodes = [node.ends_with(0) for node in box.static_job(2, "--exec", "sh", "-c", launch)]
    assert "with 2 workers on cpu over gloo" in nodes[0].out


@pytest.mark.parametrize("started", ["together", "separately"])
def test_ddp_under_a_torch_older_than_the_store(box, started):
    box.activate("old-torch")
    worker = box.write(
        "w.py",
        f"""
        import os, runpy, torch
        print(torch.__version__[:3], *map(os.getenv, ["TORCHELASTIC_USE_AGENT_STORE", "NCCL_ASYNC_ERROR_HANDLING"]))
        runpy.run_path("{TRAIN}", run_name="__main__")
    """,
    )
    nodes = [box.start("--nodes=2", worker)] if started == "together" else box.static_job(2, worker)
    for node in nodes:
        assert "2.1 False 1" in node.ends_with(0).out
    assert "step 100: loss 0.0299" in nodes[0].out
