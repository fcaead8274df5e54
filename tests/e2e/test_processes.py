"""Signals, exit statuses, and that nothing outlives the launcher."""

import os
import signal
import sys

import pytest

from harness import BINARY, STANDINS, children, is_alive, unsanitized, wait_until
from machines import give_gpus

# A child in the worker's group, and a daemon that has left its session and its parent. Both ignore SIGTERM.
FAMILY = """
    import subprocess
    stubborn = ["sh", "-c", "trap '' TERM; echo $$ >$0.tmp; mv $0.tmp $0.pid; exec sleep 999"]
    subprocess.Popen([*stubborn, f"child{rank}"])
    subprocess.run(["setsid", "-f", *stubborn, f"daemon{rank}"])
    ready()
    wait_for("go")
"""
ON_SIGTERM = """
    def on_term(number, frame):
        print("term", rank, flush=True)
        ready(f"termed{rank}")
    signal.signal(signal.SIGTERM, on_term)
    signal.signal(signal.SIGINT, on_term)
    ready()
    wait_for("go")
    print("saved", rank)
"""


def family(box, ranks):
    return [box.pid(f"{kind}{rank}") for rank in range(ranks) for kind in ("rank", "child", "daemon")]


@pytest.mark.parametrize("victim", ["launcher", "process group", "agent"])
def test_nothing_outlives_a_sigkill(box, victim):
    job = box.start("--nodes=2", box.script(FAMILY))
    processes, agents = family(box, 2), children(job.pid)
    os.kill({"launcher": job.pid, "process group": -job.pid, "agent": agents[1]}[victim], signal.SIGKILL)
    job.ends_with(75 if victim == "agent" else -signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes + agents)), "every process to end")


@pytest.mark.parametrize("status", [0, 3])
def test_what_a_worker_leaves_behind_is_gone_when_the_launcher_returns(box, status):
    job = box.start("--shutdown-timeout=1", box.script(FAMILY + f"    sys.exit({status})"))
    processes = family(box, 1)
    box.write("go", "")
    job.ends_with(status)
    assert not any(map(is_alive, processes))
    assert list((box.directory / "tmp").iterdir()) == []


def test_a_child_that_the_shell_gave_us_is_not_the_jobs_to_kill(box):
    box.spawn(
        ["bash", "-c", f"exec {BINARY} --no-python echo hi > >(cat >copy; sleep 0.5; echo end >>copy)"]
    ).ends_with(0)
    wait_until(lambda: (box.directory / "copy").read_text() == "hi\nend\n", patience=20)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
@pytest.mark.parametrize("flags", [[], ["--signals-to-handle=SIGTERM,SIGUSR1,SIGUSR2"]])
def test_user_signals_reach_each_worker_but_not_its_children_and_the_job_goes_on(box, number, flags):
    worker = box.script(f"""
        import subprocess
        loader = subprocess.Popen(["sleep", "999"])
        signal.signal({number}, lambda *_: ready(f"heard{{rank}}"))
        ready()
        wait_for("go")
        assert loader.poll() is None
    """)
    job = box.start("--nodes=2", "--nproc-per-node=2", *flags, worker)
    [box.pid(f"rank{rank}") for rank in range(4)]
    job.send(number)
    [box.pid(f"heard{rank}") for rank in range(4)]
    box.write("go", "")
    job.ends_with(0)


def test_sigterm_on_one_node_gives_every_worker_one_grace_period_with_the_store_up(box):
    still_served = """
    import socket
    socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    print("store", rank)
    """
    nodes = box.static_job(2, "--shutdown-timeout=999", box.script(ON_SIGTERM + still_served))
    box.pid("rank0"), box.pid("rank1")
    nodes[0].send(signal.SIGTERM)
    box.pid("termed0"), box.pid("termed1")
    for node in nodes * 2:
        node.send(signal.SIGTERM)
    with pytest.raises(Exception, match="timed out"):
        nodes[0].process.wait(0.5)
    box.write("go", "")
    for rank, node in enumerate(nodes):
        assert node.ends_with(143).out == f"term {rank}\nsaved {rank}\nstore {rank}\n"


def test_the_grace_period_covers_a_stop_after_a_failure_and_a_process_behind_a_wrapper(box):
    inner = box.script(ON_SIGTERM)
    wrapper = f"if [ $RANK = 0 ]; then {sys.executable} {inner}; fi; until [ -e rank0.pid ]; do sleep .05; done"
    wrapper += "; exit 4"
    job = box.start("--nproc-per-node=2", "--shutdown-timeout=999", "--no-python", "sh", "-c", wrapper)
    box.pid("termed0")
    with pytest.raises(Exception, match="timed out"):
        job.process.wait(4)
    box.write("go", "")
    assert job.ends_with(4).out == "term 0\nsaved 0\n"


