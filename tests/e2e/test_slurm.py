"""Slurm: the environments that its tasks get, and then a real cluster."""

import os
import re
import signal
import socket

import pytest

from clusters import gpus_used, slurm_says, start_slurm, step_on_one_node
from harness import BINARY, DUMP_ENV, ROOT, TRAIN, details, is_alive, wait_until
from machines import give_gpus

PLACE = ["RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"]
FOR_SLURM_READERS = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS"]


def places(box, workers, names=PLACE):
    return [" ".join(box.worker_env(rank)[name] for name in names) for rank in range(workers)]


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


@pytest.fixture
def login(box, lab, request):
    box.env["PATH"] += f":{BINARY.parent}"
    host = start_slurm(box, lab, getattr(request, "param", "n"))
    yield host
    slurm_says(box, host, "scancel", "--signal=KILL", "--full", "--user=root")
    wait_until(lambda: not slurm_says(box, host, "squeue", "-h"), "Slurm to end its jobs", 60)


@pytest.mark.slow
class TestOnARealCluster:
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
        # Slurm counts a cancelled job as over before its tasks are.
        wait_until(lambda: "stopped at step " in output(), "the workers to stop", 40)
        assert int(output().split("stopped at step ")[1].split()[0]) > saved_at, output()

    def test_status_finds_a_job_by_its_number_from_the_login_node(self, box, login):
        job, number, _ = self.sbatch(box, login, box.script("ready(); wait_for('go')"))
        box.pid("rank2")
        # The test's hosts share their files, and a real login node does not see the job's.
        away = {"TMPDIR": box.write("login/keep", "").parent}
        assert "No job of yours" in box.run("status", on=login, env=away).out
        assert "in wait_for" in box.run("status", number, "--stacks", on=login, env=away).out
        assert "4242" in box.run("status", 4242, on=login, env=away, status=1).err
        box.write("go", "")
        job.ends_with(0)

    def test_a_killed_starter_leaves_nothing(self, box, login):
        script = box.script("ready(); assert 'GPULAUNCH_TOKEN' not in os.environ; time.sleep(999)")
        box.spawn(
            [*login, "salloc", "-N3", "sh", "-c", f"gpulaunch --nodes 3 {script} & echo $! >s.pid; exec sleep 999"]
        )
        workers = [box.pid(f"rank{rank}") for rank in range(3)]
        os.kill(box.pid("s"), signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to end", 60)


@pytest.mark.slow
class TestWithRealGres:
    @pytest.fixture(autouse=True)
    def cluster_with_gpus(self, box):
        give_gpus(box, 8)
        box.write("train.py", DUMP_ENV)
        box.env |= {"GPULAUNCH_CHECK": "off", "GPULAUNCH_REPORT": "r.json"}

    @staticmethod
    def shell(box, login, line):
        return box.spawn([*login, "sh", "-c", line])

    @pytest.mark.parametrize(
        ("line", "gpus"),
        [
            ("salloc -N2 --gpus=16 gpulaunch --nodes 2 train.py", [8, 8]),
            ("sbatch --wait -N2 --gpus=h100:16 --wrap 'gpulaunch --nodes 2 train.py'", [8, 8]),
            ("salloc -N2 --gpus=8 gpulaunch --nodes 2 train.py", [7, 1]),
            ("salloc -N2 --gpus=16 srun -N1 -n1 --gpus=8 gpulaunch --nodes 2 train.py", [8, 8]),
            (
                'salloc -N2 --gpus=16 sh -c \'srun sh -c ">up; sleep 99" & until [ -e up ]; do sleep .1; done; '
                "gpulaunch --nodes 2 train.py'",
                [8, 8],
            ),
            ("salloc -N1 --gpus=3 gpulaunch --nodes 1 train.py", [3]),
            ("salloc -N1 --gpus=3 gpulaunch --nodes 1:2 train.py", [3]),
            ("salloc -N2 --gres=gpu:2 gpulaunch --nodes 2 train.py", [2, 2]),
            ("salloc -N2 --gpus=16 --ntasks-per-gpu=1 gpulaunch --nodes 2 train.py", [8, 8]),
            ("salloc -N2 -n11 --gpus-per-task=1 gpulaunch --nodes 2 train.py", [8, 3]),
            ("salloc -N2 --gpus-per-node=2 --gpu-bind=single:1 gpulaunch --nodes 2 train.py", [2, 2]),
            ("srun -N1 --ntasks-per-node=2 --gpus-per-node=8 --gpu-bind=per_task:4 gpulaunch train.py", [8]),
            ("srun --ntasks-per-node=2 --gpus-per-task=4 gpulaunch train.py", [8]),
            ("srun -N1 --ntasks-per-node=5 --gpus-per-node=8 gpulaunch train.py", [8]),
            ("salloc -N1 --ntasks-per-node=4 --gpus-per-task=2 srun --gpu-bind=none gpulaunch train.py", [8]),
            ("salloc -N1 --ntasks-per-node=8 --gpus-per-task=1 srun --gpu-bind=none gpulaunch train.py", [8]),
            ("salloc -N1 -w n3 --gpus=3 : -N2 --gpus-per-node=2 srun --het-group=0,1 gpulaunch train.py", [2, 2, 3]),
            (
                "salloc -N1 -w n3 -n8 --gpus=8 : -N2 --ntasks-per-node=2 --gpus-per-node=2 "
                "srun --het-group=0,1 gpulaunch train.py",
                [2, 2, 8],
            ),
            ("salloc -N1 --gpus=3 : -N2 --gpus=9 gpulaunch --nodes 3 train.py", [3, 8, 1]),
            ("sbatch --wait -N1 --gpus=3 : -N2 --gpus-per-node=2 --wrap 'gpulaunch --nodes 3 train.py'", [3, 2, 2]),
        ],
    )
    def test_each_allocated_gpu_gets_one_worker(self, box, login, line, gpus):
        self.shell(box, login, line).ends_with(0)
        assert sorted(gpus_used(box)) == [
            (f"n{n}", str(gpu)) for n, count in enumerate(gpus, 1) for gpu in range(count)
        ]
        assert box.read_json("r.json")["findings"] == []

    @pytest.mark.parametrize(
        ("allocation", "workers", "idle"),
        [
            ("-N3 --gpus=24", 16, "n3"),
            ("-N3 -n24 --gpus-per-task=1", 16, "n3"),
            ("-N3 --gpus=12", 11, "n3"),
            ("-N1 : -N2 --gpus-per-node=2", 4, "n1"),
        ],
    )
    def test_a_job_on_part_of_the_allocation_takes_the_best_nodes_and_names_the_rest(
        self, box, login, allocation, workers, idle
    ):
        self.shell(box, login, f"salloc {allocation} gpulaunch --nodes 2 train.py").ends_with(0)
        assert len(set(gpus_used(box))) == len(gpus_used(box)) == workers
        (finding,) = box.read_json("r.json")["findings"]
        assert (finding["id"], finding["severity"], finding["message"][-2:]) == ("launcher.nodes_idle", "note", idle)

    def test_workers_keep_the_jobs_name_and_its_count_of_cpus(self, box, login):
        self.shell(box, login, "salloc -N2 -J mine -c 8 gpulaunch --nodes 2 train.py").ends_with(0)
        assert places(box, 2, ["SLURM_JOB_NAME", "SLURM_CPUS_PER_TASK"]) == ["mine 8"] * 2
        assert not [name for name in box.worker_env(0) if name.startswith("GPULAUNCH_INTERNAL")]

    def test_a_signal_reaches_every_component(self, box, login):
        box.script("signal.signal(signal.SIGUSR1, lambda *_: open(f'heard{rank}', 'w')); ready(); wait_for('go')")
        job = self.shell(
            box, login, "salloc -N1 -G1 : -N2 -G2 sh -c 'echo $$ >s.pid; exec gpulaunch --nodes 3 worker.py'"
        )
        for rank in range(3):
            box.pid(f"rank{rank}")
        os.kill(box.pid("s"), signal.SIGUSR1)
        wait_until(lambda: all(box.exists(f"heard{rank}") for rank in range(3)), "the signal", 60)
        box.write("go", "")
        job.ends_with(0)

    @pytest.mark.parametrize("login", ["gpu"], indirect=True)
    def test_nodes_whose_names_are_no_host_names(self, box, login):
        expected = [(node, gpu) for node in ("gpu1", "gpu2") for gpu in "01"]
        self.shell(box, login, "srun -N2 --gpus-per-node=2 gpulaunch train.py").ends_with(0)
        assert gpus_used(box) == expected
        (box.directory / "env.0.json").unlink()
        without_scontrol = f"srun -N2 --gpus-per-node=2 env PATH=/nowhere {BINARY}"
        refusal = self.shell(box, login, f"{without_scontrol} train.py").ends_with(75).err
        (cure,) = re.findall(r"Add (--rdzv-endpoint \S+:\d+)", refusal)
        self.shell(box, login, f"{without_scontrol} {cure} train.py").ends_with(0)
        assert gpus_used(box) == expected
