"""Nodes that find each other through a file, or through a real etcd."""

import fcntl
import json
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from clusters import require, start_etcd
from harness import DUMP_ENV, TRAIN, free_port
from jobs import WORKER, finish, frozen

FILE = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=store", "--rdzv-id=job"]
TRUE = ["--no-python", "true"]


def through(etcd, backend="etcd", conf=""):
    return [
        f"--rdzv-backend={backend}",
        f"--rdzv-endpoint={etcd.endpoint}",
        "--rdzv-id=a job/1?",
        f"--rdzv-conf={conf}",
    ]


def run_two(box, *flags, status=0):
    return [node.ends_with(status) for node in [box.start("--nnodes=2", *flags) for _ in range(2)]]


def ask_etcd(etcd, path, body=None, method=None):
    request = urllib.request.Request(f"http://{etcd.endpoint}{path}", body and json.dumps(body).encode(), method=method)
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request) as reply:
        return reply.read().decode()


def test_hosts_that_start_together_train_through_a_file(box, lab):
    hosts = lab.hosts("a", "b", "c")
    # Every host has the same one, and it leads to no other.
    for host in hosts:
        host.sh("ip link add docker0 up type veth peer name inside; ip link set inside up")
        host.sh("ip address add 172.17.0.1/16 dev docker0")
    nodes = [box.start("--nnodes=3", *FILE, TRAIN, "--steps=3", on=host) for host in hosts]
    assert "with 3 workers on cpu over gloo" in "".join(node.ends_with(0).out for node in nodes)


def test_one_file_serves_jobs_side_by_side_and_in_turn_and_torch_can_still_use_it(box):
    store = "import torch.distributed as d; s = d.FileStore('store'); s.set('k', 'v'); print(s.get('k'))"
    box.spawn([sys.executable, "-c", store]).ends_with(0)
    for _ in range(3):
        nodes = [box.start("--nnodes=2", *FILE, f"--rdzv-id={name}", *TRUE) for name in "abab"]
        assert all("waiting for the server" not in node.ends_with(0).err for node in nodes)
    assert box.spawn([sys.executable, "-c", store]).ends_with(0).out == "b'v'\n"


def test_a_late_node_finds_a_running_job_and_a_killed_host_that_comes_back_picks_it_up(box):
    flags = [
        "--nnodes=1:2",
        *FILE,
        "--rdzv-conf=store_type=file,last_call_timeout=0",
        "--max-restarts=2",
        box.script(WORKER),
    ]
    first = box.start(*flags).wait_for("attempt 0 rank 0 of 1")
    second = box.start(*flags).wait_for("attempt 1 rank 1 of 2")
    assert box.run("status", "--json", *FILE).json["jobs"][0]["attempt"] == 1
    first.send(signal.SIGKILL)
    second.wait_for("to come back")
    # Without a last call, it could start a job of its own before the other has found it.
    again = box.start("--nnodes=1:2", *FILE, *flags[-2:])
    second.wait_for("attempt 2")
    finish(box, again, second)


def test_the_entry_of_a_killed_job_is_taken_over_and_that_of_one_behind_a_firewall_is_not(box, lab):
    old, *new = hosts = lab.hosts("old", "b", "c", "living", "cut-off")
    killed = box.start("--nnodes=2", *FILE, *TRUE, on=old).wait_for("1 of 2 nodes are here")
    killed.send(signal.SIGKILL)
    other = [
        *FILE,
        "--rdzv-id=other",
        "--rdzv-conf=store_type=file,last_call_timeout=0",
        "--nnodes=1:2",
        box.script(WORKER),
    ]
    living = box.start(*other, on=hosts[3]).wait_for("attempt 0")
    hosts[3].drop("ip saddr 10.1.0.5")
    late = box.start("--join-timeout=25", *other, on=hosts[4])
    for node in [box.start("--nnodes=2", *FILE, *TRUE, on=host) for host in new[:2]]:
        node.ends_with(0)
    assert "cannot reach the server at living:" in late.ends_with(75).err
    assert finish(box, living) == [["attempt 0 rank 0 of 1"]]


@pytest.mark.slow
def test_a_host_that_was_replaced_while_it_was_frozen_stops(box, lab):
    hosts = lab.hosts("a", "b")
    first = box.start("--nnodes=2", *FILE, *TRUE, on=hosts[0]).wait_for("1 of 2 nodes are here")
    with frozen(first):
        box.start("--nnodes=2", *FILE, *TRUE, on=hosts[1]).wait_for("1 of 2 nodes are here: b")
    assert "b could not reach this node, and now serves a job of this name" in first.ends_with(75).err


def test_a_file_that_cannot_serve_is_named_and_left_whole(box):
    notes = box.write("store", "my notes")
    assert "the file store: it holds something else" in box.run("--nnodes=2", *FILE, *TRUE, status=75).err
    assert notes.read_text() == "my notes"
    missing = box.run("--nnodes=2", *FILE, "--rdzv-endpoint=gone/store", *TRUE, status=75)
    assert "the file gone/store: cannot open it: No such file" in missing.err
    with notes.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "it is locked" in box.run("--nnodes=2", *FILE, "--join-timeout=1", *TRUE, status=75).err


