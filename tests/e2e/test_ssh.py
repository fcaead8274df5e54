"""--hosts and --hostfile, through real ssh to real servers."""

import os
import signal
from pathlib import Path

import pytest

from clusters import start_ssh_servers
from harness import BINARY, DUMP_ENV, TRAIN, children, is_alive, parent_of, wait_until


@pytest.fixture
def client(box, lab):
    """node3 lacks the binary."""
    login, *servers = lab.hosts("login", "a", "b", "c")
    servers[2].sh(f"mount --bind /dev/null {BINARY}")
    start_ssh_servers(box, login, servers)
    return login


def ancestry(pid):
    while pid > 1:
        yield pid
        pid = parent_of(pid)


def test_training_on_three_hosts_of_which_one_gets_a_copy(box, client):
    job = box.run("--hosts=node[1-3]", TRAIN, "--steps=10", on=client)
    assert job.out.startswith("training from step 0 with 3 workers on cpu over gloo\n")
    assert job.err.count("health: TCP exchange around 3 nodes") == 1
    (copy,) = box.directory.glob("home*/.cache/gpulaunch/*/*")
    assert (copy.parents[3].name, copy.read_bytes()) == ("home3", BINARY.read_bytes())
    made = copy.stat().st_ino
    box.run("doctor", "--hosts=node3,node1", on=client)
    assert copy.stat().st_ino == made


def test_arguments_and_the_environment_arrive_byte_for_byte(box, client):
    words = ["", "a  b", "'\"`id`$(id)\\", "line\nbreak", "*", "!!", "-x", os.fsdecode(b"\xff\xfe"), "x" * 100_000]
    script = box.write(
        "w.py",
        "import os, sys\n"
        "print(ascii([os.getcwd(), os.environ['MINE'], sys.argv[1:]]), file=open(os.environ['RANK'], 'w'))",
    )
    box.run("--hosts=node1,node3", script, *words, on=client, env={"MINE": "it's\n$HOME"})
    assert (box.directory / "1").read_text() == ascii([str(box.directory), "it's\n$HOME", words]) + "\n"


def test_a_host_file_gives_order_and_slots(box, client):
    (box.directory / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\nnode2 slots=2\r\n\r\nnode1:1\r\nnode3\r\n")
    box.run("--hostfile=hosts", "--nodes=2", box.write("w.py", DUMP_ENV), on=client)
    assert [box.worker_env(rank)["HOME"][-1] for rank in range(3)] == ["2", "2", "1"]
    assert box.worker_env(0)["WORLD_SIZE"] == "3"


def test_an_unreachable_host_is_named_and_only_a_range_goes_on_without_it(box, client):
    script = box.write("w.py", DUMP_ENV)
    assert "cannot start a node on node7" in box.run("--hosts=node1,node7,node2", script, on=client, status=75).err
    assert not box.exists("env.0.json")
    assert "node7" in box.run("--hosts=node7,node1,node2", "--nodes=2:3", script, on=client).err
    assert box.worker_env(1)["WORLD_SIZE"] == "2"


def test_a_workers_failure_is_reported_once_with_its_status(box, client):
    job = box.run("--hosts=node[1-3]", box.script("time.sleep(999) if rank != 2 else sys.exit(7)"), on=client, status=7)
    assert job.err.count("the job failed: rank 2 on c") == 1


@pytest.mark.parametrize("flags", [[], ["--exec"]])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_after_ctrl_c_or_a_killed_client(box, client, number, flags):
    script = box.script("ready('on' + os.uname().nodename); time.sleep(999)")
    token = "a token that is in no process's arguments"
    job = box.start("--hosts=node[1-3]", *flags, script, on=client, env={"GPULAUNCH_TOKEN": token})
    workers = [box.pid(f"on{host}") for host in "abc"]
    ours = {pid for worker in workers for pid in list(ancestry(worker))[:2]} | set(children(job.pid))
    assert not any(token.encode() in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in ours)
    job.send(number)
    assert job.process.wait() != 0
    wait_until(lambda: not any(map(is_alive, ours)), "every process to end", 30)


@pytest.mark.parametrize(
    ("hosts", "words"),
    [("a[3-1]", "is not a range"), ("-oProxyCommand=x", "is not a host's name"), ("a:0", "number of slots")],
)
def test_a_bad_list_is_refused_before_any_ssh(box, hosts, words):
    assert words in box.run(f"--hosts={hosts}", "w.py", status=2).err
