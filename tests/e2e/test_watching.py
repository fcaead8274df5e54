"""gpulaunch status, /healthz and /metrics; and the token, which guards the first."""

import http.client
import socket
import threading

import pytest

from harness import free_port
from jobs import WORKER, finish, start_server

TOKEN = {"GPULAUNCH_TOKEN": "0123456789abcdef"}


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path)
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
        assert reason in box.run("status", f"--rdzv-endpoint=127.0.0.1:{port}", env=env, status=75).err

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
