"""How nodes find each other, and how those that do not belong are turned away."""

import re
import signal
import socket
import struct
import subprocess
import sys

import pytest

from harness import DUMP_ENV, free_port, wait_until

SLEEP = "ready(); wait_for('go')"
CONNECT = (
    DUMP_ENV
    + """
    import socket
    socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=20).close()
"""
)
NAME_AND_RANK = ["--no-python", "sh", "-c", "echo $(hostname) $RANK"]


def all_end(nodes, status=0):
    return [node.ends_with(status) for node in nodes]


def listening(port):
    lines = subprocess.run(["ss", "-Hltn", f"sport = {port}"], capture_output=True, text=True, check=True).stdout
    return [line.split()[3] for line in lines.splitlines()]


def test_nodes_join_in_any_order_and_say_who_is_missing(box):
    port, worker = free_port(), box.write("w.py", DUMP_ENV)
    last = box.static_node(2, 3, port, worker).wait_for(f"waiting for node rank 0 to listen at 127.0.0.1:{port}")
    first = box.static_node(0, 3, port, worker)
    for node in (first, last):
        node.wait_for("2 of 3 nodes are here").wait_for("Missing: node rank 1")
    all_end([box.static_node(1, 3, port, worker), first, last])
    assert [box.worker_env(rank)["GROUP_RANK"] for rank in range(3)] == ["0", "1", "2"]


def test_a_job_that_never_forms_ends_with_who_was_missing(box):
    port = free_port()
    nodes = [box.static_node(rank, 3, port, "--join-timeout=4", "--no-python", "true") for rank in (0, 2)]
    for node in all_end(nodes, 75):
        assert "the job did not form within 4 s. 2 of 3 nodes are here" in node.err
    alone = box.static_node(1, 2, free_port(), "--rdzv-conf=timeout=0.5", "--no-python", "true").ends_with(75)
    assert "connection refused" in alone.err


def test_a_node_that_is_too_slow_to_join_says_so(box):
    python = box.write("slow/python", f'#!/bin/sh\nsleep 2; exec {sys.executable} "$@"')
    node = box.static_node(0, 2, free_port(), "--join-timeout=1", box.write("w.py", ""), env={"PYTHON_EXEC": python})
    assert re.search(r"devices and software took [\d.]+ s, which is all of --join-timeout", node.ends_with(75).err)


def test_the_wait_for_a_late_endpoint_is_not_cut_short_by_read_timeout(box):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    early = box.start(*flags, "--rdzv-conf=read_timeout=1,is_host=0", "--no-python", "true").wait_for("waiting for")
    all_end([box.start(*flags, "--no-python", "true"), early])


@pytest.mark.parametrize(("endpoint", "address"), [("[fd00:1::1]:29400", "fd00:1::1"), ("fd00:1::1", "fd00:1::1")])
def test_ipv6_only_hosts(box, lab, endpoint, address):
    hosts = lab.hosts("a", "b", address="fd00:1::{}/64")
    all_end([box.start("--nnodes=2", "--rdzv-endpoint", endpoint, box.write("w.py", CONNECT), on=h) for h in hosts])
    for rank in (0, 1):
        assert box.worker_env(rank)["MASTER_ADDR"] == address
        assert box.worker_env(rank)["GLOO_SOCKET_IFNAME"] == "eth0"


def test_workers_get_the_address_that_worked_and_no_host_name(box, lab):
    """No name resolves on another host, each host's own resolves to 127.0.1.1, and one network leads nowhere."""
    hosts = [lab.host("a"), lab.host("b")]
    for number, host in enumerate(hosts):
        lab.plug(host, f"island{number}", "eth0", f"10.9.{number}.1/24")
    lab.wire(hosts, "eth1", "10.2.0.{}/24")
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.2.0.1"]
    all_end([box.start(*flags, box.write("w.py", CONNECT), on=host) for host in hosts])
    assert [box.worker_env(rank)["MASTER_ADDR"] for rank in (0, 1)] == ["10.2.0.1"] * 2


@pytest.mark.parametrize("named_on_first", ["first", "localhost"])
def test_a_name_with_a_dead_ipv6_address_that_means_loopback_on_its_own_host(box, lab, named_on_first):
    hosts = [lab.host("first"), lab.host("second", etc_hosts="fd00:9::1 first\n10.1.0.1 first")]
    lab.wire(hosts, "eth0", "10.1.0.{}/24")
    nodes = [
        box.start(
            "--nnodes=2", f"--node-rank={rank}", f"--master-addr={name}", box.write("w.py", CONNECT), on=hosts[rank]
        )
        for rank, name in enumerate([named_on_first, "first"])
    ]
    all_end(nodes)
    assert [box.worker_env(rank)["MASTER_ADDR"] for rank in (0, 1)] == ["10.1.0.1"] * 2


