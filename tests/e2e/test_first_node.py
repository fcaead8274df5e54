"""The loss of node 0."""

import os
import signal

import pytest

from clusters import start_ssh_servers
from harness import TRAIN, children, free_port, is_alive, parent_of, state_of, wait_until
from jobs import WORKER, cut_off, events, finish, signal_all, tree_of

REPORTS = ["--events=events", "--html=job.html", "--report=r.json"]


def check_that_a_spare_takes_its_place(box, job, starter=()):
    first, _ = box.pid("0.0"), box.pid("0.1")
    wait_until(lambda: "<td>started</td>" in (box.directory / "job.html").read_text(), "the page")
    os.kill(parent_of(first), signal.SIGKILL)
    box.pid("1.0"), box.pid("1.1")
    assert len(box.run("status", "--json", on=starter).json["jobs"]) == 1
    finish(box, job)
    assert job.err.count("the job lost the node") == 1
    assert [event["event"] for event in events(box) if event["event"] in ("started", "restarting", "ended")] == [
        "started",
        "restarting",
        "started",
        "ended",
    ]
    assert box.read_json("r.json")["status"] == 0
    assert (box.directory / "job.html").read_text().count("<td>started</td>") == 2


def test_on_one_machine_a_spare_takes_its_place(box):
    job = box.start("--nodes=2", "--spares=1", *REPORTS, box.script(WORKER))
    check_that_a_spare_takes_its_place(box, job)


class TestOverSsh:
    @pytest.fixture
    def hosts(self, box, lab):
        login, *servers = lab.hosts("login", "a", "b", "c")
        start_ssh_servers(box, login, servers)
        return login, *servers

    def test_a_spare_takes_its_place(self, box, hosts):
        reach_store = "import socket; socket.create_connection((os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']))"
        script = box.script(WORKER.replace("ready(", f"{reach_store}\nready("))
        job = box.start("--hosts=node[1-3]", "--spares=1", *REPORTS, script, on=hosts[0])
        check_that_a_spare_takes_its_place(box, job, hosts[0])
        assert not list((box.directory / "tmp").glob("gpulaunch-*"))
        assert "attempt 1 rank 0 of 2" in job.out

    @pytest.mark.slow
    def test_a_host_that_never_answers_again_does_not_hold_up_the_end(self, box, hosts):
        flags = ["--hosts=node[1-3]", "--spares=1", "--node-timeout=3", "--shutdown-timeout=1"]
        job = box.start(*flags, box.script(WORKER), on=hosts[0])
        box.pid("0.0"), box.pid("0.1")
        with cut_off(hosts[1]):
            box.pid("1.0"), box.pid("1.1")
            box.write("go", "")
            job.ends_with(0, patience=120)

    def test_where_the_starter_is_out_of_reach_the_first_host_serves(self, box, hosts):
        hosts[0].sh("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }'")
        hosts[0].sh("nft 'add rule inet t c ip saddr 10.1.0.3 tcp flags == syn reject with tcp reset'")
        job = box.run("--hosts=node[1-3]", "--spares=1", box.script("pass"), on=hosts[0])
        assert "node2 cannot reach this machine, so node1 hosts the rendezvous" in job.err


class TestStartedByAScheduler:
    @pytest.fixture
    def node(self, box):
        port = free_port()
        box.script(WORKER)
        return lambda rank, *words: box.static_node(rank, 3, port, "--max-restarts=2", *words)

    @pytest.mark.parametrize("victim", ["keeper", "agent"])
    def test_it_comes_back_and_picks_up_the_job_without_waiting_out_the_lease(self, box, node, victim):
        flags = ["--node-timeout=999", "--report=r.json", "worker.py"]
        first, *others = (node(rank, *flags) for rank in range(3))
        for attempt in (0, 1):
            [box.pid(f"{attempt}.{rank}") for rank in range(3)]
            os.kill(first.pid if victim == "keeper" else children(first.pid)[0], signal.SIGKILL)
            first.process.wait()
            wait_until(lambda n=attempt: all(each.err.count("to come back") > n for each in others), "the loss")
            first = node(0, *flags)
        box.pid("2.0"), box.pid("2.1"), box.pid("2.2")
        lines = finish(box, first, *others)
        assert lines[0] == ["attempt 2 rank 0 of 3"]
        assert lines[2] == [f"attempt {attempt} rank 2 of 3" for attempt in range(3)]
        assert "(2 of 2)" in others[0].err

    def test_the_others_give_up_after_the_node_timeout(self, box, node):
        first, *others = (node(rank, "--node-timeout=3", "worker.py") for rank in range(3))
        [box.pid(f"0.{rank}") for rank in range(3)]
        first.send(signal.SIGKILL)
        for other in others:
            assert "it did not come back within 3 s" in other.ends_with(75).err

    def test_nobody_waits_once_the_restarts_are_spent(self, box, node):
        first, *others = (node(rank, "--max-restarts=1", "--node-timeout=999", "worker.py") for rank in range(3))
        os.kill(box.pid("0.1"), signal.SIGKILL)
        [box.pid(f"1.{rank}") for rank in range(3)]
        first.send(signal.SIGKILL)
        for other in others:
            other.ends_with(75)

    def test_another_job_at_that_address_does_not_get_the_old_nodes(self, box, node):
        first, *others = (node(rank, "worker.py") for rank in range(3))
        [box.pid(f"0.{rank}") for rank in range(3)]
        first.send(signal.SIGKILL)
        for other in others:
            other.wait_for("to come back")
        node(0, "worker.py", "--another-job")
        for other in others:
            assert "this node's job has ended" in other.ends_with(75).err

    def test_a_node_that_is_cut_off_meanwhile_has_stopped_before_the_job_goes_on(self, box, lab):
        hosts = lab.hosts("a", "b", "c")
        flags = ["--nodes=2:3", "--rdzv-endpoint=10.1.0.1", "--node-timeout=4", box.script(WORKER)]
        first, second, _ = (box.start(*flags, on=host) for host in hosts)
        box.pid("0.0"), box.pid("0.1")
        stranded = box.pid("0.2")
        with cut_off(hosts[2]):
            signal_all(tree_of(first.pid), signal.SIGKILL)
            second.wait_for("to come back")
            first = box.start(*flags, on=hosts[0])
            box.pid("1.0")
            assert not is_alive(stranded) or state_of(stranded) == "T"
            assert [lines[-1] for lines in finish(box, first, second)] == [f"attempt 1 rank {n} of 2" for n in (0, 1)]

    @pytest.mark.slow
    def test_training_reaches_the_weights_of_an_unbroken_run(self, box, node):
        import torch

        def train(name):
            return [TRAIN, "--steps=500", f"--checkpoint={name}"]

        box.run("--nodes=3", *train("unbroken.pt"))
        first, *others = (node(rank, *train("broken.pt")) for rank in range(3))
        first.wait_for("step 100:")
        signal_all(tree_of(first.pid), signal.SIGKILL)
        first.process.wait()
        for each in [first := node(0, *train("broken.pt")), *others]:
            each.ends_with(0)
        assert "training from step 0" not in first.out
        torch.testing.assert_close(*(torch.load(box.directory / name) for name in ("broken.pt", "unbroken.pt")))
