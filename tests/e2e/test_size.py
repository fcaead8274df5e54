"""The number of workers: GPUs that are slow to show, AMD's, those that tasks share, and those that stay idle."""

import fcntl
import os
import signal

import pytest

from clusters import gpus_used, step_on_one_node
from harness import DUMP_ENV, STANDINS, alarms, details, finding_ids, message, on_standins, wait_until
from machines import give_gpus, python_with_torch

pytestmark = on_standins

TORCH_THAT_COUNTS = """
from . import version
class cuda:
    is_available = lambda: True
    device_count = lambda: 3
"""


def launch(box, *flags, **options):
    box.run("--report=r.json", *flags, box.write("w.py", DUMP_ENV), **options)
    return box.read_json("r.json")


def run_tasks(box, views, *flags, env=None):
    """Each task of a step sees its own list of GPUs."""

    def variables(task):
        return {"CUDA_VISIBLE_DEVICES": views[task]} | (env or {})

    for task in step_on_one_node(
        box, len(views), "--report=r.json", *flags, box.write("w.py", DUMP_ENV), env=variables
    ):
        task.ends_with(0)
    return box.read_json("r.json")


@pytest.mark.parametrize("flag", ["--nodes=1", "--nproc-per-node=auto"])
def test_a_driver_that_is_slow_to_start_is_waited_for(box, flag):
    give_gpus(box, 5)
    report = launch(box, flag, "--check=off", "--check-timeout=1", env={"STANDIN_INIT_SECONDS": 2})
    assert report["job"]["world_size"] == 5
    assert "the number of workers depends on it" in box.launches[-1].err


def test_a_driver_that_never_starts_stops_a_job_whose_size_depends_on_it(box):
    give_gpus(box, 4)
    job = box.run(
        "--nodes=1",
        "--check=off",
        "--check-timeout=0.5",
        "--no-python",
        "true",
        env={"STANDIN_INIT_HANGS": 1},
        status=69,
    )
    assert "gave no answer within 5 s. To start anyway, give --nproc-per-node a number" in job.err


