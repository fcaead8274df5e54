"""Slurm: the environments that its tasks get, and then a real cluster."""

import os
import signal
import socket

import pytest

from clusters import slurm_says, start_slurm
from harness import BINARY, DUMP_ENV, ROOT, TRAIN, details, is_alive, wait_until
from machines import give_gpus

PLACE = ["RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"]
FOR_SLURM_READERS = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS"]


def places(box, workers, names=PLACE):
    return [" ".join(box.worker_env(rank)[name] for name in names) for rank in range(workers)]


def step_on_one_node(box, tasks, *arguments, env=lambda task: {}):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "n7", "SLURM_NODEID": 0}
    step |= {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": tasks}
    own = [{"SLURM_PROCID": task, "SLURM_LOCALID": task} | env(task) for task in range(tasks)]
    return [box.start(*arguments, env=step | variables) for variables in own]


@pytest.mark.parametrize(
    ("tasks", "flags", "expected"),
    [(4, [], 4), (2, [], 4), (2, ["--nproc-per-node=1"], 2)],
)
def test_tasks_that_see_all_of_a_nodes_gpus_share_them_out(box, tasks, flags, expected):
    give_gpus(box, 4)
    env = {"STANDIN_BAD_GPU": 2, "STANDIN_ECC_ERRORS": 1}
    nodes = step_on_one_node(box, tasks, *flags, "--report=r.json", box.write("w.py", DUMP_ENV), env=lambda _: env)
    said = "".join(node.ends_with(0).err for node in nodes)
    assert places(box, expected) == [f"{rank} {rank} 0 {expected} {expected}" for rank in range(expected)]
    assert "CUDA_VISIBLE_DEVICES" not in box.worker_env(1)
    gpus = details(box.read_json("r.json"), "health")["gpus"]
    assert [gpu["gpu"][-1] for gpu in gpus] == list("0123"[:expected])
    assert (said.count("health: NCCL"), said.count("health.ecc_errors")) == (1, expected == 4)


def test_tasks_that_are_bound_to_a_gpu_each_use_device_0(box):
    give_gpus(box, 2)
    for node in step_on_one_node(box, 2, box.write("w.py", DUMP_ENV), env=lambda task: {"CUDA_VISIBLE_DEVICES": task}):
        node.ends_with(0)
    assert places(box, 2, ["LOCAL_RANK", "CUDA_VISIBLE_DEVICES"]) == ["0 0", "0 1"]


def test_a_step_whose_port_is_taken_finds_another(box):
    def port_of_a_step():
        for node in step_on_one_node(box, 2, box.write("w.py", DUMP_ENV)):
            node.ends_with(0)
        return int(box.worker_env(1)["MASTER_PORT"])

    usual = port_of_a_step()
    with socket.create_server(("127.0.0.1", usual)):
        assert port_of_a_step() != usual


def test_more_nodes_than_the_allocation_has_is_an_error(box):
    env = {"SLURM_JOB_ID": 5, "SLURM_JOB_NUM_NODES": 2}
    assert "this Slurm allocation has 2" in box.run("--nodes=3", "--no-python", "true", env=env, status=2).err


@pytest.mark.slow
class TestOnARealCluster:
    @pytest.fixture
    def login(self, box, lab):
        box.env["PATH"] += f":{BINARY.parent}"
        host = start_slurm(box, lab)
        yield host
        slurm_says(box, host, "scancel", "--signal=KILL", "--full", "--user=root")
        wait_until(lambda: not slurm_says(box, host, "squeue", "-h"), "Slurm to end its jobs", 60)

    @staticmethod
    def srun(box, login, layout, *arguments):
        return box.start(*arguments, on=[*login, "srun", *layout.split()])

    @staticmethod
    def sbatch(box, login, *arguments):
        """Returns the waiting sbatch, the job's id, and a function that gives its output."""
        output = box.write("job.out", "")
        job = box.spawn(
            [*login, "sbatch", "--wait", "--parsable", "-o", output, ROOT / "examples/train.sbatch", *arguments]
        )
        return job, wait_until(lambda: job.out.strip()), output.read_text

    @pytest.mark.parametrize(("layout", "workers"), [("-N3", 3), ("-N3 --ntasks-per-node=2", 6)])
    def test_srun_trains_with_no_flags(self, box, login, layout, workers):
        job = self.srun(box, login, layout, TRAIN, "--steps=10").ends_with(0)
        assert f"with {workers} workers on cpu over gloo" in job.out
        assert "finished at step 10" in job.out
        assert job.err.count("health: TCP exchange") == 1

    def test_ranks_for_uneven_tasks_and_for_several_workers_in_a_task(self, box, login):
        script = box.write("w.py", DUMP_ENV)
        self.srun(box, login, "-N3 -n4", script).ends_with(0)
        assert places(box, 4) == ["0 0 0 2 4", "1 1 0 2 4", "2 0 1 1 4", "3 0 2 1 4"]
        self.srun(box, login, "-N2", "--nproc-per-node=2", script).ends_with(0)
        assert places(box, 4, FOR_SLURM_READERS) == ["0 0 0 4", "1 1 0 4", "2 0 1 4", "3 1 1 4"]

    def test_a_step_on_part_of_the_allocation_and_one_started_from_a_one_task_step(self, box, login):
        script = box.write("w.py", DUMP_ENV)
        box.start(script, on=[*login, "salloc", "-N3", "srun", "-N2", "-n2", "-r1"]).ends_with(0)
        assert places(box, 2, ["SLURMD_NODENAME", "WORLD_SIZE"]) == ["n2 2", "n3 2"]
        box.start("--nodes=3", script, on=[*login, "salloc", "-N3", "srun", "-N1", "-n1"]).ends_with(0)
        assert places(box, 3, ["SLURMD_NODENAME"]) == ["n1", "n2", "n3"]

    def test_two_jobs_on_the_same_nodes(self, box, login):
        body = "ready(sys.argv[1] + str(rank), os.environ['MASTER_PORT']); wait_for('go')"
        jobs = [self.srun(box, login, "-N3", box.script(body), name) for name in "ab"]
        assert box.pid("a2") != box.pid("b2")
        box.write("go", "")
        for job in jobs:
            job.ends_with(0)

    def test_a_workers_status_is_the_jobs(self, box, login):
        script = box.script("time.sleep(999) if rank != 1 else sys.exit(7)")
        assert self.srun(box, login, "-N3", script).ends_with(7).err.count("the job failed: rank 1 on n2") == 1
        self.sbatch(box, login, script)[0].ends_with(7)

    @pytest.mark.parametrize("stop", [["--batch", "--signal=TERM"], []])
    def test_from_a_batch_script_sigusr1_checkpoints_and_a_stop_is_graceful(self, box, login, stop):
        job, number, output = self.sbatch(box, login, TRAIN, "--steps=9999999", "--every=9999999", "--checkpoint=c.pt")
        wait_until(lambda: "with 3 workers" in output())
        slurm_says(box, login, "scancel", "--batch", "--signal=USR1", number)
        wait_until(lambda: "saved" in output())
        saved_at = int(output().split("\nstep ")[1].split(":")[0])
        slurm_says(box, login, "scancel", *stop, number)
        job.process.wait(120)
        assert int(output().split("stopped at step ")[1].split()[0]) > saved_at, output()

    def test_a_killed_starter_leaves_nothing(self, box, login):
        script = box.script("ready(); assert 'GPULAUNCH_TOKEN' not in os.environ; time.sleep(999)")
        box.spawn(
            [*login, "salloc", "-N3", "sh", "-c", f"gpulaunch --nodes 3 {script} & echo $! >s.pid; exec sleep 999"]
        )
        workers = [box.pid(f"rank{rank}") for rank in range(3)]
        os.kill(box.pid("s"), signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to end", 60)
