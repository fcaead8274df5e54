"""python -m gpulaunch, elastic_launch and gpulaunch.run, as programs and notebooks use them."""

import dataclasses
import json
import os
import signal
import sys

import pytest

from clusters import start_slurm, start_ssh_servers
from harness import READY, ROOT, free_port, is_alive, processes_in, wait_until

SLEEPER = (
    READY
    + """
import gpulaunch
def sleep():
    signal.signal(signal.SIGTERM, lambda *_: (ready(f"saved{os.environ['RANK']}"), sys.exit()))
    ready(f"rank{os.environ['RANK']}")
    time.sleep(999)
"""
)


def output_of(box, source, **options):
    return box.python(source, **options).ends_with(0).out


def left_behind(box):
    return [path.name for path in (box.directory / "tmp").iterdir() if "gpulaunch" in path.name]


def test_the_module_is_the_command_with_this_python(box):
    box.write("other/python3", "#!/bin/sh\nexit 9")
    env = box.package_env()
    env["PATH"] = f"{box.directory}/other:{env['PATH']}"
    worker = box.write("w.py", "import sys; print(sys.executable, sys.argv[1:]); sys.exit(7)")
    job = box.spawn([sys.executable, "-m", "gpulaunch", worker, "", "-m"], env=env).ends_with(7)
    assert job.out == f"{sys.executable} ['', '-m']\n"


def test_the_config_has_torchs_fields_and_defaults(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "python")
    from torch.distributed.launcher.api import LaunchConfig as Torchs

    from gpulaunch import LaunchConfig

    ours, theirs = (
        [(f.name, f.default, f.default_factory) for f in dataclasses.fields(c)] for c in (LaunchConfig, Torchs)
    )
    assert ours == theirs


def test_a_function_with_its_closure_classes_and_neighbours_runs_without_torch(box):
    box.write("beside.py", "def double(x): return 2 * x")
    source = """
        import dataclasses, os, sys, gpulaunch, beside
        @dataclasses.dataclass
        class Score:
            value: int
        def make(base):
            return lambda step: (Score(beside.double(base + step * int(os.environ["RANK"]))), "torch" in sys.modules)
        results = gpulaunch.run(make(10), 5, nodes=2, nproc_per_node=2, quiet=True)
        print(results == {rank: (Score(20 + 10 * rank), False) for rank in range(4)}, "torch" in sys.modules)
    """
    assert output_of(box, source) == "True False\n"
    assert left_behind(box) == []


def test_a_failure_is_torchs_error_too_and_has_the_true_cause(box):
    source = """
        import os, pickle, torch, torch.distributed as dist, gpulaunch
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
        def load(shard):
            raise OSError(28, "No space left on device", shard)
        def train():
            dist.init_process_group("gloo")
            if dist.get_rank() == 1:
                load("shard-7")
            dist.all_reduce(torch.ones(1))
        try:
            record(gpulaunch.elastic_launch(gpulaunch.LaunchConfig(1, 1, 2, max_restarts=0), train))()
        except ChildFailedError as error:
            error = pickle.loads(pickle.dumps(error))
            rank, failure = error.get_first_failure()
            print(isinstance(error, gpulaunch.ChildFailedError), error.name, rank, failure.exitcode, error.cause_id)
            print(error)
    """
    headline, report = output_of(box, source).split("\n", 1)
    assert headline.startswith("True train 1 1 system.")
    assert 'load("shard-7")' in report
    assert "OSError: [Errno 28] No space left on device: 'shard-7'" in report


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("lambda: os.kill(os.getpid(), 9)", "-9 SIGKILL the job failed: rank 0"),
        ("lambda: os._exit(0)", "1 <N/A> rank 0 ended with status 0, and no result came"),
        ("lambda: threading.Lock()", "cannot pickle '_thread.lock'"),
        ("lambda: bytes(257 << 20)", "the result is 257.0 MiB as a pickle, and the limit is 256 MiB"),
        ("print, nnodes=2, join_timeout=1, master_port=PORT", "75 <N/A> the job did not form"),
        ("print, stric=True", "ValueError argument 3: unknown flag '--stric'"),
        ("print, bytes(257 << 20)", "ValueError the function, with its arguments, is 257.0 MiB"),
    ],
)
def test_what_goes_wrong_is_raised_with_its_cause(box, call, expected):
    source = f"""
        import os, threading, gpulaunch
        try:
            gpulaunch.run({call.replace("PORT", str(free_port()))})
        except gpulaunch.ChildFailedError as error:
            _, failure = error.get_first_failure()
            print(failure.exitcode, failure.signal_name(), error.report)
        except ValueError as error:
            print("ValueError", error)
    """
    assert expected in output_of(box, source)
    assert left_behind(box) == []


def test_the_results_are_the_last_attempts(box):
    source = """
        import os, sys, time, gpulaunch
        def work():
            attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
            if (attempt, rank) == ("0", "1"):
                time.sleep(1)
                raise OSError
            return attempt if rank == "0" else sys.exit()
        print(gpulaunch.run(work, nodes=2, max_restarts=1))
    """
    assert output_of(box, source) == "{0: '1', 1: None}\n"


def test_torchs_own_config_and_log_settings_work(box):
    source = """
        import os, gpulaunch
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
        from torch.distributed.launcher.api import LaunchConfig
        logs = DefaultLogsSpecs("logs", redirects={0: Std.OUT}, tee={1: Std.ALL})
        config = LaunchConfig(1, 1, 2, logs, "job7", "r", log_line_prefix_template="<${role_name}${rank}>")
        print(gpulaunch.elastic_launch(config, "echo")("rank", "${local_rank}", 7))
    """
    assert output_of(box, source, env={"PET_MODULE": 1}) == "<r1>rank 1 7\n{0: None, 1: None}\n"
    assert next(box.directory.glob("logs/job7_*/attempt_0/0/stdout.log")).read_text() == "rank 0 7\n"


