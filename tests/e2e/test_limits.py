"""At a limit of the system, a launch goes on or ends with the limit's name. It never hangs."""

import json
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from harness import BINARY, Sandbox, free_port, processes_in, unsanitized, wait_until

PYTHON = "/usr/bin/python3"
HOLDS_THE_LIMIT = """
    import os, pathlib, sys, threading, time
    if os.environ["RANK"] == "1":
        pathlib.Path("started").touch()
        while not os.path.exists("full"):
            time.sleep(0.01)
        sys.exit(3)
    while os.environ["WORLD_SIZE"] == "2" and not os.path.exists("started"):
        time.sleep(0.01)
    try:
        while True:
            threading.Thread(target=time.sleep, args=(7,)).start()
    except RuntimeError:
        pathlib.Path("full").touch()
"""


@pytest.fixture
def user_box():
    """Its `run_as_user` runs gpulaunch as a user with no other process, to whom limits and permissions apply."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to become another user")
    user = random.randrange(40_000, 60_000)
    with tempfile.TemporaryDirectory() as name:
        box = Sandbox(Path(name))
        program = shutil.copy(BINARY, name)
        for directory in (name, box.env["TMPDIR"]):
            os.chown(directory, user, user)
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "prlimit"]
        box.user = user
        box.run_as_user = lambda limit, *arguments: box.spawn([*become, limit, program, *arguments])
        yield box
        box.close()


def assert_nothing_is_left(box):
    assert (processes_in(box.directory), list((box.directory / "tmp").iterdir())) == ([], [])


@unsanitized
@pytest.mark.parametrize("flags", [[], ["--hang-timeout=99"]])
def test_a_worker_may_use_up_the_limit_on_processes(user_box, flags):
    worker = user_box.write("w.py", HOLDS_THE_LIMIT)
    user_box.run_as_user("--nproc=30", *flags, "--no-python", PYTHON, worker).ends_with(0)
    assert user_box.exists("full")


@unsanitized
def test_a_failure_is_reported_while_a_worker_holds_that_limit(user_box):
    worker = user_box.write("w.py", HOLDS_THE_LIMIT)
    job = user_box.run_as_user("--nproc=30", "--nproc-per-node=2", "--no-python", PYTHON, worker).ends_with(3)
    assert "the job failed: rank 1" in job.err


@unsanitized
@pytest.mark.parametrize(
    ("limit", "workers", "name"), [("--nofile=64:64", 64, "-n is 64"), ("--nproc=16", 16, "-u is 16")]
)
def test_more_workers_than_a_limit_allows(user_box, limit, workers, name):
    job = user_box.run_as_user(limit, f"--nproc-per-node={workers}", "--no-python", "sleep", 999).ends_with(70)
    assert f"ulimit {name}" in job.err
    assert "silent" not in job.err
    assert_nothing_is_left(user_box)


@unsanitized
@pytest.mark.parametrize("mebibytes", [24, 30, 40, 60, 100, 160, 240, 400])
def test_any_limit_on_memory(box, mebibytes):
    job = box.start("--nodes=2", "--no-python", "sleep", 0.2, on=["prlimit", f"--as={mebibytes << 20}"])
    wait_until(lambda: not job.running, "the job")
    assert job.process.returncode == 0 or f"ulimit -v is {mebibytes << 10}" in job.err, job.err
    assert_nothing_is_left(box)


def test_one_nodes_limit_ends_the_job_and_every_node_names_it(box):
    port, job = free_port(), ["--nproc-per-node=64", "--no-python", "sleep", 999]
    healthy = box.static_node(0, 2, port, *job)
    limited = box.static_node(1, 2, port, *job, on=["prlimit", "--nofile=64:64"])
    assert "ulimit -n is 64" in limited.ends_with(70).err
    assert "ulimit -n is 64" in healthy.ends_with(75).err


def test_a_node_whose_workers_could_not_all_start_is_never_a_success_for_the_others(box):
    port, job = free_port(), ["--no-python", "sleep"]
    limited = box.static_node(0, 2, port, "--nproc-per-node=64", *job, 999, on=["prlimit", "--nofile=64:64"])
    healthy = box.static_node(1, 2, port, *job, 0)
    limited.ends_with(70)
    assert "ulimit -n is 64" in healthy.ends_with(75).err


def test_more_hosts_than_the_starter_has_descriptors_for(box):
    box.write("bin/ssh", "#!/bin/sh\nexec sleep 999\n")
    env = {"PATH": f"{box.directory}/bin:{box.env['PATH']}"}
    job = box.run("--hosts=h[1-30]", "--no-python", "true", on=["prlimit", "--nofile=40:40"], env=env, status=70)
    assert "ulimit -n is 40" in job.err
    wait_until(lambda: not processes_in(box.directory), "every ssh to end")


def test_a_report_keeps_its_mode(box):
    report = box.write("r", "")
    report.chmod(0o600)
    box.run("--report=r", "--no-python", "true")
    assert (report.stat().st_mode & 0o777, box.read_json("r")["status"]) == (0o600, 0)


def test_a_report_is_written_in_place_where_its_directory_is_closed(user_box):
    report = user_box.write("closed/r", "")
    os.chown(report, user_box.user, user_box.user)
    user_box.run_as_user("--core=0", "--report", report, "--no-python", "true").ends_with(0)
    assert json.loads(report.read_text())["status"] == 0


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_result_that_cannot_be_written_is_a_failure_but_a_jobs_report_is_not(box, nodes):
    with open("/dev/full", "w") as full:
        for command in (["doctor", "--json"], ["doctor"], ["env", "--json"], ["topo"]):
            assert "No space left" in box.run(*command, f"--nodes={nodes}", stdout=full, status=1).err
    box.run("doctor", f"--nodes={nodes}", "--report=/dev/full", status=1)
    box.run(f"--nodes={nodes}", "--report=/dev/full", "--no-python", "true")


@pytest.mark.parametrize("content", ["", "[]", '{"port": "x"}'])
def test_status_passes_over_a_damaged_file(box, content):
    box.write("tmp/gpulaunch-0/job.json", content)
    job = box.start("--standalone", box.script("ready(); wait_for('go')"))
    box.pid("rank0")
    assert "running" in box.run("status").out
    job.send(signal.SIGTERM)
    job.ends_with(143)


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", "'='"])
def test_a_toml_key_of_very_many_parts(box, line, part):
    config = box.write("c.toml", line.format(".".join([part] * 200_000)))
    assert "c.toml:1: a key has more than 256 dotted parts" in box.run("--config", config, "w.py", status=2).err


@pytest.mark.parametrize("name", [os.fsdecode(b"a\xff"), "x" * 9000], ids=["not text", "long"])
def test_a_name_that_could_not_reach_the_server(box, name):
    assert "--rdzv-id" in box.run("--nodes=2", "--rdzv-id", name, "--no-python", "true", status=2).err


def test_a_variable_that_is_too_long_for_the_kernel(box):
    assert "Argument list too long" in box.run("--role", "r" * 131_070, "--no-python", "true", status=126).err
