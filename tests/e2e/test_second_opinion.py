"""The job's own stack decides every refusal, exclusion and downgrade. A PROBE_ variable makes only the probes fail."""

import json
import os
import subprocess

import pytest

from fabrics import fabric
from harness import STANDINS, alarms, details, finding_ids, message, on_standins, site_plugin, variables
from hosts import JOB
from machines import give_gpus, networks_used, torch_imports, training_script

pytestmark = on_standins


def train(box, *flags, first="", status=0, **env):
    job = box.run("--nodes=1", "--report=r.json", *flags, training_script(box, first), status=status, env=env)
    return job, box.read_json("r.json")


def train_on(box, hosts, *flags, first="", status=0, **env):
    script = training_script(box, first)
    command = [f"--nodes={len(hosts)}", *JOB, *flags]
    nodes = [box.start(*command, f"--report=r{n}.json", script, on=host, env=env) for n, host in enumerate(hosts)]
    for node in nodes:
        node.ends_with(status)
    return box.read_json("r0.json")


def test_a_healthy_job_never_pays_for_it(box):
    give_gpus(box, 2)
    job, report = train(box, "--strict")
    assert (torch_imports(box), report["findings"]) == (2, [])
    assert "second_opinion" not in job.err


@pytest.mark.parametrize(
    ("lie", "probe"),
    [
        ({"PROBE_STANDIN_FAILING_RANK": 1}, "health.collective_failed"),
        ({"PROBE_STANDIN_BAD_GPU": 1, "PROBE_STANDIN_CONTEXT_ERROR": 214}, "health.collective_failed"),
        ({"PROBE_STANDIN_BAD_GPU": 1, "PROBE_STANDIN_NVML_ERROR": 15}, "health.gpu_lost"),
        ({"PROBE_STANDIN_CUDA_VERSION": 12080}, "cuda_compat.driver_too_old"),
        ({"PROBE_STANDIN_INIT_ERROR": 802}, "cuda_compat.driver_failed"),
        ({"PROBE_STANDIN_INIT_CRASHES": 1}, "cuda_compat.driver_failed"),
        ({"PROBE_STANDIN_FREEZES": 1, "GPULAUNCH_CHECK_TIMEOUT": 3}, "health.collective_hung"),
    ],
)
def test_a_probe_that_lies_costs_one_warning_and_the_same_fault_for_real_stops_the_launch(box, lie, probe):
    give_gpus(box, 2)
    job, report = train(box, **lie)
    assert len(networks_used(box)) == 2
    (warning,) = [line for line in job.err.splitlines() if "warning" in line or "error on" in line]
    assert warning.endswith(f"[{probe}]")
    assert "the job starts, since the job's own torch" in warning
    assert alarms(report) == [probe]

    fault = {name.removeprefix("PROBE_"): value for name, value in lie.items()}
    if "STANDIN_NVML_ERROR" in fault:
        fault["STANDIN_CONTEXT_ERROR"] = 999
    _, report = train(box, "--nproc-per-node=2", status=69, **fault)
    assert networks_used(box) == []
    assert {f["certainty"] for f in report["findings"] if f["id"] == probe} == {"proof"}
    assert not {details(report, "second_opinion")[setup]["result"] for setup in ("ours", "users")} & {"passed"}


@pytest.mark.parametrize(
    ("flags", "lie"), [(["--strict"], {"PROBE_STANDIN_FAILING_RANK": 1}), ([], {"PROBE_STANDIN_CORRUPT_RANK": 1})]
)
def test_strict_and_wrong_values_need_no_second_opinion(box, flags, lie):
    give_gpus(box, 2)
    train(box, *flags, status=69, **lie)
    assert torch_imports(box) == 0


def test_wrong_values_in_the_second_opinion_stop_the_launch(box):
    give_gpus(box, 2)
    _, report = train(box, status=69, PROBE_STANDIN_CUDA_VERSION=12080, STANDIN_CORRUPT_RANK=1)
    assert "wrong on rank 1" in message(report, "launcher.wrong_values")