def test_with_a_fixed_count_a_job_goes_on_without_the_driver(box):
    give_gpus(box, 4)
    env = {"STANDIN_INIT_HANGS": 1, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    report = launch(box, "--nodes=2", "--nproc-per-node=2", "--check=off", "--check-timeout=2", env=env)
    assert "within 2 s" in message(report, "cuda_compat.driver_hung")
    assert [gpu for _, gpu in gpus_used(box)] == list("0123")


@pytest.mark.parametrize("fault", [{"STANDIN_INIT_CRASHES": 1}, {"STANDIN_INIT_ERROR": 803}])
def test_torch_counts_the_gpus_that_the_probe_cannot_start(box, fault):
    (give_gpus(box, 3) / "torch/__init__.py").write_text(TORCH_THAT_COUNTS)
    assert launch(box, "--nodes=1", "--check=off", env=fault)["job"]["world_size"] == 3


def test_a_slow_python_is_waited_for(box):
    python = box.write("python", '#!/bin/sh\n[ "$1" = -c ] && sleep 2\nexec python3 "$@"')
    launch(box, "--check=off", "--check-timeout=1", env={"PYTHON_EXEC": python})
    assert "slow to answer" in box.launches[-1].err


def test_a_library_that_prints_when_it_loads_does_not_hide_the_gpus(box):
    give_gpus(box, 2)
    source = box.write("chatty.c", 'long write(); __attribute__((constructor)) void f() { write(1, "hello\\n", 6); }')
    box.spawn(["cc", "-shared", "-fPIC", "-std=c99", "-o", "chatty.so", source]).ends_with(0)
    env = {"LD_PRELOAD": box.directory / "chatty.so"}
    assert launch(box, "--nodes=1", "--check=off", env=env)["job"]["world_size"] == 2


class TestWithoutPersistenceMode:
    @pytest.fixture(autouse=True)
    def cold_driver(self, box):
        give_gpus(box, 2)
        box.env |= {"LD_LIBRARY_PATH": STANDINS / "cold", "STANDIN_PERSISTENCE": 0}

    @staticmethod
    def is_held(box):
        with open(box.directory / "cold-starts") as device:
            try:
                fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def test_the_driver_starts_once_for_the_checks_and_the_workers(self, box):
        box.run("--nodes=1", "--report=r.json", box.write("w.py", "import ctypes; ctypes.CDLL('libcuda.so.1')"))
        assert len((box.directory / "cold-starts").read_text().split()) == 1
        assert box.read_json("r.json")["findings"] == []
        assert not self.is_held(box)

    @pytest.mark.parametrize("mode", [0, 1])
    def test_it_is_let_go_while_the_job_runs_and_soon_with_persistence(self, box, mode):
        flags = ["--nodes=1", "--check=off", "--watch=off", f"--check-timeout={999 if mode else 2}"]
        job = box.start(*flags, box.script("ready(); wait_for('go')"), env={"STANDIN_PERSISTENCE": mode})
        box.pid("rank0")
        wait_until(lambda: not self.is_held(box), "the driver to be let go")
        box.write("go", "")
        job.ends_with(0)

    def test_it_is_held_again_for_a_restart(self, box):
        body = "ready(os.environ['TORCHELASTIC_RESTART_COUNT']); wait_for('go')"
        job = box.start(
            "--nodes=1",
            "--nproc-per-node=1",
            "--max-restarts=1",
            "--check=off",
            "--watch=off",
            box.script(body),
            env={"STANDIN_PERSISTENCE": 1},
        )
        worker = box.pid("0")
        wait_until(lambda: not self.is_held(box), "the driver to be let go")
        os.kill(worker, signal.SIGKILL)
        box.pid("1")
        wait_until(lambda: self.is_held(box), "the driver to be held", 30)
        wait_until(lambda: not self.is_held(box), "the driver to be let go again")
        box.write("go", "")
        job.ends_with(0)

    def test_a_slow_start_gets_a_note(self, box):
        report = launch(box, "--nodes=1", "--check=off", env={"STANDIN_INIT_SECONDS": 3})
        assert finding_ids(report, "note") == ["launcher.persistence_off"]


class TestOnAmd:
    @pytest.fixture
    def torch(self, box):
        python, packages = python_with_torch(box.directory / "rocm-env", "2.9.0+rocm6.4", None)
        with (packages / "torch/version.py").open("a") as version:
            version.write("hip = '6.4.43482'\n")
        box.env |= {"PYTHON_EXEC": python, "CUDA_VISIBLE_DEVICES": None}
        return packages / "torch"

    @pytest.fixture
    def host(self, box, lab, torch):
        """A processor and five GPUs in the kernel's topology (amdkfd, kfd_topology.c). The last is not ours to open."""
        for node in range(6):
            properties = f"simd_count {1216 if node else 0}\ndrm_render_minor {127 + node}\nunique_id {170 + node}\n"
            box.write(f"class/kfd/kfd/topology/nodes/{node}/properties", properties)
        for name in ("kfd", "null", "urandom", *(f"dri/renderD{minor}" for minor in range(128, 132))):
            box.write(f"dev/{name}", "")
        host = lab.host("mi300")
        host.sh(
            f"cd {box.directory}; for d in null urandom; do mount --bind /dev/$d dev/$d; done;"
            "mount --rbind dev /dev; mount --bind class /sys/class"
        )
        return host

    @pytest.mark.parametrize(
        ("flag", "env", "workers"),
        [
            ("--nodes=1", {}, 4),
            ("--nproc-per-node=gpu", {"HIP_VISIBLE_DEVICES": "3,1,0", "CUDA_VISIBLE_DEVICES": "0"}, 3),
            ("--nproc-per-node=auto", {"CUDA_VISIBLE_DEVICES": "0,1,2"}, 3),
            ("--nodes=1", {"ROCR_VISIBLE_DEVICES": "GPU-00000000000000ac,3"}, 2),
            ("--nodes=1", {"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": "0,2"}, 2),
        ],
    )
    def test_gpus_are_counted_as_torch_counts_them(self, box, host, flag, env, workers):
        report = launch(box, flag, "--strict", on=host, env=env)
        assert report["job"]["world_size"] == report["inventory"]["amd_gpus"] == workers
        assert "launcher.gpu_checks_skipped" in finding_ids(report, "skipped")

    def test_local_nodes_share_them_out(self, box, host):
        launch(box, "--nodes=2", on=host)
        assert [box.worker_env(rank)["HIP_VISIBLE_DEVICES"] for rank in range(4)] == ["0,1", "0,1", "2,3", "2,3"]

    @pytest.mark.parametrize(("lists", "ranks"), [(["0,1,2,3"] * 2, "0123"), (["0,1", "2,3"], "0101")])
    def test_slurm_tasks_share_them_out(self, box, host, lists, ranks):
        script = box.write("w.py", DUMP_ENV)
        for task in step_on_one_node(box, 2, script, on=host, env=lambda task: {"ROCR_VISIBLE_DEVICES": lists[task]}):
            task.ends_with(0)
        assert "".join(box.worker_env(rank)["LOCAL_RANK"] for rank in range(4)) == ranks

    def test_torch_is_asked_where_the_kernel_does_not_say(self, box, torch):
        assert "give --nproc-per-node a number" in box.run("--nodes=1", box.write("w.py", ""), status=69).err
        assert launch(box, "--nproc-per-node=2")["job"]["world_size"] == 2
        (torch / "__init__.py").write_text(TORCH_THAT_COUNTS)
        assert launch(box, "--nodes=1")["job"]["world_size"] == 3


@pytest.mark.parametrize(
    "views",
    [["0,1,2,3,4"] * 3, ["0,1", "2,3,4"], ["0,1", "0,1", "2,3,4", "2,3,4"], ["0,1,2", "2,3,4", "2"]],
    ids=["equal", "disjoint", "by socket", "overlapping"],
)
def test_each_gpu_that_a_hosts_tasks_see_gets_one_worker(box, views):
    give_gpus(box, 5)
    report = run_tasks(box, views, env={"SLURM_GPUS_PER_TASK": 1, "SLURM_GPUS_ON_NODE": 5})
    assert sorted(gpu for _, gpu in gpus_used(box)) == list("01234")
    assert [gpu["gpu"][-1] for gpu in details(report, "health")["gpus"]] == [gpu for _, gpu in gpus_used(box)]
    assert report["findings"] == []


def test_a_probe_sees_the_gpus_that_its_worker_sees(box):
    give_gpus(box, 4)
    hook = box.write(
        "hook.py",
        """
        #!/usr/bin/env python3
        import json, os, sys
        request = json.loads(sys.stdin.readline())
        if request["hook"] == "inspect":
            ordinals = [gpu["ordinal"] for gpu in request["inventory"]["gpus"]]
            with open("seen" + os.environ["SLURM_LOCALID"], "w") as out:
                json.dump([os.environ["CUDA_VISIBLE_DEVICES"], ordinals], out)
        print(json.dumps({"protocols": [1], "hooks": ["inspect"]} if request["hook"] == "describe" else {}))
        """,
    )
    config = box.write("c.toml", f'plugins = ["spy"]\n[plugin.spy]\ncommand = "{hook}"')
    run_tasks(box, ["3,2,1,0"] * 2, "--config", config)
    assert [box.read_json(f"seen{task}") for task in range(2)] == [["3,2,1,0", [0, 1]], ["3,2,1,0", [2, 3]]]
    assert box.worker_env(3)["CUDA_VISIBLE_DEVICES"] == "3,2,1,0"


def test_more_tasks_than_gpus_run_one_worker_each_and_say_so(box):
    give_gpus(box, 2)
    assert alarms(run_tasks(box, ["0,1"] * 3)) == ["launcher.gpus_shared"]
    assert [gpu for _, gpu in gpus_used(box)] == list("010")


@pytest.mark.parametrize("views", [["0,1,2,3"] * 2, ["0,1", "2,3"]])
def test_tasks_that_cannot_hear_each_other_go_by_the_count_of_the_step(box, views):
    give_gpus(box, 4)
    flags = ["--check=off", "--check-timeout=1", "--report=r.json", box.write("w.py", DUMP_ENV)]

    def apart(task):
        return {
            "CUDA_VISIBLE_DEVICES": views[task],
            "SLURM_GPUS_ON_NODE": 4,
            "SLURMD_NODENAME": "n7",
            "SLURM_NODEID": task,
        }

    for task in step_on_one_node(box, 2, *flags, env=apart):
        task.ends_with(0)
    assert [gpu for _, gpu in gpus_used(box)] == list("0123")
    assert alarms(box.read_json("r.json")) == ["launcher.gpus_guessed"]


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--nodes=3"], {}, "GPUs 6, 7 of the 8 here, which 3 nodes share equally"),
        (["--nproc-per-node=6"], {"SLURM_GPUS_ON_NODE": 8}, "GPUs 6, 7 of the 8 here"),
        (["--nodes=1"], {"SLURM_GPUS_ON_NODE": 8, "CUDA_VISIBLE_DEVICES": "0,1"}, "sees 2 of the 8 GPUs"),
    ],
)
def test_gpus_that_the_user_leaves_idle_get_a_note(box, flags, env, words):
    give_gpus(box, 8)
    assert words in message(launch(box, "--strict", *flags, env=env), "launcher.gpus_idle")


