"""What PyTorch's own launcher tests check (test_run.py and api_test.py), but for those that mock its internals.

Its ValueError is status 2 here, and a ChildFailedError from its command line is the worker's status.
"""

import os
import shlex

import pytest

from clusters import start_etcd
from harness import free_port, on_standins
from machines import give_gpus

TOUCH = """
    import os, sys
    assert os.environ["FROM_PARENT"] == "1"
    names = "RANK GROUP_RANK ROLE_RANK ROLE_NAME LOCAL_RANK LOCAL_WORLD_SIZE WORLD_SIZE ROLE_WORLD_SIZE MASTER_ADDR"
    names += " MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID OMP_NUM_THREADS"
    assert all(name in os.environ for name in [*names.split(), "TORCH_NCCL_ASYNC_ERROR_HANDLING"])
    if "--fail" in sys.argv:
        raise RuntimeError("asked to fail")
    open(f"ran.{os.environ['RANK']}", "x")
"""
USUAL = "--monitor-interval=1 --start-method=spawn"
ELASTIC = "--nnodes=1:2 --nproc-per-node=4 --rdzv-backend=c10d --rdzv-endpoint=localhost:{port} --rdzv-id=7"
QUOTED = "\"--rdzv-conf='join_timeout=5,last_call_timeout=1,timeout=5'\""
CPUS = len(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def scripts(box):
    box.env["FROM_PARENT"] = 1
    box.write("touch.py", TOUCH)
    box.write("touch.sh", '#!/bin/sh\necho "creating $RANK"; touch "ran.$RANK"')


def start(box, command, port=None, **options):
    return box.start(*shlex.split(f"{USUAL} {command}".format(port=port or free_port())), **options)


def ranks_that_ran(box):
    return sorted(int(path.suffix[1:]) for path in box.directory.glob("ran.*"))


@pytest.mark.parametrize(
    ("command", "workers"),
    [
        ("--nnodes=1 --nproc-per-node=4 --rdzv-id=7 touch.py", 4),
        ("--nnodes=1 --nproc-per-node=4 --master-addr=localhost --master-port={port} --node-rank=0 touch.py", 4),
        ("--nnodes=1 --nproc-per-node=4 --no-python ./touch.sh", 4),
        ("--nnodes=1 --no-python ./touch.sh", 1),
        ("--nproc-per-node=auto --no-python ./touch.sh", CPUS),
        ("--nproc-per-node=cpu --no-python ./touch.sh", CPUS),
        ("--nnodes=1 --nproc-per-node=4 --standalone touch.py", 4),
        ("--run-path --nnodes=1 --nproc-per-node=4 touch.py", 4),
        ("--run-path --nproc-per-node=4 --logs_specs=default touch.py", 4),
        (f"{ELASTIC} {QUOTED} touch.py", 4),
    ],
)
def test_every_worker_runs(box, command, workers):
    start(box, command).ends_with(0)
    assert ranks_that_ran(box) == list(range(workers))


@pytest.mark.parametrize(
    "flags", ["--no-python --module", "--nproc-per-node=unknown", "--nnodes=2:20:30", "--logs_specs=DOES_NOT_EXIST"]
)
def test_a_bad_value_runs_nothing(box, flags):
    start(box, f"{flags} ./touch.sh").ends_with(2)
    assert ranks_that_ran(box) == []


def test_every_flag_may_be_a_variable(box):
    env = {"PET_NNODES": 1, "PET_NPROC_PER_NODE": 4, "PET_RDZV_ID": 7, "PET_START_METHOD": "spawn", "PET_NO_PYTHON": 1}
    box.run("./touch.sh", env=env | {"PET_MODULE": 1}, status=2)
    box.run("./touch.sh", env=env | {"PET_MODULE": 0, "PET_MONITOR_INTERVAL": 1})
    assert ranks_that_ran(box) == [0, 1, 2, 3]


@on_standins
@pytest.mark.parametrize("count", ["auto", "gpu"])
def test_a_worker_for_each_gpu(box, count):
    give_gpus(box, 3)
    start(box, f"--nproc-per-node={count} touch.py").ends_with(0)
    assert ranks_that_ran(box) == [0, 1, 2]


@on_standins
def test_a_virtual_local_rank_gives_each_worker_its_own_gpu(box):
    give_gpus(box, 2)
    job = box.run(
        "--nproc-per-node=2",
        "--virtual-local-rank",
        "--no-python",
        "sh",
        "-c",
        "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES",
    )
    assert sorted(job.out.splitlines()) == ["0 0", "0 1"]


def test_a_workers_error_fails_an_elastic_job(box):
    assert (
        "RuntimeError: asked to fail"
        in start(box, f"{ELASTIC} {QUOTED} --max-restarts=0 touch.py --fail").ends_with(1).err
    )


def test_two_agents_make_one_elastic_job(box):
    port = free_port()
    for node in [start(box, f"{ELASTIC} --rdzv_conf=timeout=60 touch.py", port) for _ in range(2)]:
        node.ends_with(0)
    assert ranks_that_ran(box) == list(range(8))


@pytest.mark.parametrize("method", ["env://", "tcp://localhost:{port}"])
def test_torch_knows_that_it_was_launched_and_either_init_method_works(box, method):
    worker = """
        import sys, torch, torch.distributed as dist, os
        dist.init_process_group("gloo", sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
        dist.all_reduce(total := torch.ones(1))
        print(dist.is_torchelastic_launched(), total.item())
    """
    box.write("w.py", worker)
    job = start(box, f"--run-path --nproc-per-node=2 --master-addr=localhost --master-port={{port}} w.py {method}")
    assert job.ends_with(0).out.splitlines() == ["True 2.0"] * 2


def test_teed_lines_get_the_prefix_of_the_variable(box):
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank${rank}]: "}
    job = start(box, "--nproc-per-node=4 --redirect=3 --tee=3 --no-python ./touch.sh", env=env).ends_with(0)
    assert sorted(job.out.splitlines()) == [f"[rank{rank}]: creating {rank}" for rank in range(4)]