@pytest.mark.parametrize("program", [[], ["--no-python", "python"]])
def test_a_variable_of_ours_that_breaks_the_job_is_dropped_with_all_the_others(box, program):
    give_gpus(box, 2)
    box.env["PATH"] = f"{box.env['PYTHON_EXEC'].parent}:{box.env['PATH']}"
    box.env["LD_LIBRARY_PATH"] = f"{STANDINS / 'driver'}:{STANDINS / 'nccl'}"
    change = {"action": "default", "name": "NCCL_NET", "value": "Elsewhere", "why": "a mistake"}
    job, report = train(box, *site_plugin(box, configure={"changes": [change]}), *program)
    assert networks_used(box) == [("Socket", 0)] * 2
    assert (report["env"], alarms(report)) == ({}, ["health.collective_failed"])
    assert "under your variables alone" in job.err
    assert ("NCCL, tried again" in job.err) == bool(program)


@pytest.mark.parametrize("where", ["script", "module"])
def test_a_script_that_corrects_a_variable_for_itself_runs_with_one_warning(box, where):
    give_gpus(box, 2)
    correction = "import os; os.environ['NCCL_SOCKET_IFNAME'] = 'lo'"
    box.write("mine/setup.py", correction)
    job, report = train(
        box, first=correction if where == "script" else "from mine import setup", NCCL_SOCKET_IFNAME="ib7"
    )
    assert alarms(report) == ["health.collective_failed"]
    assert job.err.count("warning") == 1
    assert "likely cause" not in job.err
    train(box, first="# os.environ['NCCL_SOCKET_IFNAME'] = 'lo'", status=69, NCCL_SOCKET_IFNAME="ib7")


def test_the_finding_that_let_a_job_start_is_the_likely_cause_when_it_fails(box):
    give_gpus(box, 2)
    first = "os.environ['NCCL_P2P_DISABLE'] = '1'"
    job, report = train(box, first=first, status=1, NCCL_SOCKET_IFNAME="ib7")
    assert "no socket interface found" in message(report, "launcher.likely_cause")
    assert job.err.index("the job failed") < job.err.index("the likely cause")
    train(box, first=first, status=69, STANDIN_INIT_ERROR=802)


@pytest.mark.parametrize(
    ("text", "arguments", "status"),
    [
        ("backend = 'gloo'", [], 0),
        ("backends = ['nccl', 'gloo']", ["--backend=gloo"], 0),
        ("backend = 'nccl' if 'cuda' else 'gloo'", [], 69),
        ("import os; print(os.environ.get('NCCL_NET')); os.environ['NCCL_DEBUG'] = 'INFO'", [], 69),
    ],
)
def test_a_script_that_asks_for_gloo_starts_though_nccl_fails(box, text, arguments, status):
    give_gpus(box, 2)
    box.run(
        "--nodes=1", box.write("w.py", f"{text}\n'cuda'"), *arguments, env={"STANDIN_FAILING_RANK": 0}, status=status
    )


def test_a_job_without_nccl_says_so_and_still_has_its_gpus_tested(box):
    give_gpus(box, 2)
    script, env = box.write("w.py", ""), {"STANDIN_P2P_HANGS": 1}
    job = box.run("--nodes=1", "--no-nccl", "--strict", script, env=env)
    assert "--no-nccl was given" in job.err
    box.run("--nodes=1", "--no-nccl", script, env=env | {"STANDIN_BAD_GPU": 1, "STANDIN_CONTEXT_ERROR": 214}, status=69)


@pytest.mark.parametrize(
    "start",
    [
        {"STANDIN_NCCL_START_SECONDS": 6},
        {"STANDIN_NCCL_START_SECONDS": 13, "STANDIN_NCCL_LOGS_PROGRESS": 1},
    ],
)
def test_a_slow_start_is_waited_for_and_is_no_finding(box, start):
    give_gpus(box, 2)
    job = box.run("--nodes=1", "--strict", "--check-timeout=5", box.write("w.py", ""), env=start)
    assert "waiting, " in job.err
    assert "NCCL is being checked" in job.err


