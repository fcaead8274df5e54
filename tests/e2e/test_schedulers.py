"""Services that run one command on every machine, with the variables that each documents."""

import json

import pytest

from harness import DUMP_ENV, alarms, finding_ids, message
from machines import give_gpus

NAMES = ["algo-1", "algo-2", "algo-3"]
POD = {"KUBERNETES_SERVICE_HOST": "10.96.0.1"}
POOLS = {"workerpool0": ["algo-1:2222"], "workerpool1": ["algo-2:2222", "algo-3:2222"], "workerpool2": ["reducer:2222"]}
PLACE = "import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'])"


def torch_variables(rank, size=3):
    return {"MASTER_ADDR": "10.1.0.1", "MASTER_PORT": 6105, "WORLD_SIZE": size, "RANK": rank}


def cluster_spec(node):
    return json.dumps({"cluster": POOLS, "task": {"type": f"workerpool{min(node, 1)}", "index": max(node - 1, 0)}})


SERVICES = {
    "SkyPilot": lambda node: {
        "SKYPILOT_NUM_NODES": 3,
        "SKYPILOT_NODE_RANK": node,
        "SKYPILOT_NODE_IPS": "10.1.0.1\n10.1.0.2\n10.1.0.3",
    },
    "SageMaker's toolkit": lambda node: {"SM_HOSTS": json.dumps(NAMES), "SM_CURRENT_HOST": NAMES[node]},
    "SageMaker's SDK": lambda node: {
        "SM_HOST_COUNT": 3,
        "SM_CURRENT_HOST_RANK": node,
        "SM_MASTER_ADDR": "algo-1",
        "SM_MASTER_PORT": 7777,
    },
    "AzureML": lambda node: torch_variables(node) | {"NODE_RANK": node, "LOCAL_RANK": 0},
    "Vertex AI": lambda node: torch_variables(node) | {"CLOUD_ML_JOB_ID": 7},
    "Vertex AI's pools": lambda node: {"CLUSTER_SPEC": cluster_spec(node)},
    "LeaderWorkerSet": lambda node: (
        POD | {"LWS_GROUP_SIZE": 3, "LWS_WORKER_INDEX": node, "LWS_LEADER_ADDRESS": "algo-1"}
    ),
    "Open MPI with an address": lambda node: {
        "OMPI_COMM_WORLD_SIZE": 3,
        "OMPI_COMM_WORLD_RANK": node,
        "MASTER_ADDR": "algo-1",
    },
}


@pytest.fixture
def hosts(lab):
    machines = lab.hosts(*NAMES)
    for host in machines[1:]:
        host.sh("echo 10.1.0.1 algo-1 algo-1.job >>/etc/hosts")
    return machines


def places(box, hosts, variables, *flags):
    script = box.write("w.py", PLACE)
    nodes = [box.start(*flags, script, on=host, env=variables(node)) for node, host in enumerate(hosts)]
    return [sorted(node.ends_with(0).out.splitlines()) for node in nodes]


@pytest.mark.parametrize("service", SERVICES)
def test_the_same_command_on_every_machine_makes_one_job_on_all_gpus(box, hosts, service):
    give_gpus(box, 2)
    for flags in ([], ["--nodes=3"]):
        found = places(box, hosts, SERVICES[service], "--check=off", *flags)
        assert found == [["0 6", "1 6"], ["2 6", "3 6"], ["4 6", "5 6"]]


def test_a_bare_sagemaker_image_has_only_a_file(box, hosts):
    for name, host in zip(NAMES, hosts, strict=True):
        box.write(f"{name}/ml/input/config/resourceconfig.json", json.dumps({"current_host": name, "hosts": NAMES}))
        host.sh(f"mount --bind {box.directory / name} /opt")
    nodes = [box.start("--no-python", "printenv", "RANK", "WORLD_SIZE", on=host) for host in hosts]
    assert [node.ends_with(0).out.split() for node in nodes] == [["0", "3"], ["1", "3"], ["2", "3"]]