def test_a_step_that_got_fewer_gpus_than_the_allocation_has_gets_a_warning(box):
    give_gpus(box, 8)
    box.write("bin/srun", '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nSLURMD_NODENAME=n1 exec "$@"')
    box.write("bin/scontrol", "#!/bin/sh\necho JobId=5; echo '  Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:h100:8(IDX:0-7)'")
    env = {"SLURM_JOB_ID": 5, "SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_NODELIST": "n1", "SLURM_GPUS_ON_NODE": 1}
    env |= {"CUDA_VISIBLE_DEVICES": 0, "PATH": box.directory / "bin"}
    report = launch(box, "--nodes=1", env=env)
    assert alarms(report) == ["launcher.gpus_idle"]
    assert "sees 1 of the 8 GPUs" in message(report, "launcher.gpus_idle")


def test_allocated_gpus_that_cuda_does_not_find_get_a_warning(box):
    env = {"SLURM_GPUS_ON_NODE": 2, "CUDA_VISIBLE_DEVICES": "0,1"}
    assert alarms(launch(box, "--nodes=1", env=env)) == ["launcher.gpus_idle"]


def test_gpus_beyond_the_allocation_get_a_warning(box):
    give_gpus(box, 4)
    assert alarms(launch(box, "--nodes=1", env={"SLURM_GPUS_ON_NODE": 2})) == ["launcher.gpus_unallocated"]


def test_a_batch_script_that_uses_one_of_its_nodes_is_told(box):
    env = {"SLURM_JOB_ID": 5, "SLURM_JOB_NUM_NODES": 3, "SLURM_JOB_NODELIST": "n[1-3]", "SLURMD_NODENAME": "n1"}
    report = launch(box, env=env)
    assert alarms(report) == ["launcher.nodes_idle"]
    assert message(report, "launcher.nodes_idle").endswith("3 nodes: n2, n3")
    assert finding_ids(launch(box, "--standalone", "--strict", env=env), "note") == ["launcher.nodes_idle"]


@pytest.mark.parametrize(
    ("env", "ids"), [({"SLURM_LOCALID": 0}, "0,1,2"), ({"OMPI_COMM_WORLD_LOCAL_RANK": 0}, "0,1,2"), ({}, None)]
)
def test_a_lone_jax_worker_keeps_all_of_its_gpus(box, env, ids):
    (give_gpus(box, 3) / "jax.py").touch()
    launch(box, "--check=off", env=env)
    assert box.worker_env(0).get("JAX_LOCAL_DEVICE_IDS") == ids