def test_a_start_that_outlasts_the_probe_in_silence_gets_longer_from_the_second_opinion(box):
    give_gpus(box, 2)
    job = box.run("--nodes=1", "--check-timeout=3", box.write("w.py", ""), env={"STANDIN_NCCL_START_SECONDS": 8})
    assert "no progress for 6 s" in job.err
    assert "in ncclCommInitRank" in job.err


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        ({"STANDIN_NVLS_FAILS": 1, "STANDIN_FREE_MEGABYTES": 9000}, "NCCL_NVLS_ENABLE=0"),
        ({"STANDIN_P2P_HANGS": 1, "GPULAUNCH_CHECK_TIMEOUT": 2}, "NCCL_P2P_DISABLE=1"),
    ],
)
def test_a_feature_without_which_nccl_works_is_named(box, fault, cure):
    give_gpus(box, 2)
    _, report = train(box, status=69, **fault)
    assert report["findings"][0]["fix"].startswith(f"the check passes with {cure}")
    assert "--no-nccl" in report["findings"][0]["fix"]


def test_out_of_memory_is_a_busy_gpu_only_when_memory_is_short(box):
    give_gpus(box, 2)
    report = box.run("doctor", "--json", env={"STANDIN_NVLS_FAILS": 1, "STANDIN_FREE_MEGABYTES": 100}).json
    assert finding_ids(report) == ["health.collective_skipped"]


def test_the_warning_nearest_the_failure_is_given_whole(box):
    give_gpus(box, 2)
    env = {"STANDIN_NVLS_FAILS": 1, "STANDIN_FREE_MEGABYTES": 9000, "STANDIN_HARMLESS_WARNINGS": 1}
    (found,) = {f["message"] for f in train(box, status=69, **env)[1]["findings"]}
    assert found.endswith("CUDA error 2 'out of memory'. Its second line.")
    assert "rdma protocol" not in found


def test_pairs_that_run_at_once_do_not_meet_at_the_users_comm_id(box):
    give_gpus(box, 4)
    env = {"NCCL_COMM_ID": "localhost:7", "STANDIN_FAILS_FROM_SIZE": 2}
    env |= {"STANDIN_ONLY_IF": "CUDA_VISIBLE_DEVICES", "STANDIN_ENDS_WITH": "1"}
    (found,) = box.run("doctor", "--json", "--nodes=4", env=env, status=69).json["findings"]
    assert found["node"].endswith("#1")


def test_the_full_check_fits_its_passes_to_a_slow_network(box):
    give_gpus(box, 2)
    flags = ["--check=full", "--check-timeout=6", "--ignore=cuda_compat.import_failed"]
    report = box.run("doctor", "--json", *flags, env={"STANDIN_MICROSECONDS_A_WORD": 10}).json
    assert not [name for name in alarms(report) if name.startswith("health.")]
    assert {point["bytes"] for point in details(report, "health")["sweep"]} == {32768}


def test_a_plugin_finds_the_cuda_runtime_that_the_framework_loads(box):
    packages = give_gpus(box, 2)
    (packages / "torch/lib").mkdir()
    # A release that no system has, or the loader's cache could answer for it.
    runtime, plugin = packages / "torch/lib/libcudart.so.77", box.directory / "libnccl-net-mine.so"

    def build(library, *options):
        subprocess.run(["cc", "-shared", "-o", library, "-Wl,--no-as-needed", *options, "-xc", os.devnull], check=True)

    build(runtime, "-Wl,-soname,libcudart.so.77")
    build(packages / "torch/lib/libtorch_global_deps.so", runtime, "-Wl,-rpath,$ORIGIN")
    build(plugin, runtime)
    report = box.run("doctor", "--json", "--strict", env={"NCCL_NET_PLUGIN": plugin, "NCCL_NET": "Plugin"}).json
    assert details(report, "health")["network"] == "Plugin"


