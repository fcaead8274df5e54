"""Readers, hooks and agents that stop making progress. None may hold the launcher after a signal."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import children, is_alive, processes_in, wait_until
from jobs import WORKER, events, frozen, wait_for_event

# Runs the remote command here.
LOCAL_SSH = '#!/bin/sh\nshift 3\nexec sh -c "$1"\n'


def slow_hook(box, hook):
    box.write(
        "slow.sh",
        f"""
        #!/bin/sh
        if grep -q '"hook":"describe"'; then echo '{{"protocols": [1], "hooks": ["{hook}"]}}'; exit; fi
        echo $$ >hook.tmp; mv hook.tmp hook.pid; exec sleep 999
        """,
    )
    return ["--config", box.write("c.toml", '[plugin.slow]\ncommand = "./slow.sh"\ntimeout = 999')]


def name_of(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip()


def test_a_slow_reader_is_no_hang(box):
    job = box.start("--hang-timeout=1", "--no-python", "head", "-c", 10**7, "/dev/zero", stdout=subprocess.PIPE)
    time.sleep(8)
    assert len(job.process.stdout.read()) == 10**7
    job.ends_with(0)


def test_restarts_under_a_stalled_reader_hold_no_descriptors_and_lose_no_output(box):
    worker = """
        echo attempt $TORCHELASTIC_RESTART_COUNT
        [ $TORCHELASTIC_RESTART_COUNT != 0 ] || timeout 1 yes
        [ $TORCHELASTIC_RESTART_COUNT = 12 ] || exit 1
        echo $PPID >agent.tmp; mv agent.tmp agent.pid; until [ -e go ]; do sleep .05; done
    """
    job = box.start(
        "--max-restarts=12", "--tee=1", "--log-dir=logs", "--no-python", "sh", "-c", worker, stdout=subprocess.PIPE
    )
    assert len(os.listdir(f"/proc/{box.pid('agent')}/fd")) < 30
    box.write("go", "")
    lines = [line for line in job.process.stdout.read().decode().splitlines() if "attempt" in line]
    assert lines == [f"[default0]:attempt {attempt}" for attempt in range(13)]
    job.ends_with(0)
    assert next(box.directory.glob("logs/*/attempt_7/0/stdout.log")).read_text() == "attempt 7\n"


def test_the_ssh_starter_obeys_a_signal_under_a_stalled_reader(box):
    box.write("bin/ssh", LOCAL_SSH)
    env = {"PATH": f"{box.directory}/bin:{box.env['PATH']}"}
    worker = "echo $$ >$RANK.tmp; mv $RANK.tmp $RANK.pid; exec yes"
    job = box.start("--hosts=127.0.0.1,localhost", "--no-python", "sh", "-c", worker, env=env, stdout=subprocess.PIPE)
    box.pid("0"), box.pid("1")
    job.send(signal.SIGTERM)
    job.ends_with(143)


def test_the_keeper_ends_under_a_stalled_reader_when_its_agent_is_killed(box):
    worker = "echo $$ >w.tmp; mv w.tmp w.pid; exec yes"
    job = box.start("--no-python", "sh", "-c", worker, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    status = Path(f"/proc/{box.pid('w')}/status")
    wait_until(lambda: all("State:\tS" in status.read_text() and not time.sleep(0.05) for _ in range(5)), "a full pipe")
    os.kill(children(job.pid)[0], signal.SIGKILL)
    job.ends_with(75)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_agent_does_not_outlast_its_job(box, victim):
    job = box.start("--nodes=2", "--spares=1", "--node-timeout=2", box.script(WORKER))
    box.pid("0.0"), box.pid("0.1")
    _server, *agents = children(job.pid)
    os.kill(agents[victim], signal.SIGSTOP)
    box.pid("1.0"), box.pid("1.1")
    box.write("go", "")
    assert "did not answer" in job.ends_with(0).err
    assert (processes_in(box.directory), list((box.directory / "tmp").iterdir())) == ([], [])


def test_a_signal_wakes_a_suspended_agent_and_its_workers_get_their_grace(box):
    job = box.start(box.script("signal.signal(15, lambda *_: sys.exit(print('saved'))); ready(); time.sleep(999)"))
    box.pid("rank0")
    os.kill(children(job.pid)[0], signal.SIGSTOP)
    job.send(signal.SIGTERM)
    assert job.ends_with(143).out == "saved\n"


@pytest.mark.parametrize(("grace", "signals", "status"), [(0, [signal.SIGTERM], 143), (999, [signal.SIGINT] * 2, 130)])
def test_an_agent_that_cannot_be_woken_is_killed(box, grace, signals, status):
    job = box.start(f"--shutdown-timeout={grace}", box.script("ready(); time.sleep(999)"))
    worker, (agent,) = box.pid("rank0"), children(job.pid)
    seize, interrupt = 0x4206, 0x4207
    holder = f"""
        import ctypes
        c = ctypes.CDLL(None)
        print(c.ptrace({seize}, {agent}, 0, 0) or c.ptrace({interrupt}, {agent}, 0, 0), flush=True)
        while c.waitpid({agent}, None, 0) > 0:
            pass
    """
    if box.spawn(["python", box.write("holder.py", holder)]).wait_for("\n").out != "0\n":
        pytest.skip("may not trace a process")
    for number in signals:
        job.send(number)
        time.sleep(0.5)
    job.ends_with(status)
    assert not is_alive(worker)


def test_a_second_ctrl_c_does_not_wait_for_a_frozen_node(box):
    first, second = box.static_job(2, "--shutdown-timeout=999", box.script(WORKER))
    box.pid("0.0"), box.pid("0.1")
    with frozen(first):
        second.send(signal.SIGINT)
        second.wait_for("Ctrl-C again").send(signal.SIGINT)
        second.ends_with(130)


@pytest.mark.parametrize("hook", ["diagnose", "cleanup"])
def test_the_cause_is_reported_before_a_slow_hook(box, hook):
    job = box.start(*slow_hook(box, hook), "--report=r", "--events=events", "--no-python", "sh", "-c", "exit 3")
    plugin = box.pid("hook")
    job.wait_for("the job failed: rank 0")
    assert (box.read_json("r")["status"], events(box)[-1]["event"]) == (3, "ended")
    job.send(signal.SIGTERM)
    job.ends_with(3)
    assert not is_alive(plugin)


def test_a_second_ctrl_c_ends_a_slow_cleanup(box):
    job = box.start(*slow_hook(box, "cleanup"), box.script("ready(); time.sleep(999)"))
    box.pid("rank0")
    job.send(signal.SIGINT)
    plugin = box.pid("hook")
    job.send(signal.SIGINT)
    job.ends_with(130)
    assert not is_alive(plugin)


@pytest.mark.parametrize("victim", ["keeper", "agent", "server"])
def test_whichever_process_is_killed_the_survivor_removes_the_temporary_files(box, victim):
    job = box.start("--nodes=2", box.script(WORKER))
    box.pid("0.0"), box.pid("0.1")
    assert len(list((box.directory / "tmp").iterdir())) == 4
    agent = children(job.pid)[0]
    (server,) = (pid for pid in children(agent) if name_of(pid) == "gl-server")
    os.kill({"keeper": job.pid, "agent": agent, "server": server}[victim], signal.SIGKILL)
    job.ends_with(-signal.SIGKILL if victim == "keeper" else 75)
    wait_until(lambda: not processes_in(box.directory), "every process to end")
    assert list((box.directory / "tmp").iterdir()) == []


def test_the_server_answers_while_its_own_agent_is_frozen(box):
    first, second = box.static_job(2, "--events=events", box.script(WORKER))
    box.pid("0.0"), box.pid("0.1")
    (agent,) = children(first.pid)
    os.kill(agent, signal.SIGSTOP)
    wait_for_event(box, "warning")
    assert [node["state"] for node in box.run("status", "--json").json["jobs"][0]["nodes"]] == ["silent", "running"]
    os.kill(agent, signal.SIGCONT)
    box.write("go", "")
    first.ends_with(0)
    assert "the rendezvous server" not in second.ends_with(0).err
