"""Nodes of other jobs, and of other releases, at a job's endpoint."""

import json
import socket
import struct

import pytest

from harness import free_port
from jobs import WORKER, finish, start_server


@pytest.fixture
def flags():
    return ["--nnodes=2", "--max-restarts=3", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]


def running_job(box, *words):
    nodes = [box.start(*words), box.start(*words)]
    box.pid("0.0"), box.pid("0.1")
    return nodes


@pytest.mark.parametrize("other", [["--no-python", "touch", "ran"], ["worker.py", "--rate=2"]])
def test_another_command_is_refused_where_the_job_has_no_name(box, flags, other):
    box.script(WORKER)
    nodes = running_job(box, *flags, "worker.py", "--rate=1")
    assert "runs a different command" in box.run(*flags, *other, status=75).err
    assert not box.exists("ran")
    finish(box, *nodes)


@pytest.mark.parametrize(("name", "argument"), [([], "--rate=1"), (["--rdzv-id=mine"], "--rate=2")])
def test_the_same_command_or_name_makes_a_spare_which_says_that_it_never_ran(box, flags, name, argument):
    box.script(WORKER)
    nodes = running_job(box, *flags, *name, "worker.py", "--rate=1")
    spare = box.start(*flags, *name, "worker.py", argument).wait_for("waits as a spare")
    finish(box, *nodes, spare)
    assert ["never ran" in node.err for node in (*nodes, spare)] == [False, False, True]


def test_another_command_that_came_early_and_got_no_rank_does_not_succeed(box):
    flags = ["--nnodes=1", "--spares=1", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    first = box.start(*flags, "--rdzv-conf=is_host=1", box.script(WORKER))
    stranger = box.start(*flags, "--rdzv-conf=is_host=0", "--no-python", "touch", "ran")
    box.pid("0.0")
    finish(box, first)
    stranger.ends_with(75)
    assert not box.exists("ran")


@pytest.mark.parametrize("count", [["--nodes=1"], ["--nnodes=1"], []])
def test_a_job_of_one_node_joins_the_server_that_it_names(box, count):
    server = start_server(box)
    box.run(*count, *server.flags, "--rdzv-id=x", "--no-python", "true")
    server.wait_for("job x: ended")


def test_nodes_that_both_fail_to_take_a_free_port_try_again(box):
    """Bound and not listening, as each of two nodes finds the port when their listen calls collide."""
    with socket.socket() as blocker:
        blocker.bind(("127.0.0.1", 0))
        flags = ["--nodes=2", f"--rdzv-endpoint=127.0.0.1:{blocker.getsockname()[1]}", "--check=off", "--verbose"]
        nodes = [box.start(*flags, "--no-python", "true") for _ in range(2)]
        nodes[0].wait_for("is busy, and nothing listens")
    for node in nodes:
        node.ends_with(0)


def frame(value):
    body = json.dumps(value).encode()
    return struct.pack(">I", len(body)) + body


OPENING = b"GPUL" + struct.pack(">I", 1) + bytes(33)


def test_a_node_of_the_first_release_is_told_so(box):
    port = free_port()
    first = box.static_node(0, 2, port, "--no-python", "true").wait_for("1 of 2")
    terms = {"run_id": "none", "command": "run", "min_nodes": 2, "max_nodes": 2}
    with socket.create_connection(("127.0.0.1", port)) as older:
        older.sendall(OPENING + frame({"member": 1}) + frame({"type": "join", "terms": terms}))
        assert b"different releases" in older.makefile("rb").read()
    box.static_node(1, 2, port, "--no-python", "true").ends_with(0)
    first.ends_with(0)


def test_a_server_of_the_first_release_is_named(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        node = box.static_node(1, 2, server.getsockname()[1], "--no-python", "true")
        with server.accept()[0] as connection:
            connection.sendall(OPENING + frame({"run_id": "none", "standalone": False}))
            assert "different releases" in node.ends_with(75).err