@pytest.mark.parametrize(("certainty", "status"), [({}, 69), ({"certainty": "suspicion"}, 0)])
def test_real_torch_overrules_a_sites_plugin_only_when_that_asks_for_it(box, certainty, status):
    finding = {"id": "doubt", "severity": "error", "message": "something looks wrong"} | certainty
    flags = site_plugin(box, inspect={"findings": [finding]})
    box.write("json.py", "raise SystemExit('the working directory is not on the path')")
    script = box.write("app/w.py", "")
    job = box.run("--nodes=2", "--report=r.json", *flags, script, status=status)
    assert ("torch passes a checked all-reduce" in job.err) == (status == 0)
    assert json.dumps(finding_ids(box.read_json("r.json"), "warning")) == ('["site.doubt"]' if status == 0 else "[]")


@pytest.mark.parametrize(("slow", "nodes"), [("", 3), ("eth0", 2)])
def test_a_suspected_host_is_left_out_only_if_the_job_is_clearly_faster_without_it(box, lab, slow, nodes):
    give_gpus(box, 1)
    hosts = lab.hosts("a", "b", "c")
    finding = {"id": "slow", "message": "it looks slow", "node": "c", "certainty": "suspicion"}
    verdict = (
        f"{{'findings': [{finding}], 'exclude': ['c']}} if r['phase'] == 'verify' and len(r['nodes']) == 3 else {{}}"
    )
    flags = site_plugin(box, decide={})
    box.write(
        "site/plugin.py",
        f"""#!/usr/bin/env python3
import json
r = json.loads(input())
print(json.dumps({{'protocols': [1], 'hooks': ['decide']}} if r['hook'] == 'describe' else {verdict}))""",
    )
    command = ["--nodes=2:3", *JOB, *flags, training_script(box)]
    envs = [{"STANDIN_NCCL_IS_PACED": 1, "STANDIN_SLOW_INTERFACE": slow * (name == "c")} for name in "abc"]
    launches = [box.start(*command, on=host, env=env) for host, env in zip(hosts, envs, strict=True)]
    launches[0].ends_with(0)
    assert len(networks_used(box)) == nodes