def call(box, nodes, entrypoint, arguments="", endpoint="", **more):
    fields = {
        "rdzv_endpoint": endpoint or f"127.0.0.1:{free_port()}",
        "max_restarts": 0,
        "start_method": "spawn",
    } | more
    return box.python(f"""
        import os, sys
        from gpulaunch import ChildFailedError, LaunchConfig, elastic_launch
        def add_ranks():
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.tensor(dist.get_rank()))
            return total.item()
        try:
            print(elastic_launch(LaunchConfig({nodes}, 4, **{fields!r}), {entrypoint})({arguments}))
        except ChildFailedError as error:
            print(error.name, error.get_first_failure()[1].exception)
    """)


@pytest.mark.parametrize(("entrypoint", "arguments"), [("sys.executable", "'-u', 'touch.py'"), ("'./touch.sh'", "'.'")])
def test_elastic_launch_runs_a_command(box, entrypoint, arguments):
    assert call(box, "1, 1", entrypoint, arguments).ends_with(0).out.endswith(f"{dict.fromkeys(range(4))}\n")
    assert ranks_that_ran(box) == [0, 1, 2, 3]


def test_elastic_launch_returns_a_functions_results(box):
    assert (
        call(box, "1, 1", "lambda: 10 + int(os.environ['RANK'])").ends_with(0).out == "{0: 10, 1: 11, 2: 12, 3: 13}\n"
    )
    summing = call(box, "1, 1", "add_ranks", rdzv_backend="static", rdzv_configs={"rank": 0})
    assert summing.ends_with(0).out == f"{dict.fromkeys(range(4), 6)}\n"


@pytest.mark.slow
def test_elastic_launch_through_etcd(box):
    etcd = {"endpoint": start_etcd(box, "--enable-v2").endpoint, "rdzv_configs": {"last_call_timeout": 1}}
    failing = call(box, "1, 2", "sys.executable", "'-u', 'touch.py', '--fail'", **etcd)
    assert failing.ends_with(0).out == "touch.py RuntimeError: asked to fail\n"
    call(box, "1, 2", "sys.executable", "'touch.py'", **etcd).ends_with(0)
    assert ranks_that_ran(box) == [0, 1, 2, 3]
    nodes = [
        call(box, "1, 2", "lambda: os.environ['WORLD_SIZE']", endpoint=etcd["endpoint"], run_id="7") for _ in range(2)
    ]
    expected = [f"{dict.fromkeys(range(first, first + 4), '8')}\n" for first in (0, 4)]
    assert sorted(node.ends_with(0).out for node in nodes) == expected