@pytest.mark.parametrize("state", ["down", "silent", "another server"])
def test_an_etcd_that_does_not_answer_is_named(box, state):
    port = free_port()
    with socket.socket() as silent:
        if state == "silent":
            silent.bind(("127.0.0.1", port))
            silent.listen()
        if state == "another server":
            box.spawn([sys.executable, "-um", "http.server", "-b", "127.0.0.1", port]).wait_for("Serving")
        flags = ["--nnodes=2", "--rdzv-backend=etcd", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=timeout=2"]
        said = box.run(*flags, *TRUE, status=75).err
    assert f"etcd at 127.0.0.1:{port}" in said
    assert {"down": "connection refused", "silent": "no answer", "another server": "HTTP 501"}[state] in said


def test_a_job_of_one_node_needs_no_backend(box):
    box.run(
        "--rdzv-backend=etcd", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=7", box.write("w.py", DUMP_ENV)
    )
    assert box.worker_env(0)["TORCHELASTIC_RUN_ID"] == "7"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["etcd", "etcd-v2"])
def test_two_hosts_train_through_etcd(box, lab, backend):
    home, *hosts = lab.hosts("etcd", "a", "b")
    etcd = start_etcd(box, "--enable-v2", on=home, address="10.1.0.1", port=2379)
    etcd.endpoint = "10.1.0.1"
    nodes = [box.start("--nnodes=2", *through(etcd, backend), TRAIN, "--steps=3", on=host) for host in hosts]
    assert "with 2 workers on cpu over gloo" in "".join(node.ends_with(0).out for node in nodes)


@pytest.mark.slow
@pytest.mark.parametrize("has_v2", [True, False])
def test_of_many_nodes_one_hosts_and_nothing_stays_in_etcd(box, has_v2):
    etcd = start_etcd(box, f"--enable-v2={has_v2}")

    def keys():
        if has_v2:
            return ask_etcd(etcd, "/v2/keys/?recursive=true").count("/our/jobs/gpulaunch_")
        return int(json.loads(ask_etcd(etcd, "/v3/kv/range", {"key": "Lw==", "range_end": "MA=="})).get("count", 0))

    for _ in range(2):
        (box.directory / "go").unlink(missing_ok=True)
        nodes = [
            box.start("--nnodes=8", *through(etcd, conf="etcd_prefix=our/jobs"), box.script(WORKER)) for _ in range(8)
        ]
        nodes[0].wait_for("of 8")
        assert keys() == 1
        assert sorted(lines[0] for lines in finish(box, *nodes)) == [f"attempt 0 rank {rank} of 8" for rank in range(8)]
        assert keys() == 0


@pytest.mark.slow
def test_a_job_waits_for_etcd_to_come_and_outlives_it(box):
    port = free_port()
    flags = ["--nnodes=2", "--rdzv-backend=etcd-v2", f"--rdzv-endpoint=localhost:{port}", "--max-restarts=1"]
    worker = box.script(WORKER.replace('"go"', '"go" if attempt == "1" else "fail"') + 'sys.exit(attempt == "0")')
    nodes = [box.start(*flags, worker).wait_for(f"waiting for etcd at localhost:{port}") for _ in range(2)]
    etcd = start_etcd(box, port=port)
    box.pid("0.1")
    etcd.send(signal.SIGKILL)
    box.write("fail", "")
    box.pid("1.1")
    finish(box, *nodes)


@pytest.mark.slow
@pytest.mark.parametrize("has_v2", [True, False])
def test_an_etcd_that_wants_a_password_is_named_at_once(box, has_v2):
    etcd = start_etcd(box, f"--enable-v2={has_v2}")
    if has_v2:
        ask_etcd(etcd, "/v2/auth/users/root", {"user": "root", "password": "secret"}, "PUT")
        ask_etcd(etcd, "/v2/auth/roles/guest", {"role": "guest"}, "PUT")
        ask_etcd(etcd, "/v2/auth/enable", method="PUT")
    else:
        ask_etcd(etcd, "/v3/auth/user/add", {"name": "root", "password": "secret"})
        ask_etcd(etcd, "/v3/auth/user/grant", {"user": "root", "role": "root"})
        ask_etcd(etcd, "/v3/auth/enable", {"": 0})
    said = box.run("--nnodes=2", *through(etcd), *TRUE, status=75).err
    assert f"cannot meet through etcd at {etcd.endpoint}: HTTP 4" in said


@pytest.mark.slow
def test_etcd_over_tls_with_the_users_certificates(box):
    require("openssl")
    for name in ("server", "client"):
        command = f"req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.crt -subj /CN={name}".split()
        command += ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(["openssl", *command], cwd=box.directory, check=True, capture_output=True)
    tls = ["--cert-file=server.crt", "--key-file=server.key", "--client-cert-auth", "--trusted-ca-file=client.crt"]
    etcd = start_etcd(box, "--enable-v2", *tls, scheme="https")
    run_two(box, *through(etcd, "etcd", "protocol=https,cacert=server.crt,cert=client.crt,key=client.key"), *TRUE)
    v2 = "protocol=HTTPS,ca_cert=server.crt,ssl_cert=client.crt,ssl_cert_key=client.key"
    run_two(box, *through(etcd, "etcd-v2", v2), *TRUE)
    for conf, expected in [
        ("protocol=https", "certificate verify failed"),
        ("protocol=https,cacert=server.crt,timeout=3", f"etcd at {etcd.endpoint}"),
        ("protocol=https,cacert=gone.crt", "cannot load gone.crt"),
        ("timeout=2", "protocol=https"),
    ]:
        assert expected in box.run("--nnodes=2", *through(etcd, conf=conf), *TRUE, status=75).err
