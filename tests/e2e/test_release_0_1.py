"""Release 0.1.0's flags in each of their spellings, its variables and its exit statuses all keep working."""

import json
import re
import signal
import socket

import pytest

from harness import DUMP_ENV, ROOT, free_port, variables, wait_until
from jobs import WORKER, events, finish, start_server
from machines import give_gpus, python_with_torch
from pins import RELEASE, recorded, requests, unpack_snapshot, use_plugin

FLAGS = {name: ways for name, *ways in map(str.split, recorded("flags"))}
SH = ["--no-python", "sh", "-c"]
TRUE = ["--no-python", "true"]
TOKEN = "0123456789abcdef"
UNDER_THE_DEFAULT_GRACE = 28
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "GPULAUNCH_TERMINATION_LOG": "/dev/null"}


class Speller:
    """Gives keyword arguments to gpulaunch in one way, or as flags where 0.1.0 did not offer that way."""

    def __init__(self, box, way):
        self.box, self.way = box, way

    def start(self, *arguments, command=(), env=None, **options):
        flags, env, keys = [], dict(env or {}), ""
        source = self.way.removesuffix("_")
        for key, value in options.items():
            name = key.replace("_", "-")
            spelt = key if self.way.endswith("_") else name
            short = [way.removeprefix("short=") for way in FLAGS[name] if way.startswith("short=")]
            if source in ("GPULAUNCH", "PET") and source in FLAGS[name]:
                env[f"{source}_{key.upper()}"] = 1 if value is True else value
            elif source == "toml" and source in FLAGS[name]:
                keys += f"{spelt} = {json.dumps(value, default=str)}\n"
            elif self.way == "flag_":
                flags += [f"--{spelt}" if value is True else f"--{spelt}={value}"]
            else:
                flag = short[0] if short and self.way == "flag" else f"--{name}"
                flags += [flag] if value is True else [flag, value]
        if keys:
            given = self.box.env.get("GPULAUNCH_CONFIG")
            name = f"spelt{len(self.box.launches)}.toml"
            env["GPULAUNCH_CONFIG"] = self.box.write(name, keys + (given.read_text() if given else ""))
        return self.box.start(*command, *flags, *arguments, env=env)

    def run(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).ends_with(status)


@pytest.fixture(params=["flag", "flag_", "GPULAUNCH", "PET", "toml", "toml_"])
def spelt(box, request):
    """A final underscore stands for underscores in the names."""
    return Speller(box, request.param)


def test_the_flags_of_a_static_job_and_its_workers_variables(box, spelt):
    port, script = free_port(), box.write("w.py", DUMP_ENV)
    box.env["PYTHON_EXEC"] = python_with_torch(box.directory / "venv", "2.11.0+cpu", None)[0]
    job = {"nnodes": 2, "nproc_per_node": 2, "master_addr": "127.0.0.1", "master_port": port, "rdzv_id": "job7"}
    job |= {"rdzv_backend": "static", "max_restarts": 3, "signals_to_handle": "SIGTERM", "store_allow": "127.0.0.0/8"}
    job |= {"monitor_interval": 0.5, "exit_barrier_timeout": 10, "start_method": "fork", "logs_specs": "default"}
    job |= {"event_log_handler": "console", "node_timeout": 100}
    nodes = [spelt.start(script, **job, node_rank=rank, role=role) for rank, role in [(1, "actor"), (0, "learner")]]
    for node in nodes:
        node.ends_with(0)
    expected = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    expected |= {"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    expected |= {"ROLE_NAME": "actor", "ROLE_RANK": "1", "ROLE_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "job7"}
    expected |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "3"}
    expected |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM"}
    expected |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    assert {name: box.worker_env(3).get(name) for name in expected} == expected
    assert box.worker_env(3)["TORCHELASTIC_ERROR_FILE"].endswith("/attempt_0/1/error.json")


