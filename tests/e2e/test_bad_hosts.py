"""The memory of bad hosts."""

import json
import os
import signal
import socket
import time

import pytest

from harness import TRAIN, details, finding_ids, site_plugin
from hosts import JOB
from jobs import WORKER, finish
from machines import give_gpus

FILE = ".local/state/gpulaunch/bad-hosts.json"
HERE = socket.gethostname()


def remembered(box):
    return [(host["host"], host["id"], host["times"]) for host in box.run("bad-hosts", "--json").json["hosts"]]


def remember(box, *hosts, age=0):
    fault = {"id": "health.bad_memory", "message": "bad", "proved": True, "times": 1, "last_seen": time.time() - age}
    box.write(FILE, json.dumps({"version": 1, "records": [{"host": host} | fault for host in hosts]}))


def finds(box, severity, name="health.bad_memory"):
    return site_plugin(box, inspect={"findings": [{"id": name, "severity": severity, "message": "it is\x1b bad"}]})


def test_a_proved_fault_is_remembered_checked_more_fully_and_never_refuses_a_job(box):
    give_gpus(box, 1)
    flags = ["--nodes=1", "--strict", "--report=r.json", box.script("pass")]

    def launch():
        box.run(*flags)
        report = box.read_json("r.json")
        return finding_ids(report), details(report, "health")["gpus"][0]

    findings, quick = launch()
    assert (findings, box.exists(FILE)) == ([], False)
    box.run(*flags, env={"STANDIN_CORRUPT_RANK": 0}, status=69)
    assert remembered(box) == [(HERE, "health.wrong_values", 1)]
    findings, full = launch()
    assert "launcher.host_remembered" in findings
    assert full["memory_bytes"] > quick["memory_bytes"]
    box.run("bad-hosts", "forget", HERE.upper())
    assert launch()[0] == []


def test_a_lost_host_counts_the_second_time_and_is_then_the_spare(box, lab):
    hosts = lab.hosts("a", "b", "c")

    def start():
        for name in box.directory.glob("*.pid"):
            name.unlink()
        nodes = [box.start(*JOB, "--nodes=2", "--spares=1", box.script(WORKER), on=host) for host in hosts]
        box.pid("0.0"), box.pid("0.1")
        return nodes

    for fate, expected in [
        (signal.SIGTERM, []),
        (signal.SIGKILL, []),
        (signal.SIGKILL, [("b", "launcher.node_lost", 2)]),
    ]:
        a, b, c = start()
        b.send(fate)
        box.pid("1.1")
        finish(box, a, c)
        os.remove(box.directory / "go")
        assert remembered(box) == expected
    assert finish(box, *start()) == [["attempt 0 rank 0 of 2"], [], ["attempt 0 rank 1 of 2"]]


def test_a_scripts_own_error_and_a_broken_library_are_no_hosts_fault(box):
    for _ in range(2):
        box.run(box.script("raise RuntimeError('CUDA error: an illegal memory access was encountered')"), status=1)
        box.run(*finds(box, "error", "library"), "worker.py", status=69)
    assert not box.exists(FILE)


def test_the_command_lists_excludes_and_forgets(box):
    env = {"PATH": "/nowhere"}
    assert (box.run("bad-hosts").out, box.run("bad-hosts", "exclude").out) == ("No host is remembered\n", "")
    remember(box, "gpu7.example.org", "gpu9#1", "gpu9#2", "$(odd)\x1b")
    listing = box.run("bad-hosts").out
    assert ("gpu7.example.org" in listing, "\x1b" in listing) == (True, False)
    assert box.run("bad-hosts", "exclude", env=env).out == "--exclude=gpu7,gpu9\n"
    assert "gpu8 was not remembered" in box.run("bad-hosts", "forget", "gpu9,gpu8").err
    assert box.run("bad-hosts", "exclude", env=env).out == "--exclude=gpu7\n"
    box.run("bad-hosts", "clear")
    assert remembered(box) == []
    for words in (["forget"], ["clear", "gpu7"], ["purge"], ["forget", "gpu7", "--json"]):
        box.run("bad-hosts", *words, status=2)


def test_a_record_expires_after_a_week(box):
    for days, count in [(6.9, 1), (7.1, 0)]:
        remember(box, "gpu7", age=days * 86400)
        assert len(remembered(box)) == count


def test_a_file_as_an_editor_saved_it_reads_the_same(box):
    remember(box, "gpu7")
    path = box.directory / FILE
    path.write_bytes(
        b"\xef\xbb\xbf\r\n" + json.dumps(json.loads(path.read_text()), indent=1).encode().replace(b"\n", b"\r\n")
    )
    assert remembered(box) == [("gpu7", "health.bad_memory", 1)]


def test_many_writers_lose_nothing_though_one_died_holding_the_lock(box):
    names = [f"gpu{number}" for number in range(24)]
    remember(box, *names, "last")
    (box.directory / f"{FILE}.lock").mkdir()
    box.run("bad-hosts", "forget", names.pop())
    for command in [box.start("bad-hosts", "forget", name) for name in names]:
        command.ends_with(0)
    assert [host for host, _, _ in remembered(box)] == ["last"]


@pytest.mark.parametrize(
    ("content", "words", "kept_as"),
    [('{"version": 1, "rec', "is damaged", ".damaged"), ('{"version": 2, "records": 5}', "a later gpulaunch", "")],
)
def test_a_file_that_cannot_be_read_costs_a_note_and_is_kept(box, content, words, kept_as):
    give_gpus(box, 1)
    box.write(FILE, content)
    assert box.run("--strict", box.script("pass")).err.count(words) == 1
    assert words in box.run("bad-hosts", status=1).err
    box.run("--nodes=1", "worker.py", env={"STANDIN_CORRUPT_RANK": 0}, status=69)
    assert (box.directory / f"{FILE}{kept_as}").read_text() == content


def test_a_file_that_cannot_be_written_costs_a_note_and_off_writes_none(box):
    give_gpus(box, 3)
    env = {"STANDIN_BAD_GPU": 1, "STANDIN_NVML_ERROR": 15, "STANDIN_CONTEXT_ERROR": 999}
    flags = ["--nodes=2", "--spares=1", box.script("pass")]
    assert box.run("--bad-hosts-file=/proc/none/bad.json", *flags, env=env).err.count("cannot write /proc/none") == 1
    box.run("--bad-hosts-file=OFF", *flags, env=env)
    assert not box.exists(FILE)
    box.run(*flags, env=env)
    assert {host for host, _, _ in remembered(box)} == {f"{HERE}#1"}


@pytest.mark.gpu
def test_a_real_gpu_that_is_remembered_passes_the_fuller_check_and_trains(box, whole_gpu):
    remember(box, HERE)
    job = box.run("--nodes=1", "--strict", "--report=r.json", TRAIN, "--steps=5")
    report = box.read_json("r.json")
    (gpu,) = details(report, "health")["gpus"]
    assert gpu["memory_bytes"] > report["inventory"]["gpus"][0]["memory_bytes"] / 2
    assert (gpu["teraflops"] > 0, "on cuda over nccl" in job.out) == (True, True)
