"""gpulaunch status, /healthz and /metrics, and the token that guards them."""

import hashlib
import http.client
import os
import pty
import socket
import threading

import pytest

from harness import free_port, wait_until
from jobs import MEETING, WORKER, finish, job_status, start_server

TOKEN = {"GPULAUNCH_TOKEN": "0123456789abcdef"}


def get(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_status_finds_the_users_job_on_this_machine(box):
    assert "No job of yours" in box.run("status", "--rdzv-id=mine").out
    job = box.start("--nodes=2", "--spares=1", "--nproc-per-node=2", "--rdzv-id=mine", box.script(WORKER))
    box.pid("0.3")
    lines = box.run("status").out.splitlines()
    assert lines[0] == "Job mine: running, attempt 0, 0 restarts"
    assert "[health.collective_skipped]" in lines[1]
    assert [line.split()[-2:] for line in lines[-3:]] == [["0-1", "running"], ["2-3", "running"], ["-", "spare"]]
    finish(box, job)


def test_status_and_metrics_give_each_ranks_figures_and_stacks_leave_the_job_alone(box):
    body = """
start(600)
for _ in range(7):
    dist.all_reduce(total)
if rank == 1:
    wait_for("go")
dist.all_reduce(total)
print(total[0].item())
"""
    port = free_port()
    job = box.start("--nodes=3", f"--metrics-port={port}", box.script(MEETING + body))
    box.pid("rank2")
    wait_until(lambda: [rank["state"] for rank in job_status(box)["ranks"]] == ["waiting", "running", "waiting"])
    wait_until(lambda: min(rank["idle_seconds"] for rank in job_status(box)["ranks"]) >= 5)
    ranks = job_status(box)["ranks"]
    assert [rank["pid"] for rank in ranks] == [box.pid(f"rank{rank}") for rank in range(3)]
    assert [rank["collectives"] for rank in ranks] == [8, 7, 8]
    assert all(50 << 20 < rank["memory_bytes"] < 5 << 30 for rank in ranks)
    text = box.run("status").out
    assert "Watched through the Python hook" in text
    assert text.count("waiting in all_reduce number 8") == 2

    samples = [line.split() for line in get(port, "/metrics")[1].splitlines() if 'rank="1"' in line]
    gauges = {name.split("{")[0].removeprefix("gpulaunch_rank_"): float(value) for name, value in samples}
    assert (gauges["pid"], gauges["collectives_total"], gauges["waiting"]) == (ranks[1]["pid"], 7, 0)
    assert gauges["idle_seconds"] > 0 < gauges["memory_bytes"]

    odd, others = box.run("status", "--stacks").out.split("\nrank 1 on ")[1].split("\nranks 0, 2")
    assert 'wait_for("go")' in odd or "in wait_for" in odd
    assert "dist.all_reduce(total)" in others
    assert sorted(alike["ranks"] for alike in job_status(box, "--stacks")["stacks"]) == [[0, 2], [1]]
    assert finish(box, job) == [["6561.0"] * 3]


def test_the_live_view_redraws_a_terminal_until_the_job_ends(box):
    job = box.start("--nodes=2", box.script(WORKER))
    box.pid("0.1")
    screen, terminal = pty.openpty()
    view = box.start("status", "--watch", stdout=terminal)
    shown = b""
    while shown.count(b"\033[H") < 2 or str(box.pid("0.1")).encode() not in shown:
        shown += os.read(screen, 65536)
    finish(box, job)
    view.ends_with(0)
    os.close(screen), os.close(terminal)


def test_the_token_guards_the_ranks_figures(box):
    port = free_port()
    job = box.start(f"--metrics-port={port}", box.script(WORKER), env=TOKEN)
    box.pid("0.0")
    token = TOKEN["GPULAUNCH_TOKEN"]
    for proof in (token, hashlib.sha256(token.encode()).hexdigest()):
        wait_until(lambda proof=proof: "rank_pid" in get(port, "/metrics", Authorization=f"Bearer {proof}")[1])
    for headers in ({}, {"Authorization": "Bearer fedcba9876543210"}, {"Authorization": ""}):
        answer = get(port, "/metrics", **headers)[1]
        assert ("gpulaunch_phase" in answer, "gpulaunch_rank_" in answer) == (True, False)
    finish(box, job)


@pytest.mark.parametrize("variable", ["GPULAUNCH_METRICS_PORT", "TORCHELASTIC_HEALTH_CHECK_PORT"])
def test_health_and_metrics_keep_text_as_text_and_outlast_junk(box, variable):
    port = free_port()
    job = box.start("--nodes=2", "--rdzv-id", 'a"b\\\n} 1', box.script(WORKER), env={variable: port})
    box.pid("0.0"), box.pid("0.1")
    for junk in (b"\xff" * 100, b"GET /" + b"x" * 20_000, b"POST / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(junk)
    with socket.create_connection(("127.0.0.1", port)):
        assert get(port, "/healthz") == (200, "ok\n")
    assert get(port, "/other")[0] == 404
    samples = [line for line in get(port, "/metrics")[1].splitlines() if not line.startswith("#")]
    assert all(line.startswith("gpulaunch_") for line in samples)
    assert any(line.startswith(r'gpulaunch_phase{job_id="a\"b\\') and line.endswith('"running"} 1') for line in samples)
    assert any(line.startswith("gpulaunch_world_size{") and line.endswith("} 2") for line in samples)
    finish(box, job)


def test_a_busy_metrics_port_does_not_stop_the_job(box):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert "cannot serve" in box.run("--metrics-port", other.getsockname()[1], "--no-python", "true").err


def test_a_standalone_server_has_metrics_too(box):
    port = free_port()
    server = start_server(box, None, f"--metrics-port=127.0.0.1:{port}")
    box.start(*server.flags, "--rdzv-id=j", "--nodes=2", "--no-python", "true").wait_for("1 of 2")
    assert 'gpulaunch_members{job_id="j",state="waiting"} 1\n' in get(port, "/metrics")[1]


class Tap:
    """Relays one connection to a port on loopback, and keeps what each side sent."""

    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.up, self.down = self.listener.getsockname()[1], bytearray(), bytearray()
        threading.Thread(target=self.relay, args=(port,), daemon=True).start()

    def relay(self, port):
        client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=self.copy, args=(server, client, self.down), daemon=True).start()
        self.copy(client, server, self.up)

    @staticmethod
    def copy(source, sink, record):
        try:
            while data := source.recv(65536):
                record += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass


def test_a_node_with_the_wrong_token_or_none_is_refused_and_learns_nothing(box):
    port = free_port()
    command = ["--rdzv-id=secret-name", "--no-python", "true"]
    first = box.static_node(0, 2, port, *command, env=TOKEN).wait_for("1 of 2")
    for env, reason in [
        ({"GPULAUNCH_TOKEN": "fedcba9876543210"}, "its token is not this node's"),
        ({}, "needs a token"),
    ]:
        tap = Tap(port)
        assert reason in box.static_node(1, 2, tap.port, *command, env=env).ends_with(75).err
        # The greeting, a flag, a nonce, and at most an empty frame.
        assert tap.down[41:] in (b"", bytes(4))
        for view in ([], ["--stacks"], ["--watch"]):
            assert reason in box.run("status", *view, f"--rdzv-endpoint=127.0.0.1:{port}", env=env, status=75).err

    tap = Tap(port)
    assert "secret-name" in box.run("status", f"--rdzv-endpoint=127.0.0.1:{tap.port}", env=TOKEN).out
    assert b"secret-name" not in tap.down
    assert TOKEN["GPULAUNCH_TOKEN"].encode() not in tap.up + tap.down
    with socket.create_connection(("127.0.0.1", port)) as replay, replay.makefile("rb") as answer:
        replay.sendall(tap.up)
        assert answer.read()[41:] == bytes(4)

    (box.directory / "token").write_bytes(b"\xef\xbb\xbf0123456789abcdef\r\n")
    box.static_node(1, 2, port, "--token-file=token", *command).ends_with(0)
    first.ends_with(0)


def test_a_node_with_a_token_does_not_join_a_job_without_one(box):
    server = start_server(box)
    assert "it has no token" in box.run(*server.flags, "--nodes=2", "--no-python", "true", env=TOKEN, status=75).err
    assert "at least 16" in box.run("--no-python", "true", env={"GPULAUNCH_TOKEN": "short"}, status=2).err


def test_a_connection_that_never_finishes_its_handshake_is_dropped(box):
    server = start_server(box)
    strangers = [socket.create_connection(("127.0.0.1", server.port), timeout=90) for _ in range(2)]
    strangers[1].sendall(b"GP")
    assert [stranger.recv(1) for stranger in strangers] == [b"", b""]