def test_the_flags_of_a_job_on_a_server_with_a_token(box, spelt):
    server = start_server(box, env={"GPULAUNCH_TOKEN": TOKEN})
    endpoint = f"127.0.0.1:{server.port}"
    job = {"rdzv_endpoint": endpoint, "rdzv_backend": "c10d", "rdzv_id": "j", "token_file": box.write("token", TOKEN)}
    job |= {"rdzv_conf": "is_host=0,last_call_timeout=0,timeout=200", "nnodes": "1:2", "local_addr": "127.0.0.1"}
    assert spelt.run(*SH, "echo $WORLD_SIZE $MASTER_ADDR", **job).out == "1 127.0.0.1\n"
    box.run("status", f"--rdzv-endpoint={endpoint}", status=75)
    spelt.run(*TRUE, **job | {"nnodes": 2, "rdzv_id": "short", "rdzv_conf": "is_host=0"}, join_timeout=0.1, status=75)


def test_the_flags_of_nodes_on_this_machine_and_of_watching_them(box, spelt):
    port = free_port()
    watching = {"events": "events", "report": "report.json", "metrics_port": f"127.0.0.1:{port}", "ranks_filter": 1}
    job = spelt.start(box.script(WORKER), nodes=2, local=True, spares=1, **watching, env=POD)
    box.pid("0.0"), box.pid("0.1")
    socket.create_connection(("127.0.0.1", port)).close()
    (listed,) = box.run("status", "--json").json["jobs"]
    assert sorted(node["state"] for node in listed["nodes"]) == ["running", "running", "spare"]
    assert finish(box, job) == [["attempt 0 rank 1 of 2"]]
    assert box.read_json("report.json")["status"] == 0
    assert "ended" in [event["event"] for event in events(box)]


def test_the_flags_that_name_hosts_reach_ssh(box, spelt):
    box.write("bin/ssh", '#!/bin/sh\necho "$@" >> asked\nexit 255\n')
    box.env["PATH"] = f"{box.directory / 'bin'}:{box.env['PATH']}"
    spelt.run(*TRUE, hosts="127.0.0.[2-2]", status=75)
    spelt.run(*TRUE, hostfile=box.write("hosts", "# a comment\n127.0.0.3 slots=2\n"), status=75)
    assert {"127.0.0.2", "127.0.0.3"} <= set((box.directory / "asked").read_text().split())


def test_the_flags_of_output(box, spelt):
    output = {"log_dir": "logs", "redirects": "2:3", "tee": "0:3,1:3", "local_ranks_filter": "1,2"}
    output |= {"log_line_prefix_template": "<${role_name} ${rank} ${local_rank}>"}
    output |= {"duplicate_stdout_filters": "out1", "duplicate_stderr_filters": "err1"}
    command = ["sh", "-c", "echo out$RANK; echo err$RANK >&2"]
    job = spelt.run(*command, no_python=True, standalone=True, nproc_per_node=3, quiet=True, **output)
    assert job.out == "<default 1 1>out1\n"
    assert [line for line in job.err.splitlines() if not re.search("warning|fix", line)] == ["<default 1 1>err1"]
    (attempt,) = box.directory.glob("logs/*/attempt_0")
    names = ["0/stdout.log", "2/stderr.log", "filtered_stdout.log", "filtered_stderr.log"]
    expected = ["out0\n", "err2\n", "<default 1 1>out1\n", "<default 1 1>err1\n"]
    assert [(attempt / name).read_text() for name in names] == expected


def test_the_flags_of_the_entrypoint(box, spelt):
    box.env["PYTHON_EXEC"] = python_with_torch(box.directory / "venv", "2.11.0+cpu", None)[0]
    box.write("early.py", "")
    box.write("w.py", "import sys\nprint(__name__, 'early' in sys.modules, *sys.argv[1:])")
    assert spelt.run("w", "--nodes", "$local_rank", module=True, preload="early").out == "__main__ True --nodes 0\n"
    box.write("path.py", "import sys\nprint('runpy' in sys.modules, __name__)")
    assert spelt.run("path.py", run_path=True).out == "True __main__\n"
    show = [*SH, "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES"]
    job = spelt.run(*show, nproc_per_node=2, virtual_local_rank=True, check="off", env={"CUDA_VISIBLE_DEVICES": "6,7"})
    assert sorted(job.out.splitlines()) == ["0 6", "0 7"]
    spelt.run(*TRUE, numa_binding="node", status=2)
    job = spelt.start("sh", "-c", "echo $$", exec=True).ends_with(0)
    assert job.out == f"{job.pid}\n"