def test_each_nodes_caller_gets_its_own_ranks(box):
    source = """
        import os, gpulaunch
        meeting = dict(rdzv_backend="static", rdzv_endpoint="127.0.0.1:{}", rdzv_configs=dict(rank={}))
        config = gpulaunch.LaunchConfig(2, 2, 2, **meeting)
        print(gpulaunch.elastic_launch(config, lambda: os.environ["GROUP_RANK"])())
    """
    port = free_port()
    nodes = [box.python(source.format(port, rank)) for rank in (0, 1)]
    assert [node.ends_with(0).out for node in nodes] == ["{0: '0', 1: '0'}\n", "{2: '1', 3: '1'}\n"]


def test_the_checks_read_the_function_as_they_would_a_script(box):
    source = """
        import os, gpulaunch
        def work():
            os.environ["NCCL_IB_DISABLE"] = "1"
        gpulaunch.run(work, report="r.json")
    """
    output_of(box, source)
    assert box.read_json("r.json")["inventory"]["script"]["variables"] == ["NCCL_IB_DISABLE"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_caller_that_is_stopped(box, number):
    # A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    caller = box.python(SLEEPER + interruptible + "gpulaunch.run(sleep, nodes=2)")
    workers = [box.pid("rank0"), box.pid("rank1")]
    (directory,) = (box.directory / "tmp").glob(".gpulaunch-call-*")
    assert directory.stat().st_mode & 0o777 == 0o700
    os.killpg(caller.pid, number)
    caller.ends_with(-number)
    if number == signal.SIGKILL:
        wait_until(lambda: not processes_in(box.directory), "the job to end")
    else:
        assert (processes_in(box.directory), left_behind(box)) == ([], [])
    assert not any(map(is_alive, workers))
    assert box.exists("saved1.pid") == (number == signal.SIGTERM)


def test_in_a_real_jupyter_kernel(box):
    cells = [
        SLEEPER + "def divide(by):\n    print('dividing by', by)\n    return 6 // (by - int(os.environ['RANK']))",
        "print(gpulaunch.run(divide, 3, nodes=2))",
        "gpulaunch.run(divide, 1, nodes=2)",
        "gpulaunch.run(sleep, nodes=2)",
        "print(open(f'/proc/self/task/{os.getpid()}/children').read().split())",
    ]
    notebook = f"""
        import json, os, time
        from jupyter_client.manager import KernelManager
        kernel = KernelManager(transport="ipc")
        kernel.start_kernel()
        client = kernel.blocking_client()
        client.start_channels()
        client.wait_for_ready()
        outputs = []
        for cell in {cells!r}:
            client.execute(cell, stop_on_error=False)
            if "run(sleep" in cell:
                while not (os.path.exists("rank0.pid") and os.path.exists("rank1.pid")):
                    time.sleep(0.01)
                kernel.interrupt_kernel()
            outputs.append("")
            while (said := client.get_iopub_msg()["content"]).get("execution_state") != "idle" or not outputs[-1]:
                shown = "".join(said.get(part, "") for part in ("text", "ename", "evalue"))
                outputs[-1] += shown or " " * ("code" in said)
        kernel.shutdown_kernel(now=True)
        json.dump(outputs, open("outputs.json", "w"))
    """
    box.python(notebook).ends_with(0)
    _, success, failure, interrupted, children = box.read_json("outputs.json")
    assert success.count("dividing by 3\n") == 2
    assert "gpulaunch: 2 workers on 2 nodes" in success
    assert success.endswith("{0: 2, 1: 3}\n")
    assert "return 6 // (by - " in failure.partition("ChildFailedError")[2]
    assert interrupted.endswith("KeyboardInterrupt")
    assert children.strip() == "[]"
    assert not is_alive(box.pid("rank0"))
    assert not is_alive(box.pid("rank1"))


def test_over_ssh_to_hosts_that_cannot_see_the_callers_files(box, lab):
    login, *servers = lab.hosts("login", "a", "b")
    login.sh(f"mount -t tmpfs own {box.directory}/tmp")
    start_ssh_servers(box, login, servers)
    source = """
        import json, os, socket, sys, gpulaunch
        def work(data):
            sys.stdout.write("no end of line \\x01")
            return socket.gethostname(), data * 3
        data = os.urandom(3 << 20)
        results = gpulaunch.run(work, data, hosts=["node1:2", "node2"])
        said = [[host for host, _ in results.values()], all(back == data * 3 for _, back in results.values())]
        for hosts in ("node[1-2]", "node1,node7"):
            try:
                gpulaunch.run(lambda: 1 / (os.environ["RANK"] == "0"), hosts=hosts)
            except gpulaunch.ChildFailedError as error:
                said.append(error.report)
        json.dump(said, open("said.json", "w"))
    """
    printed = output_of(box, source, on=login)
    hosts, are_whole, failure, unreachable = box.read_json("said.json")
    assert (hosts, are_whole) == (["a", "a", "b"], True)
    assert sorted(printed.replace("\n", "")) == sorted("no end of line \x01" * 3)
    assert "rank 1 on b" in failure
    assert "ZeroDivisionError" in failure
    assert "cannot start a node on node7" in unreachable


@pytest.mark.slow
def test_in_a_slurm_allocation(box, lab):
    login = start_slurm(box, lab)
    source = "import json, socket, gpulaunch; print(json.dumps(gpulaunch.run(socket.gethostname, nodes=3)))"
    assert json.loads(output_of(box, source, on=[*login, "salloc", "-N3"])) == {"0": "n1", "1": "n2", "2": "n3"}