def test_a_worker_that_ignores_sigterm_is_killed_after_the_grace_period(box):
    job = box.start(box.script(ON_SIGTERM), env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1})
    worker = box.pid("rank0")
    job.send(signal.SIGTERM)
    assert "did not stop within 1 s" in job.ends_with(143).err
    assert not is_alive(worker)


def test_a_second_ctrl_c_kills_at_once_on_every_node(box):
    nodes = box.static_job(2, "--shutdown-timeout=999", box.script(ON_SIGTERM))
    box.pid("rank0"), box.pid("rank1")
    nodes[1].send(signal.SIGINT)
    box.pid("termed0"), box.pid("termed1")
    nodes[1].send(signal.SIGINT)
    for node in nodes:
        assert "saved" not in node.ends_with(130).out


def test_a_worker_that_outlasts_sigkill_is_named_and_left(box):
    job = box.start("--shutdown-timeout=0", box.script(ON_SIGTERM))
    worker = box.pid("rank0")
    # A tracer that asks for the exit event and never answers it holds a killed process, as a driver can.
    seize, trace_exit = 0x4206, 0x40
    holder = f"import ctypes; c = ctypes.CDLL(None); print(c.ptrace({seize}, {worker}, 0, {trace_exit})); c.pause()"
    tracer = box.spawn([sys.executable, "-uc", f"{holder}; c.pause()"]).wait_for("\n")
    if tracer.out != "0\n":
        pytest.skip("may not trace a process")
    job.send(signal.SIGTERM)
    assert f"pid {worker} (python) outlasted SIGKILL" in job.ends_with(143).err


def test_a_node_whose_workers_are_done_keeps_serving_and_still_obeys_sigterm(box):
    worker = box.script("ready()\nif rank == 1: wait_for('go')")
    nodes = box.static_job(2, "--exit-barrier-timeout=0.1", worker)
    first = box.pid("rank0")
    wait_until(lambda: not is_alive(first))
    with pytest.raises(Exception, match="timed out"):
        nodes[0].process.wait(1)
    nodes[0].send(signal.SIGTERM)
    for node in nodes:
        node.ends_with(143)


def test_a_signal_during_the_checks_ends_them(box):
    box.write("slow.sh", "#!/bin/sh\necho $$ >tmp.pid; mv tmp.pid plugin.pid; exec sleep 999\n")
    config = box.write("c.toml", '[plugin.slow]\ncommand = "./slow.sh"\ntimeout = 999')
    job = box.start("--config", config, "--no-python", "touch", "ran")
    plugin = box.pid("plugin")
    job.send(signal.SIGTERM)
    job.ends_with(143)
    assert not is_alive(plugin)
    assert not box.exists("ran")


def test_nohup_is_respected(box):
    job = box.spawn(["nohup", BINARY, box.script("ready(); wait_for('go')")])
    box.pid("rank0")
    job.send(signal.SIGHUP)
    with pytest.raises(Exception, match="timed out"):
        job.process.wait(0.5)
    box.write("go", "")
    job.ends_with(0)


@unsanitized
def test_a_child_leaves_the_allocator_alone_until_it_execs(box):
    give_gpus(box, 2)
    env = {"LD_PRELOAD": STANDINS / "allocator/liballocator.so.1"}
    job = box.run("--nodes=2", "--strict", "--no-python", "true", env=env)
    assert "preloaded" not in job.err
    job = box.run("--no-python", box.write("no-interpreter", "#!/missing\n"), env=env, status=127)
    assert "its interpreter, was not found" in job.err


def test_a_worker_starts_clean(box):
    """Its own session, our stdin and limits, no other descriptor of ours, and no signal blocked."""
    probe = "read line; echo $line; ulimit -Sn; ls /proc/$$/fd; grep SigBlk /proc/self/status"
    probe += '; cut -d" " -f1,6 /proc/$$/stat'
    command = f'ulimit -Sn 777; echo typed | {BINARY} --no-python sh -c "$0" 9</dev/null'
    *lines, session = box.spawn(["sh", "-c", command, probe]).ends_with(0).out.splitlines()
    assert lines == ["typed", "777", "0", "1", "2", "SigBlk:\t0000000000000000"]
    assert len(set(session.split())) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["missing.py"], 127, "the script missing.py was not found"),
        (["docter"], 127, "did you mean 'doctor'?"),
        (["--no-python", "no-such-program"], 127, "was not found on the PATH"),
        (["--no-python", "./plain"], 126, "./plain is not executable"),
        (["--no-python", "./orphan"], 127, "its interpreter, was not found"),
    ],
)
def test_an_entrypoint_that_cannot_run(box, arguments, status, words):
    box.write("plain", "text")
    box.write("orphan", "#!/no/such/interpreter\n")
    assert words in box.run("--nodes=2", *arguments, status=status).err