class TestDowngrades:
    @pytest.fixture(autouse=True)
    def paced(self, box):
        give_gpus(box, 1)
        box.env["STANDIN_NCCL_IS_PACED"] = 1

    def test_a_healthy_fabric_gets_no_pin_and_pays_nothing_for_an_idle_port(self, box, lab):
        hosts = fabric(box, lab, *[{"p": 1, "q": 2, "storage": {"lid": 0, "rate": 100}}] * 2)
        report = train_on(box, hosts, "--strict")
        assert not {"NCCL_NET", "NCCL_IB_HCA"} & set(variables(report))
        assert (networks_used(box), torch_imports(box)) == ([("IB", 800)] * 2, 2)

    def test_a_script_may_turn_infiniband_off_unless_rdma_is_required(self, box, lab):
        hosts, first = fabric(box, lab, {"p": 1}, {"p": 1}), "os.environ['NCCL_IB_DISABLE'] = '1'"
        train_on(box, hosts, first=first)
        assert networks_used(box) == [("Socket", 200)] * 2
        assert variables(train_on(box, hosts, "--require-rdma", first=first, status=1))["NCCL_NET"] == "IB"

    @pytest.mark.parametrize(
        ("others", "finding", "kept", "left"),
        [
            ({"p": (1, 1), "q": (0, 2)}, "network.rdma_port_unreachable", ("IB", 800), ("IB", 400)),
            ({"p": (3, 1), "q": (4, 2)}, "network.rdma_dead", ("IB", 800), ("Socket", 200)),
        ],
    )
    @pytest.mark.parametrize("lies", [True, False])
    def test_what_fails_the_verbs_test_is_dropped_only_if_nccl_fails_on_it(
        self, box, lab, others, finding, kept, left, lies
    ):
        odd = {port: {"lid": lid} | ({"fabric": truth} if lies else {}) for port, (lid, truth) in others.items()}
        report = train_on(box, fabric(box, lab, {"p": 1, "q": 2}, odd, {"p": 1, "q": 2}))
        assert networks_used(box) == [kept if lies else left] * 3
        assert alarms(report) == [finding]
        assert details(report, "second_opinion")["workers_get"] == ("ours" if lies else "downgraded")

    def test_a_node_without_rdma_moves_the_job_to_tcp_once_nccl_has_failed(self, box, lab):
        report = train_on(box, fabric(box, lab, {"p": 1}, {}))
        assert networks_used(box) == [("Socket", 200)] * 2
        assert details(report, "second_opinion")["users"]["result"] == "failed"

    @pytest.mark.parametrize(("slow", "interfaces"), [("eth0", "=net1"), ("", "=net1,eth0")])
    def test_a_slower_interface_is_dropped_only_if_nccl_is_clearly_slower_on_it(self, box, lab, slow, interfaces):
        report = train_on(box, lab.case_a(), STANDIN_SLOW_INTERFACE=slow)
        assert (variables(report)["NCCL_SOCKET_IFNAME"], alarms(report)) == (interfaces, [])
        assert networks_used(box) == [("Socket", 200)] * 3

    def test_without_the_checks_nothing_is_dropped(self, box, lab):
        report = train_on(box, lab.case_a(), "--check=off")
        assert variables(report)["NCCL_SOCKET_IFNAME"] == "=net1,eth0"
        assert "NCCL_SOCKET_IFNAME" in message(report, "launcher.downgrade_untested")

    @pytest.mark.parametrize("setting", [{"NCCL_IB_PKEY_VALUE": "0x8001"}, {"NCCL_IB_SUBNET_AWARE_ROUTING": 1}])
    def test_a_setting_that_the_verbs_test_cannot_copy_leaves_rdma_to_nccl(self, box, lab, setting):
        hosts = fabric(box, lab, *[{"p": {"lid": lid, "fabric": 1}} for lid in (1, 2)])
        train_on(box, hosts, "--strict", "--require-rdma", **setting)
        assert (networks_used(box), torch_imports(box)) == ([("IB", 400)] * 2, 2)

    def test_a_users_prefix_may_take_in_dead_ports_that_nccl_leaves_idle(self, box, lab):
        hosts = fabric(box, lab, *[{"mlx5_0": 1, "mlx5_8": {"lid": 0, "rate": 100}}] * 2)
        report = train_on(box, hosts, "--strict", NCCL_IB_HCA="mlx5")
        assert "leaves it idle" in message(report, "network.user_port_unreachable")


def test_a_dead_tcp_path_is_proof_and_nccl_is_not_waited_for(box, lab):
    give_gpus(box, 1)
    hosts = lab.hosts("a", "b")
    hosts[1].drop("tcp sport != 29400")
    report = train_on(box, hosts, status=69, STANDIN_HANGS_FROM_SIZE=2)
    assert (finding_ids(report, "error"), torch_imports(box)) == (["health.link_dead"], 0)


@pytest.mark.parametrize(("source", "status"), [("", 69), ("import os; os.environ['GLOO_SOCKET_IFNAME'] = 'eth0'", 0)])
def test_a_dead_interface_that_the_script_replaces_is_no_dead_path(box, lab, source, status):
    hosts = lab.hosts("a", "b")
    lab.wire(hosts, "net1", "10.2.0.{}/24")
    hosts[1].drop("iifname net1")
    command, env = ["--nodes=2", *JOB, box.write("w.py", source)], {"GLOO_SOCKET_IFNAME": "net1"}
    for node in [box.start(*command, on=host, env=env) for host in hosts]:
        assert ("[health.link_dead]" in node.ends_with(status).err) == bool(status)