def test_the_flags_of_time_limits(box, spelt):
    deaf = [*SH, "trap '' TERM; echo deaf ${TORCH_FR_BUFFER_SIZE+and watched}; exec sleep 999"]
    job = spelt.start(*deaf, hang_timeout=999, shutdown_timeout=0).wait_for("deaf")
    job.send(signal.SIGTERM)
    assert job.ends_with(143, patience=UNDER_THE_DEFAULT_GRACE).out == "deaf and watched\n"


def test_the_flags_of_checks(box, spelt):
    use_plugin(box, "warning:inspect")
    spelt.run(*TRUE, strict=True, status=69)
    assert "the site says so" in spelt.run(*TRUE, ignore="site.doubtful", strict=True, verbose=True).err
    snapshot, site = unpack_snapshot(box), RELEASE / "site"
    checks = {"check": "full", "check_timeout": 99, "no_repair": True, "require_rdma": True, "platform": "roce"}
    report = spelt.run(command=["env"], json=True, sysroot=snapshot, site_dir=site, **checks).json
    request = requests(box, "configure")[-1]
    expected = {"check": "full", "repair": False, "require_rdma": True, "platform": "roce"}
    assert request["job"].items() >= (expected | {"site_dir": str(site), "sysroot": str(snapshot)}).items()
    assert (request["timeout"], "SITE_REPAIRED" in variables(report)) == (99, False)


def test_the_flags_that_print_or_name_a_file(box, spelt):
    assert "--nodes" in spelt.run(help=True).out
    assert re.fullmatch(r"gpulaunch \d+\.\d+\.\d+\S*\n", spelt.run(version=True).out)
    for shell in ("bash", "zsh", "tcsh"):
        assert "nproc-per-node" in spelt.run(print_completion=shell).out
    assert spelt.run(*SH, "echo $ROLE_NAME", config=box.write("c.toml", 'role = "file"')).out == "file\n"
    spelt.run(command=["doctor"], html="page.html")
    assert "<html" in (box.directory / "page.html").read_text()


def test_the_words_that_flags_take(box):
    give_gpus(box, 2)
    script = box.script("print(os.environ['WORLD_SIZE'])")
    for word in ("gpu", "auto"):
        assert box.run("--nproc", word, "--max", 1, "--check=quick", script).out == "2\n2\n"
    words = {"numa-binding": "node socket exclusive core-complex", "start-method": "spawn fork forkserver"}
    words |= {"event-log-handler": "null", "nproc-per-node": "cpu", "platform": "none", "metrics-port": "9000"}
    words |= {"rdzv-conf": "join_timeout=9,read_timeout=9", "rdzv-endpoint": "[::1]:29400 localhost"}
    words["platform"] += " roce infiniband gke-a3-ultra gke-a3-high gke-a3-mega aws-efa azure-nd oci slingshot"
    snapshot = unpack_snapshot(box)
    for name, choices in words.items():
        for word in choices.split():
            box.run("topo", "--sysroot", snapshot, f"--{name}={word}")


def test_the_strongest_source_of_a_setting_wins_and_ignored_ids_add_up(box):
    box.env["GPULAUNCH_CONFIG"] = box.write("c.toml", 'role = "file"')
    for flags, env, winner in [
        ([], {"PET_ROLE": "pet", "GPULAUNCH_ROLE": ""}, "pet"),
        ([], {"PET_ROLE": "pet", "GPULAUNCH_ROLE": "ours"}, "ours"),
        (["--role=flag"], {"GPULAUNCH_ROLE": "ours"}, "flag"),
    ]:
        assert box.run(*flags, *SH, "echo $ROLE_NAME", env=env).out == f"{winner}\n"
    use_plugin(box, "error:inspect warning:configure")
    box.run("--strict", "--ignore=site.bad", "--ignore=a.b,c.d", *TRUE, env={"GPULAUNCH_IGNORE": "site.doubtful"})