def test_a_name_that_resolves_only_later_is_waited_for(box, lab):
    hosts = lab.hosts("a", "b")
    nodes = [box.start("--nnodes=2", "--rdzv-endpoint=leader", "--no-python", "true", on=host) for host in hosts]
    for node in nodes:
        node.wait_for("the name does not resolve")
    for host in hosts:
        host.sh("echo 10.1.0.2 leader >>/etc/hosts")
    all_end(nodes)


@pytest.mark.parametrize(("local_addr", "status"), [("10.2.0.1", 0), ("10.3.0.1", 69)])
def test_local_addr_overrides_the_master_address_once_it_is_proved(box, lab, local_addr, status):
    hosts = lab.hosts("a", "b")
    lab.wire(hosts, "eth1", "10.2.0.{}/24")
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.1.0.1"]
    worker = box.write("w.py", CONNECT)
    nodes = [box.start(*flags, "--local-addr", local_addr, worker, on=hosts[0]), box.start(*flags, worker, on=hosts[1])]
    all_end(nodes, status)
    if status == 0:
        assert box.worker_env(1)["MASTER_ADDR"] == local_addr
    else:
        assert "launcher.master_unreachable" in nodes[0].err


@pytest.mark.parametrize(
    ("node_ranks", "expected"),
    [
        ([None] * 4, {"node70": 0, "node7": 1, "node8": 2, "node66": 3}),
        ([3, 1, 0, 2], {"node70": 3, "node66": 1, "node8": 0, "node7": 2}),
        ([0] * 4, {"node70": 0, "node7": 1, "node8": 2, "node66": 3}),
    ],
)
def test_ranks_follow_node_rank_or_else_the_endpoint_and_natural_order(box, lab, node_ranks, expected):
    hosts = lab.hosts("node70", "node66", "node8", "node7")
    flags = ["--nnodes=4", "--rdzv-backend=c10d", "--rdzv-endpoint=10.1.0.1"]
    nodes = [
        box.start(*flags, *NAME_AND_RANK, on=host, env={"PET_NODE_RANK": rank})
        for host, rank in zip(hosts, node_ranks, strict=True)
    ]
    assert {node.out.split()[0]: int(node.out.split()[1]) for node in all_end(nodes)} == expected


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--node-rank=1"], "duplicate node rank: 1 is already taken"),
        (["--node-rank=0"], "duplicate node rank: 0 is already taken"),
        (["--nnodes=4"], "the job's node count is 3 and this node's is 4"),
        (["--rdzv-id=other"], "its run id is 'none' and this node's is 'other'"),
        (["--exec"], "the other nodes were started for 'run'"),
    ],
)
def test_a_node_that_does_not_fit_is_refused_and_the_job_is_unharmed(box, flags, reason):
    port = free_port()
    nodes = [box.static_node(rank, 3, port, "--no-python", "true") for rank in (0, 1)]
    nodes[0].wait_for("2 of 3")
    assert reason in box.static_node(2, 3, port, *flags, "--no-python", "true").ends_with(75).err
    all_end([*nodes, box.static_node(2, 3, port, "--no-python", "true")])


@pytest.mark.parametrize("variable", ["SLURM_PROCID", "JOB_COMPLETION_INDEX"])
def test_a_schedulers_order_comes_before_the_endpoint_and_the_names(box, lab, variable):
    flags = ["--nnodes=3", "--rdzv-endpoint=10.1.0.1", *NAME_AND_RANK]
    nodes = [
        box.start(*flags, on=host, env={variable: 2 - index}) for index, host in enumerate(lab.hosts("a", "b", "c"))
    ]
    assert [node.out for node in all_end(nodes)] == ["a 2\n", "b 1\n", "c 0\n"]


def test_a_second_rank_zero_on_another_host_is_refused(box, lab):
    a, b = lab.hosts("a", "b")
    flags = ["--nnodes=2", "--master-addr=10.1.0.1"]
    first = box.start(*flags, "--no-python", "true", on=a).wait_for("1 of 2")
    assert "0 is already taken by a" in box.run(*flags, "--no-python", "true", on=b, status=75).err
    all_end([box.start(*flags, "--node-rank=1", "--no-python", "true", on=b), first])


def test_a_node_that_leaves_before_the_start_can_come_back(box):
    port = free_port()
    first, second = (box.static_node(rank, 3, port, "--no-python", "true") for rank in (0, 1))
    second.wait_for("2 of 3").send(signal.SIGINT)
    second.ends_with(130)
    all_end([first, *(box.static_node(rank, 3, port, "--no-python", "true") for rank in (1, 2))])


