"""Restarts, spares, elastic jobs, lost nodes and a lost server."""

import os
import signal
import time

import pytest

from harness import children, is_alive, state_of, wait_until
from hosts import JOB
from jobs import WORKER, cut_off, events, finish, frozen, start_server, wait_for_event
from machines import give_gpus

QUICK = "--rdzv-conf=last_call_timeout=1"


def start_all(box, hosts, *flags, body=WORKER):
    script = box.script(body)
    return [box.start(*JOB, *flags, script, on=host) for host in hosts]


@pytest.mark.parametrize(("error", "checks"), [("KeyError('labels')", 1), ("RuntimeError('CUDA error: unknown')", 2)])
def test_the_checks_run_again_only_after_an_error_of_the_gpus(box, error, checks):
    give_gpus(box, 2)
    script = box.script(f"if rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': raise {error}")
    job = box.run("--nodes=2", "--max-restarts=1", "--events=events", script)
    assert job.err.count("health: NCCL") == checks
    kinds = [event["event"] for event in events(box) if event["event"] != "stopping"]
    again = "checked" if checks == 2 else "diagnosed"
    assert kinds == ["formed", "checked", "started", "restarting", "formed", again, "started", "ended"]


def test_an_xid_during_the_attempt_is_reported_and_brings_the_checks_back(box, lab):
    give_gpus(box, 1)
    host = lab.host("a")
    host.sh(f"mount --bind {box.write('kmsg', '')} /dev/kmsg")
    script = box.script("""
        if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':
            print(f"4,1,{time.monotonic() * 1e6:.0f},-;NVRM: Xid (PCI:0000:a0:00): 48, pid=1", file=open("kmsg", "w"))
            sys.exit(1)
    """)
    job = box.run("--max-restarts=1", script, on=host)
    assert "the kernel logged Xid 48" in job.err
    assert job.err.count("health: NCCL") == 2


def test_a_node_that_fails_the_checks_between_attempts_is_left_out(box, lab):
    hosts = lab.hosts("a", "b", "c")
    box.env["GPULAUNCH_CONFIG"] = box.write("c.toml", "[plugin.health]\nconnect_timeout = 2")
    body = WORKER.replace('wait_for("go")', "if attempt == '0': wait_for('fail'); sys.exit('NCCL error')")
    nodes = start_all(box, hosts, "--nodes=2:3", "--max-restarts=1", body=body)
    box.pid("0.1")
    hosts[1].drop("tcp flags == syn")
    box.write("fail", "")
    nodes[1].ends_with(69)
    assert nodes[2].ends_with(0).out.splitlines() == ["attempt 0 rank 2 of 3", "attempt 1 rank 1 of 2"]


def test_a_spare_takes_the_rank_of_a_killed_node_at_once(box, lab):
    a, b, c, spare = start_all(box, lab.hosts("a", "b", "c", "d"), "--nodes=3", "--spares=1", "--node-timeout=999")
    spare.wait_for("waits as a spare")
    worker, _ = box.pid("0.1"), box.pid("0.2")
    os.kill(children(b.pid)[0], signal.SIGKILL)
    box.pid("1.1"), box.pid("1.2")
    assert not is_alive(worker)
    assert finish(box, c, spare) == [["attempt 0 rank 2 of 3", "attempt 1 rank 2 of 3"], ["attempt 1 rank 1 of 3"]]
    assert "the job lost the node b: its connection closed" in a.ends_with(0).err


def test_spares_on_one_machine_stand_in_for_a_node_that_fails_its_first_check(box):
    give_gpus(box, 3)
    env = {"STANDIN_BAD_GPU": 1, "STANDIN_NVML_ERROR": 15, "STANDIN_CONTEXT_ERROR": 999}
    job = box.run("--nodes=2", "--spares=1", box.script("print(rank, os.environ['CUDA_VISIBLE_DEVICES'])"), env=env)
    assert sorted(job.out.splitlines()) == ["0 0", "1 2"]


def test_a_bad_spare_leaves_and_the_job_is_not_disturbed(box, lab):
    give_gpus(box, 1)
    first, late = lab.hosts("a", "b")
    (node,) = start_all(box, [first], "--nodes=1:2", QUICK)
    box.pid("0.0")
    bad = box.start(*JOB, "--nodes=1:2", "worker.py", on=late, env={"STANDIN_CORRUPT_RANK": 0})
    assert "health.wrong_values" in bad.ends_with(69).err
    assert finish(box, node) == [["attempt 0 rank 0 of 1"]]


def test_an_elastic_job_grows_and_shrinks_and_a_node_that_leaves_does_not_close_it(box, lab):
    hosts = lab.hosts("a", "b")
    (first,) = start_all(box, hosts[:1], "--nodes=1:2", QUICK)
    box.pid("0.0")
    for attempt in (1, 3):
        (second,) = start_all(box, hosts[1:], "--nodes=1:2")
        box.pid(f"{attempt}.1"), box.pid(f"{attempt}.0")
        second.send(signal.SIGINT)
        second.ends_with(130)
        box.pid(f"{attempt + 1}.0")
    assert [line[-1] for line in finish(box, first)[0]] == list("12121")


def test_a_fixed_job_waits_for_a_replacement_and_no_longer_than_the_join_timeout(box, lab):
    hosts = lab.hosts("a", "b")
    flags = ["--nodes=2", "--max-restarts=5", "--join-timeout=8"]
    first, second = start_all(box, hosts, *flags)
    box.pid("0.1")
    second.send(signal.SIGKILL)
    (second,) = start_all(box, hosts[1:], *flags)
    box.pid("1.1")
    second.send(signal.SIGKILL)
    assert "the job did not form again within 8 s. 1 of 2 nodes" in first.ends_with(75).err