def test_the_subcommands_for_a_shell_and_for_a_snapshot(box):
    use_plugin(box)
    assert box.spawn(["sh", "-c", box.run("env").out + "printenv SITE_PLAN"]).ends_with(0).out == "all node0\n"
    box.run("snapshot", "--sysroot", unpack_snapshot(box), "again", env={"NCCL_DEBUG": "INFO"})
    manifest = box.read_json("again/snapshot.json")
    assert manifest["variables"]["NCCL_DEBUG"] == "INFO"
    assert manifest.keys() >= box.read_json("snapshot/snapshot.json").keys()
    assert "mlx5_1" in box.run("topo", "--sysroot=again").out


def test_the_variables_of_torchruns_agent(box):
    port = free_port()
    env = {"TORCHELASTIC_HEALTH_CHECK_PORT": port, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}>"}
    env |= {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 0, "TORCHELASTIC_ERROR_FILE": "error.json"}
    env |= POD | {"GPULAUNCH_TERMINATION_LOG": box.write("termination", "")}
    job = box.start("--tee=1", *SH, "trap '' TERM; echo deaf; exec sleep 999", env=env).wait_for("<0>deaf")
    socket.create_connection(("127.0.0.1", port)).close()
    job.send(signal.SIGTERM)
    job.ends_with(143, patience=UNDER_THE_DEFAULT_GRACE)
    box.run(*SH, "exit 7", env=env, status=7)
    assert box.read_json("error.json")["message"]["errorCode"] == 7
    assert (box.directory / "termination").read_text()


