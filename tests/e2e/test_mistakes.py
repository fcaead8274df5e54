"""Mistakes in the launch itself are named before the wait for the other nodes."""

import pytest

from harness import BINARY, free_port

TRUE = ["--no-python", "true"]
ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "a,b"}


def task(node, tasks=2):
    return ALLOCATION | {
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_NODES": 2,
        "SLURM_STEP_NODELIST": "a,b",
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_NODEID": node,
        "SLURM_PROCID": node * tasks // 2,
    }


def test_a_launcher_for_each_gpu_under_srun_stops_at_once(box, lab):
    hosts = lab.hosts("a", "b")
    flags = ["--nnodes=2", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.1.0.1:29400"]
    refused = box.run(*flags, *TRUE, on=hosts[0], env=task(0, tasks=4), status=2)
    assert "has 4 tasks, and --nnodes is 2" in refused.err
    assert "--ntasks-per-node=1" in refused.err
    for tasks, more in [(2, []), (4, ["--ignore=launcher.extra_tasks"])]:
        for node in [box.start(*flags, *more, *TRUE, on=host, env=task(n, tasks)) for n, host in enumerate(hosts)]:
            assert "warning" not in node.ends_with(0).err


def test_a_batch_script_without_srun_is_named_with_the_first_waiting_line(box):
    node = box.static_node(0, 2, free_port(), *TRUE, env=ALLOCATION)
    node.wait_for("Missing: node rank 1. A batch script runs on one node only: start gpulaunch with srun")
    assert "batch" not in box.static_node(0, 2, free_port(), *TRUE).wait_for("Missing: node rank 1\n").err


def test_a_node_rank_that_was_expanded_too_early_ends_both_tasks(box, lab):
    hosts = lab.hosts("a", "b")

    def step(*ranks):
        flags = ["--nnodes=2", "--master-addr=10.1.0." + str(ranks.index(0) + 1)]
        return [box.start(*flags, f"--node-rank={ranks[n]}", *TRUE, on=hosts[n], env=task(n)) for n in range(2)]

    for node in step(0, 0):
        assert "--node-rank is 0 where SLURM_NODEID is 1" in node.ends_with(75).err
    for node in step(1, 0):
        assert "SLURM_NODEID" not in node.ends_with(0).err


@pytest.mark.parametrize("is_forwarded", [False, True])
def test_a_doubtful_node_rank_0_waits_a_while_for_the_task_with_the_address(box, lab, is_forwarded):
    hosts = lab.hosts("a", "b")
    flags = ["--nnodes=2", "--master-addr=10.1.0.1", "--node-rank=0", *["--rdzv-conf=join_timeout=4"] * is_forwarded]
    early = box.start(*flags, *TRUE, on=hosts[1], env=task(1))
    if is_forwarded:
        early.wait_for("10.1.0.1 is not an address of this host")
    else:
        early.wait_for("to listen at 10.1.0.1")
        for node in [early, box.start(*flags, *TRUE, on=hosts[0], env=task(0))]:
            assert "--node-rank is 0 where SLURM_NODEID is 1" in node.ends_with(75).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--nnodes=2", "--node_rank=1", "--master_addr="], "a shell variable is probably unset"),
        (["--nnodes=2", "--node_rank="], "A shell variable is probably unset"),
        (["--nnodes=2", "--rdzv-endpoint=:29400"], "A shell variable is probably unset"),
        (["--nnodes=2", "--node_rank", "train.py"], "a shell variable before it is probably unset"),
        (["--nnodes=$NODES"], "No shell expanded that variable"),
    ],
)
def test_a_value_that_a_shell_spoilt_is_named(box, flags, words):
    assert words in box.run(*flags, "x.py", status=2).err


def test_an_empty_address_is_harmless_on_one_node(box):
    assert "warning" not in box.run("--nnodes=1", "--master_addr=", *TRUE).err


def test_rdzv_conf_takes_quotes_and_warns_of_an_unknown_key(box):
    assert "warning" not in box.run("--rdzv-conf='join_timeout=5,read_timeout=9,timeout=5'", *TRUE).err
    assert "'join_timout' has no effect; did you mean 'join_timeout'" in box.run("--rdzv-conf=join_timout=5", *TRUE).err


def test_status_of_a_slurm_job_needs_slurm(box):
    assert "srun is not on the PATH" in box.run("status", 77, env={"PATH": box.directory}, status=2).err


def test_a_waiting_job_says_when_it_has_enough_nodes(box):
    flags = ["--nnodes=1:3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    first, _ = (box.start(*flags, f"--rdzv-conf=is_host={host},last_call_timeout=999", *TRUE) for host in (1, 0))
    first.wait_for(" (2 nodes). That is enough")


def test_a_space_after_a_backslash_is_named(box):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--out", required=True)
        parser.add_argument("--fp16", action="store_true")
        parser.parse_args()
    """
    box.write("train.py", source)

    def launch(line):
        job = box.spawn(["sh", box.write("launch.sh", f"{BINARY} {line}\n")])
        job.process.wait()
        return job.err

    assert "the script ' ' was not found. A space or a carriage return after a backslash" in launch("\\ \ntrain.py")
    assert "warning: the script's last argument is ' '" in launch("train.py \\ \n--out x")
    assert "[shell.blank_argument]" in launch("train.py --fp16 \\ \n--out x")
    assert "backslash" not in launch("train.py --out ' '")
