"""Ranks by topology, on simulated racks whose hosts' names say nothing of them."""

import signal

import pytest

from clusters import start_slurm
from harness import BINARY, DUMP_ENV, alarms, message, on_standins
from hosts import JOB
from jobs import WORKER, finish
from machines import give_gpus

RACKS = "abcbac"


def in_slurm(rack):
    return {"SLURM_TOPOLOGY_ADDR": f"core.{rack}.node", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node"}


def start_nodes(box, lab, racks, *flags, tell=lambda rack: {"GPULAUNCH_TOPOLOGY": f"core/{rack}"}, each=lambda n: []):
    hosts = lab.hosts(*(f"n{n}" for n in range(len(racks))))
    return [
        box.start(
            *JOB, f"--report=r{n}.json", *each(n), *flags, on=host, env={"RACK": racks[n], "N": n} | tell(racks[n])
        )
        for n, host in enumerate(hosts)
    ]


def ring(box, nodes, size, name="RACK"):
    for node in nodes:
        node.ends_with(0)
    return "".join(box.worker_env(rank)[name] for rank in range(size))


@pytest.mark.parametrize("source", ["variable", "slurm", "file", pytest.param("nvml", marks=on_standins)])
def test_the_ring_crosses_between_racks_the_least_number_of_times(box, lab, source):
    table = "\ufeff# racks\r\n\r\nN[0,4]\tcore/a\r\nn1,n3 core/B\r\nn2.example.org core/c\r\nn5 core.c # last\r\n"
    (box.directory / "racks").write_bytes(table.encode())
    if source == "nvml":
        give_gpus(box, 1)
    tell = {
        "variable": lambda rack: {"GPULAUNCH_TOPOLOGY": f"core/{rack}"},
        "slurm": in_slurm,
        "file": lambda rack: {"GPULAUNCH_TOPOLOGY_FILE": "racks"},
        # Two cliques of one cluster are two domains.
        "nvml": lambda rack: {"STANDIN_RACK": 1 + (rack == "c"), "STANDIN_CLIQUE": int(rack == "b")},
    }[source]
    nodes = start_nodes(box, lab, RACKS, "--nodes=6", "--check=off", box.write("w.py", DUMP_ENV), tell=tell)
    assert (ring(box, nodes, 6), ring(box, nodes, 6, "N")) == ("aabbcc", "041325")
    assert "3 times, which is the least" in message(box.read_json("r0.json"), "launcher.ring_crossings")


@pytest.mark.parametrize("fixed_by", ["flag", "scheduler", "off"])
def test_ranks_that_were_fixed_stay(box, lab, fixed_by):
    def tell(rack):
        sky = {"SKYPILOT_NUM_NODES": 4, "SKYPILOT_NODE_RANK": next(ranks), "SKYPILOT_NODE_IPS": "10.1.0.1"}
        return in_slurm(rack) | (sky if fixed_by == "scheduler" else {})

    def each(n):
        return {"flag": [f"--node-rank={n}"], "off": ["--topology=off"]}.get(fixed_by, [])

    ranks = iter(range(4))
    nodes = start_nodes(box, lab, "abab", "--nodes=4", box.write("w.py", DUMP_ENV), tell=tell, each=each)
    assert ring(box, nodes, 4, "N") == "0123"
    assert alarms(box.read_json("r0.json")) == []


def test_a_spare_of_the_lost_nodes_rack_takes_its_place(box, lab):
    nodes = start_nodes(box, lab, "ababab", "--nodes=4", "--spares=2", "--max-restarts=1", box.script(WORKER))
    box.pid("0.3")
    nodes[1].wait_for("attempt 0 rank 2")
    nodes.pop(1).send(signal.SIGKILL)
    box.pid("1.2")
    assert finish(box, *nodes)[-2:] == [[], ["attempt 1 rank 2 of 4"]]


def test_segments_take_whole_groups_and_leave_the_rest_as_spares(box, lab):
    flags = ["--nodes=4", "--spares=2", "--segment=2", box.write("w.py", DUMP_ENV)]
    assert ring(box, start_nodes(box, lab, "cabaab", *flags), 4) == "aabb"


def test_nodes_that_make_too_few_segments_are_counted_by_rack(box, lab):
    for node in start_nodes(box, lab, "abaa", "--nodes=4", "--segment=2", "--join-timeout=15", box.write("w.py", "")):
        assert "whole segments of 2 make only 2 of the 4 needed: 3 in core/a, 1 in core/b" in node.ends_with(75).err


def test_segments_without_a_topology_get_a_warning(box):
    assert "launcher.topology_unknown" in box.run("--nodes=2", "--segment=2", "--no-python", "true").err
    assert "warning" not in box.run("--nodes=2", "--segment=2", "--topology=a", "--no-python", "true").err


@pytest.mark.parametrize(
    ("content", "status", "expected"),
    [
        (b"elsewhere a/b\n", 0, "has no line for"),
        (b"a/b\nc/d\n", 2, "racks:1: a line has hosts and their path"),
        (b"HOST a\nHOST b\n", 2, "racks:2: an earlier line has"),
        ("a/b".encode("utf-16"), 2, "Save it as UTF-8"),
    ],
)
def test_a_topology_file_that_cannot_serve_is_named(box, lab, content, status, expected):
    (box.directory / "racks").write_bytes(content)
    assert expected in box.run("--topology-file=racks", "--no-python", "true", status=status, on=lab.host("host")).err


@pytest.mark.slow
def test_a_real_slurms_switches(box, lab):
    switches = "SwitchName=left Nodes=n1,n3\nSwitchName=right Nodes=n2\nSwitchName=top Switches=left,right"
    box.write("slurm/topology.conf", switches)
    login = start_slurm(box, lab, more="TopologyPlugin=topology/tree\n")
    box.spawn([*login, "srun", "-N3", BINARY, box.write("w.py", DUMP_ENV)]).ends_with(0)
    assert [box.worker_env(rank)["SLURMD_NODENAME"] for rank in range(3)] == ["n1", "n3", "n2"]
    assert [box.worker_env(rank)["SLURM_PROCID"] for rank in range(3)] == ["0", "1", "2"]