def test_azureml_processes_of_one_machine_share_its_gpus(box, hosts):
    give_gpus(box, 2)

    def variables(rank):
        return torch_variables(rank, 4) | {"NODE_RANK": rank // 2, "LOCAL_RANK": rank % 2, "AZUREML_NODE_COUNT": 2}

    assert places(box, [hosts[rank // 2] for rank in range(4)], variables) == [[f"{rank} 4"] for rank in range(4)]


def test_volcano_pods_make_one_job_with_a_count(box, hosts):
    def variables(node):
        return POD | {"VC_TASK_INDEX": node, "VC_WORKER_HOSTS": ",".join(f"{name}.job" for name in NAMES)}

    assert places(box, hosts, variables, "--nodes=3") == [["0 3"], ["1 3"], ["2 3"]]
    assert places(box, hosts[:1], variables, "--strict") == [["0 1"]]
    assert "give every pod --nodes 3" in box.launches[-1].err


def test_mpi_ranks_take_their_count_from_mpi_and_their_address_from_a_flag(box, hosts):
    def variables(node):
        return {"OMPI_COMM_WORLD_SIZE": 3, "OMPI_COMM_WORLD_RANK": 2 - node}

    for flag in ("--rdzv-endpoint=10.1.0.1:29400", "--master-addr=10.1.0.1"):
        assert places(box, hosts, variables, flag) == [["2 3"], ["1 3"], ["0 3"]]


@pytest.mark.parametrize(
    "flags",
    ["--standalone", "--nnodes=1", "--rdzv-backend=c10d --rdzv-endpoint=localhost:0", "--master-addr=127.0.0.1"],
)
def test_a_torchrun_command_for_one_machine_stays_on_it(box, flags):
    assert box.run(*flags.split(), box.write("w.py", PLACE), env=SERVICES["SkyPilot"](1)).out == "0 1\n"


def test_a_torchrun_command_with_its_own_count_and_ranks_keeps_them(box, hosts):
    flags = ["--nnodes=2", "--master-addr=10.1.0.2", box.write("w.py", PLACE)]
    nodes = [box.start(f"--node-rank={n - 1}", *flags, on=hosts[n], env=SERVICES["SkyPilot"](n)) for n in (1, 2)]
    assert [node.ends_with(0).out for node in nodes] == ["0 2\n", "1 2\n"]


def test_a_worker_that_starts_a_launcher_does_not_join_its_own_job(box):
    env = SERVICES["AzureML"](1) | {"TORCHELASTIC_RUN_ID": "outer"}
    assert box.run("--strict", box.write("w.py", PLACE), env=env).out == "0 1\n"


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0}, "OMPI_COMM_WORLD_SIZE is 2"),
        ({"PBS_NODEFILE": "two", "PBS_NODENUM": 0}, "--hostfile $PBS_NODEFILE"),
        ({"PBS_NODENUM": 1}, "PBS_NODENUM is 1"),
        ({"LSB_DJOB_HOSTFILE": "two"}, "--hostfile $LSB_DJOB_HOSTFILE"),
        ({"LSB_MCPU_HOSTS": "a 4 b 4", "LSF_PM_TASKID": 1}, "LSF gave this job several hosts"),
        ({"SKYPILOT_NUM_NODES": 2, "SKYPILOT_NODE_RANK": 0}, "SKYPILOT_NUM_NODES is 2"),
        ({"SM_HOSTS": '["algo-1","algo-2"]'}, "SM_HOSTS is"),
        (POD | {"LWS_GROUP_SIZE": 2}, "LWS_GROUP_SIZE is 2"),
    ],
)
def test_where_no_job_can_be_made_each_process_says_why(box, env, named):
    box.write("two", "a\na\nb\nb\n")
    assert named in box.run("--nodes=2", "--no-python", "true", env=env, status=2).err
    assert named in box.run("--report=r.json", "--no-python", "true", env=env).err
    assert alarms(box.read_json("r.json")) == ["launcher.runs_alone"]
    box.run("--standalone", "--strict", "--no-python", "true", env=env)


def test_under_ray_the_nodes_are_not_quietly_run_on_the_head(box):
    assert "Ray runs" in box.run("--nodes=2", "--no-python", "true", env={"RAY_ADDRESS": "auto"}, status=2).err


@pytest.mark.parametrize(
    "env",
    [
        {"PBS_NODEFILE": "one", "PBS_NODENUM": 0},
        {"SKYPILOT_NUM_NODES": 1, "SKYPILOT_NODE_RANK": 0, "SKYPILOT_NODE_IPS": "127.0.0.1"},
        {"SM_HOSTS": "[1", "CLUSTER_SPEC": '{"cluster": {"workerpool0": [7]}, "task": []}'},
        {"MASTER_ADDR": "localhost", "WORLD_SIZE": 2, "RANK": 0, "NODE_RANK": 0},
    ],
)
def test_one_machine_or_a_variable_that_makes_no_sense_is_no_cluster(box, env):
    box.write("one", "a\na\n")
    for flags in ([], ["--nodes=2"]):
        box.run(*flags, "--strict", "--no-python", "true", env=env)


def test_a_pod_of_an_indexed_job_without_a_count_notes_that_it_runs_alone(box, lab):
    host = lab.host("sweep-0", "10.1.0.1 sweep-0.sweep.team.svc")
    box.run("--report=r.json", "--no-python", "true", on=host, env=POD | {"JOB_COMPLETION_INDEX": 0})
    report = box.read_json("r.json")
    assert finding_ids(report, "note") == ["launcher.runs_alone"]
    assert "Indexed Job" in message(report, "launcher.runs_alone")


@pytest.mark.parametrize("flags", [["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"], ["--nodes=2"]])
def test_a_replica_of_torchft_can_be_reached_from_another_machine(box, hosts, flags):
    body = DUMP_ENV.replace("\n    ", "\n") + "ready(); wait_for('go')"
    job = box.start(*flags, box.script(body), on=hosts[0], env={"TORCHFT_LIGHTHOUSE": "http://algo-3:29510"})
    box.pid("rank0")
    env = box.worker_env(0)
    assert env["MASTER_ADDR"] == "10.1.0.1"
    assert not {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES", "NCCL_NET"} & set(env)
    connect = f"import socket; socket.create_connection(('10.1.0.1', {env['MASTER_PORT']}), 10)"
    box.spawn([*hosts[1], "python", "-c", connect]).ends_with(0)
    box.write("go", "")
    job.ends_with(0)
    box.run(*flags, box.write("w.py", DUMP_ENV), on=hosts[0])
    assert box.worker_env(0)["MASTER_ADDR"] == "127.0.0.1"
