"""The main job, with real PyTorch."""

import signal
import sys

import torch

from harness import TRAIN, wait_until


def weights(box, name):
    return torch.load(box.directory / name)["model"]


def test_three_nodes_that_stop_and_resume_reach_the_weights_of_one_process(box):
    alone = box.spawn([sys.executable, TRAIN, "--steps=60", "--checkpoint=alone.pt"])
    box.run("--nodes", 3, TRAIN, "--steps=30", "--checkpoint=job.pt")
    halfway = weights(box, "job.pt")
    job = box.run("--nodes", 3, TRAIN, "--steps=60", "--checkpoint=job.pt")
    alone.ends_with(0)

    assert "gpulaunch: 3 workers on 3 nodes, all on this machine, " in job.err
    assert "training from step 30 with 3 workers on cpu over gloo" in job.out
    torch.testing.assert_close(weights(box, "job.pt"), weights(box, "alone.pt"), rtol=0, atol=1e-6)
    assert not torch.allclose(halfway["0.weight"], weights(box, "alone.pt")["0.weight"], rtol=0, atol=1e-4)


def test_the_example_ends_gloos_threads_before_python_ends(box):
    body = f"""
        import runpy
        runpy.run_path({str(TRAIN)!r}, run_name="__main__")
        time.sleep(1)  # the kernel lists a thread for a moment after its join
        assert not [name for name in pathlib.Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]
    """
    assert "over gloo" in box.run("--nodes=2", box.script(body), "--steps=2", env={"CUDA_VISIBLE_DEVICES": ""}).out


def test_the_example_saves_on_sigusr1_and_stops_cleanly_on_sigterm(box):
    job = box.start("--nodes", 2, TRAIN, "--steps=1000000", "--every=1000000", "--checkpoint=job.pt")
    job.wait_for("training from step 0").send(signal.SIGUSR1)
    job.wait_for("saved").send(signal.SIGTERM)
    job.ends_with(143)
    assert f"stopped at step {torch.load(box.directory / 'job.pt')['step']}\n" in job.out


def test_training_leaves_the_slow_default_network_for_the_fast_one(box, lab):
    pods = lab.case_a()
    flags = ["--nodes=3", "--rdzv-endpoint=10.1.0.1:29400"]
    # On busy cores a probe takes its longest samples, 16 MB from each pod. The training must outweigh even those.
    steps = 240
    nodes = [box.start(*flags, TRAIN, "--width=512", f"--steps={steps}", on=pod) for pod in pods]
    wait_until(lambda: any("training from step 0" in node.out for node in nodes), "the first step")
    probed = sum(pod.sent_bytes("eth0") for pod in pods)
    for node in nodes:
        node.ends_with(0)

    # Everything counts, the launcher's own measurements too.
    slow, fast = (sum(pod.sent_bytes(interface) for pod in pods) for interface in ("eth0", "net1"))
    print(f"eth0 {slow} bytes, {slow - probed} while training; net1 {fast} bytes: {fast / (slow + fast):.2%}")
    gradient = 512 * 512 * 4
    assert slow - probed < gradient
    assert fast > 3 * steps * gradient
    assert fast / (slow + fast) > 0.95