def test_a_running_job_is_never_joined_by_the_next(box):
    port = free_port()
    nodes = [box.static_node(rank, 2, port, box.script(SLEEP)) for rank in (0, 1)]
    box.pid("rank1")
    late = box.start("--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{port}", "--no-python", "true")
    assert "has already started" in late.ends_with(75).err
    box.write("go", "")
    all_end(nodes)


def test_another_protocol_version_is_named_on_both_sides(box):
    port = free_port()
    first = box.static_node(0, 2, port, "--no-python", "true").wait_for("1 of 2")
    with socket.create_connection(("127.0.0.1", port)) as newer:
        newer.sendall(b"GPUL" + struct.pack(">I", 99))
        assert newer.recv(8) == b"GPUL" + struct.pack(">I", 1)
    first.wait_for("it speaks protocol 99")
    all_end([box.static_node(1, 2, port, "--no-python", "true"), first])

    with socket.create_server(("127.0.0.1", 0)) as server:
        node = box.static_node(1, 2, server.getsockname()[1], "--no-python", "true")
        with server.accept()[0] as connection:
            connection.sendall(b"GPUL" + struct.pack(">I", 99))
            assert "protocol version 99 and this gpulaunch speaks 1" in node.ends_with(75).err


@pytest.mark.parametrize(
    "flags",
    ["--master-port={}", "--nnodes=2 --master-port={}", "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:{}"],
)
def test_a_busy_port_is_named(box, flags):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert (
            f"port {port} is already in use"
            in box.run(*flags.format(port).split(), "--no-python", "true", status=75).err
        )


def test_two_jobs_on_one_machine_do_not_collide_and_listen_on_loopback_only(box):
    jobs = [
        box.start(
            "--nodes=2",
            box.script(f"ready('{name}%d' % rank, os.environ['MASTER_PORT']); wait_for('go')", f"{name}.py"),
        )
        for name in "ab"
    ]
    ports = [box.pid("a1"), box.pid("b1")]
    assert [listening(port) for port in ports] == [[f"127.0.0.1:{port}"] for port in ports]
    box.write("go", "")
    all_end(jobs)


def test_separately_started_nodes_on_one_machine_end_up_on_loopback_only(box):
    port = free_port()
    nodes = [box.static_node(rank, 2, port, box.script(SLEEP)) for rank in (0, 1)]
    box.pid("rank0")
    assert listening(port) == [f"127.0.0.1:{port}"]
    box.write("go", "")
    all_end(nodes)


@pytest.mark.parametrize(("roles", "warned"), [(["a", "a"], True), (["a", "b"], False)])
def test_different_scripts_under_one_role_get_a_warning(box, roles, warned):
    port = free_port()
    nodes = [box.static_node(rank, 2, port, "--role", roles[rank], box.write(f"job{rank}.py", "")) for rank in (0, 1)]
    for node in all_end(nodes):
        assert ("launcher.scripts_differ" in node.err) == warned


def test_a_range_starts_with_those_who_came_after_the_last_call(box):
    flags = ["--nnodes=2:4", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"]
    all_end([box.start(*flags, "--rdzv-conf=last_call_timeout=0.2", box.write("w.py", DUMP_ENV)) for _ in range(2)])
    assert box.worker_env(1)["WORLD_SIZE"] == "2"


def test_a_missing_script_on_one_node_ends_every_node_with_127(box):
    port = free_port()
    nodes = [
        box.static_node(0, 2, port, box.write("w.py", "open('ran', 'w')")),
        box.static_node(1, 2, port, "gone/w.py"),
    ]
    for node in all_end(nodes, 127):
        assert "the script gone/w.py was not found" in node.err
    assert not box.exists("ran")


def test_junk_on_the_port_does_not_disturb_a_waiting_job(box):
    port = free_port()
    first = box.static_node(0, 2, port, "--no-python", "true")
    wait_until(lambda: listening(port))
    greeting = b"GPUL" + struct.pack(">I", 1)
    bodies = [b"[" * 100_000, b'{"type": "verdict"}', b'{"type": "join", "workers": "many"}', b"\xff\xfe"]
    for junk in [
        b"GET / HTTP/1.1\r\n\r\n",
        greeting + b"\xff" * 4,
        *(greeting + struct.pack(">I", len(b)) + b for b in bodies),
    ]:
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(junk)
    with socket.create_connection(("127.0.0.1", port)):
        all_end([box.static_node(1, 2, port, "--no-python", "true"), first])