def test_without_a_lease_a_silent_node_is_only_named(box, lab):
    hosts = lab.hosts("a", "b")
    first, second = start_all(box, hosts, "--nodes=2")
    box.pid("0.1")
    with cut_off(hosts[1]):
        first.wait_for("b has been silent for 5 s")
        second.wait_for("the rendezvous server on a has been silent")
    first.wait_for("b is back")
    assert finish(box, first, second) == [["attempt 0 rank 0 of 2"], ["attempt 0 rank 1 of 2"]]


def test_an_outage_shorter_than_the_lease_costs_nothing(box, lab):
    hosts = lab.hosts("a", "b")
    first, second = start_all(box, hosts, "--nodes=1:2")
    box.pid("0.1")
    with cut_off(hosts[1]):
        first.wait_for("b has been silent for 5 s, and is given up after 60 s")
        second.wait_for("has been silent")
    second.wait_for("the rendezvous server is back")
    assert finish(box, first, second) == [["attempt 0 rank 0 of 2"], ["attempt 0 rank 1 of 2"]]


@pytest.mark.parametrize("fault", ["cut off", "agent frozen"])
def test_a_silent_node_stops_before_the_others_go_on_and_then_joins_again(box, lab, fault):
    hosts = lab.hosts("a", "b")
    first, second = start_all(box, hosts, "--nodes=1:2", "--node-timeout=4")
    worker, (agent,) = box.pid("0.1"), children(second.pid)

    def see_the_others_go_on():
        box.pid("1.0")
        assert not is_alive(worker) or state_of(worker) == "T"
        wait_until(lambda: not is_alive(worker), "the silent node's worker to be killed")

    if fault == "cut off":
        with cut_off(hosts[1]):
            see_the_others_go_on()
    else:
        os.kill(agent, signal.SIGSTOP)
        see_the_others_go_on()
        os.kill(agent, signal.SIGCONT)
    box.pid("2.0"), box.pid("2.1")
    assert finish(box, second) == [["attempt 0 rank 1 of 2", "attempt 2 rank 1 of 2"]]
    assert "the job lost the node b: it was silent for 4 s" in first.ends_with(0).err


def test_a_job_that_cannot_restart_ends_on_both_sides_of_a_cut(box, lab):
    hosts = lab.hosts("a", "b")
    first, second = start_all(box, hosts, "--nodes=2", "--node-timeout=3")
    box.pid("0.1")
    with cut_off(hosts[1]):
        assert "the job lost the node b" in first.ends_with(75).err
        assert "the job lost the node a: it did not answer for 3 s" in second.ends_with(75).err


def test_suspending_the_whole_job_for_longer_than_the_lease_costs_nothing(box, lab):
    nodes = start_all(box, lab.hosts("a", "b"), "--nodes=2", "--max-restarts=1", "--node-timeout=3", "--hang-timeout=9")
    box.pid("0.0"), box.pid("0.1")
    with frozen(*nodes):
        time.sleep(11)
    time.sleep(1)
    assert finish(box, *nodes) == [["attempt 0 rank 0 of 2"], ["attempt 0 rank 1 of 2"]]


def test_a_standalone_server_has_many_jobs_and_is_restarted_while_they_run(box):
    server = start_server(box)
    script = box.script(WORKER.replace('ready(f"', 'ready(sys.argv[1] + f"'))
    flags = [*server.flags, "--nodes=2", "--max-restarts=1"]
    jobs = {name: [box.start(*flags, "--rdzv-id", name, script, name) for _ in range(2)] for name in "xy"}
    victim, _, _, _ = (box.pid(f"{name}0.{rank}") for name in "xy" for rank in (0, 1))
    assert "--rdzv-id" in box.run(*flags, script, status=75).err

    server.send(signal.SIGKILL)
    server.process.wait()
    os.kill(victim, signal.SIGKILL)
    start_server(box, server.port)
    box.pid("x1.0"), box.pid("x1.1")
    seen = box.run("status", "--json", server.flags[0]).json["jobs"]
    assert [(job["id"], job["attempt"], job["restarts"]) for job in seen] == [("x", 1, 1), ("y", 0, 0)]
    for rank, lines in enumerate(sorted(finish(box, *jobs["x"]))):
        assert lines == [f"attempt {attempt} rank {rank} of 2" for attempt in (0, 1)]
    assert [len(lines) for lines in finish(box, *jobs["y"])] == [1, 1]


def test_with_a_standalone_server_the_job_outlives_its_first_node(box, lab):
    home, *hosts = lab.hosts("server", "a", "b", "c")
    server = start_server(box, 29400, address="10.1.0.1", on=home)
    connect = "import socket; socket.create_connection((os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']))"
    script = box.script(WORKER.replace("ready(", f"{connect}\nready("))
    nodes = [
        box.start(*server.flags[:1], "--rdzv-id=j", "--nodes=2:3", "--events=events", script, on=host) for host in hosts
    ]
    box.pid("0.0"), box.pid("0.1"), box.pid("0.2")
    nodes[0].send(signal.SIGKILL)
    wait_for_event(box, "started", 5)
    assert [lines[-1] for lines in finish(box, *nodes[1:])] == ["attempt 1 rank 0 of 2", "attempt 1 rank 1 of 2"]