@pytest.mark.parametrize("variable", ["PYTHON_EXEC", "VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_variables_that_choose_the_python(box, variable):
    python, _ = python_with_torch(box.directory / "venv", "2.11.0+cpu", None)
    env = {variable: python if variable == "PYTHON_EXEC" else python.parents[1]}
    assert box.run(box.write("w.py", "import sys; print(sys.executable)"), env=env).out == f"{python}\n"


def test_the_variables_for_jax_an_old_torch_the_store_and_hangs(box):
    box.env["PYTHON_EXEC"], packages = python_with_torch(box.directory / "venv", "2.1.2+cpu", None)
    (packages / "jax").mkdir()
    (packages / "jax" / "__init__.py").touch()
    box.run("--hang-timeout=999", box.write("w.py", DUMP_ENV))
    env = box.worker_env(0)
    assert (env["NCCL_ASYNC_ERROR_HANDLING"], env["TORCHELASTIC_USE_AGENT_STORE"]) == ("1", "False")
    assert env.keys() >= {"JAX_COORDINATOR_ADDRESS", "TORCH_FR_BUFFER_SIZE", "NCCL_RAS_ADDR"}
    box.env["PYTHON_EXEC"], _ = python_with_torch(box.directory / "newer", "2.11.0+cpu", None)
    users = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "NCCL_SOCKET_IFNAME": "l", "OMP_NUM_THREADS": "5"}
    box.run("--nproc-per-node=2", "w.py", env=users)
    assert box.worker_env(0).items() >= (users | {"TORCHELASTIC_USE_AGENT_STORE": "False"}).items()


def test_the_variables_that_share_out_this_machines_gpus(box):
    packages = give_gpus(box, 2)
    job = box.run("--nodes=2", box.script("print(rank, os.environ['CUDA_VISIBLE_DEVICES'])"))
    assert sorted(job.out.splitlines()) == ["0 0", "1 1"]
    assert len(set(box.run("--nodes=3", box.script("print(os.environ['NCCL_HOSTID'])")).out.split())) == 3
    box.write(packages / "jax" / "__init__.py", "")
    job = box.run("--nodes=1", box.script("print(rank, os.environ['JAX_LOCAL_DEVICE_IDS'])"))
    assert sorted(job.out.splitlines()) == ["0 0", "1 1"]


def test_the_variables_of_a_program_that_starts_its_own_workers(box):
    names = ["NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT"]
    port = free_port()
    command = ["--nproc-per-node=3", "--exec", "printenv", *names, *(f"PET_{name}" for name in names)]
    nodes = [box.static_node(rank, 2, port, *command) for rank in range(2)]
    for rank, node in enumerate(nodes):
        assert node.ends_with(0).out.split() == ["2", str(rank), "3", "127.0.0.1", str(port)] * 2


def test_the_variables_of_a_slurm_step_make_one_job_and_describe_its_workers(box):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_NODEID": 0, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NTASKS": 2}
    names = [f"SLURM_{name}" for name in ("PROCID", "LOCALID", "NODEID", "NTASKS", "NPROCS", "NNODES")]
    command = [f"--master-port={free_port()}", "--nproc-per-node=2", *SH, f"echo $RANK ${' $'.join(names)}"]
    tasks = [box.start(*command, env=step | {"SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in range(2)]
    assert sorted(tasks[1].ends_with(0).out.splitlines()) == ["2 2 2 0 4 4 1", "3 3 3 0 4 4 1"]
    tasks[0].ends_with(0)


def test_the_variables_of_kubeflows_pods_make_one_job(box):
    pod = POD | {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    pods = [box.start(*SH, "echo $GROUP_RANK $GROUP_WORLD_SIZE", env=pod | {"RANK": rank}) for rank in range(2)]
    assert [each.ends_with(0).out for each in pods] == ["0 2\n", "1 2\n"]


@pytest.mark.parametrize("variable", ["JOB_COMPLETION_INDEX", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])
def test_the_variables_that_order_the_nodes(box, variable):
    command = ["--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", *SH, "echo $RANK"]
    nodes = {2: box.start(*command, env={variable: 2}).wait_for("1 of 3")}
    nodes |= {place: box.start(*command, env={variable: place}) for place in (1, 0)}
    assert {place: int(node.ends_with(0).out) for place, node in nodes.items()} == {0: 0, 1: 1, 2: 2}


def test_a_setting_in_the_file_that_nccl_conf_file_names_is_left_alone(box):
    conf = box.write("nccl.conf", "NCCL_SOCKET_IFNAME=l\n")
    assert box.run(*SH, "echo ${NCCL_SOCKET_IFNAME-unset}", env={"NCCL_CONF_FILE": conf}).out == "unset\n"


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (0, TRUE),
        (7, ["--nodes=2", *SH, "[ $RANK = 0 ] || exit 7"]),
        (137, [*SH, "kill -KILL $$"]),
        (2, ["--nodes=three", *TRUE]),
        (2, ["--config=absent.toml", *TRUE]),
        (69, ["--config=refusing.toml", *TRUE]),
        (75, ["--nnodes=2", "--node-rank=0", "--master-port=PORT", "--rdzv-conf=timeout=0.1", *TRUE]),
        (126, ["--no-python", "./refusing.toml"]),
        (127, ["--no-python", "./absent"]),
        (127, ["absent.py"]),
    ],
)
def test_exit_statuses(box, status, arguments):
    box.write("refusing.toml", f'[plugin.site]\ncommand = "{RELEASE / "plugin.py"}"')
    words = [word.replace("PORT", str(free_port())) for word in arguments]
    box.run(*words, env={"PLUGIN_DOES": "error:inspect"}, status=status)


def test_the_status_of_a_fault_in_gpulaunch_itself_is_still_in_the_manual():
    """No input is meant to cause one."""
    assert any("| 70 |" in page.read_text() for page in (ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_a_stopping_signal_gives_128_more_than_its_number(box, number):
    def as_from_a_terminal():
        signal.signal(number, signal.SIG_DFL)

    job = box.start(*SH, "ulimit -c 0; echo up; exec sleep 999", preexec_fn=as_from_a_terminal)
    wait_until(lambda: job.out, "the worker")
    job.send(number)
    job.ends_with(128 + number)
