"""A worker gives its stack whatever it is doing, and comes to no harm by it."""

import os

import pytest

from jobs import MEETING, finish, job_status

# With torch, the hook has a thread that answers.
with_and_without_torch = pytest.mark.parametrize("imports", ["import torch", ""])

# Reading these frames without the GIL crashes Python 3.11 about one time in five.
BUSY = """
import importlib, threading
def import_for_ever():
    while True:
        for name in ["argparse", "dataclasses", "textwrap"]:
            sys.modules.pop(name, None); importlib.import_module(name)
threading.Thread(target=import_for_ever, daemon=True).start()
"""


@with_and_without_torch
def test_a_busy_worker_survives_every_look_at_its_stack(box, imports):
    job = box.start(box.script(f"{imports}{BUSY}ready(); wait_for('go'); os._exit(0)"))
    box.pid("rank0")
    for _ in range(30):
        (stack,) = job_status(box, "--stacks")["stacks"]
        assert stack["place"].startswith("worker.py:")
        assert "import_for_ever" not in stack["stack"]
        assert "sitecustomize" not in stack["stack"]
    finish(box, job)


@with_and_without_torch
def test_a_busy_worker_lives_to_save_when_its_peer_fails(box, imports):
    script = box.script(f"""{imports}
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if rank == 1:
    wait_for(attempt + ".pid"); os.kill(os.getpid(), signal.SIGKILL)
signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"saved\\n"), os._exit(0)))
{BUSY}
time.sleep(0.1); ready(attempt); time.sleep(999)
""")
    job = box.run("--nproc-per-node=2", "--max-restarts=19", "--log-dir=logs", script, status=137)
    assert job.out == "saved\n" * 20
    assert any("import_for_ever" in stacks.read_text() for stacks in box.directory.glob("logs/*/*/0/stacks.txt"))


@with_and_without_torch
def test_a_worker_that_never_returns_to_python_gives_its_stack_and_its_call_goes_on(box, imports):
    os.mkfifo(box.directory / "pipe")
    script = box.script(f"""{imports}
import ctypes
pipe, holding_the_gil = os.open("pipe", os.O_RDWR), ctypes.PyDLL(None)
ready(); print(holding_the_gil.read(pipe, ctypes.create_string_buffer(9), 9))
""")
    job = box.start(script)
    box.pid("rank0")
    (stack,) = job_status(box, "--stacks")["stacks"]
    assert "holding_the_gil.read" in stack["place"]
    (box.directory / "pipe").write_text("abc")
    assert job.ends_with(0).out == "3\n"


def test_a_rank_in_an_uninterruptible_wait_is_named(box):
    # posix_spawn waits so until its child has opened the pipe, and ctypes lets the hook's thread run meanwhile.
    os.mkfifo(box.directory / "pipe")
    script = box.script(f"""{MEETING}
import ctypes
start()
dist.all_reduce(total)
if rank == 1:
    libc, actions = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.posix_spawn_file_actions_addopen(actions, 0, b"pipe", os.O_RDONLY, 0)
    libc.posix_spawn(None, b"/bin/true", actions, None, (ctypes.c_char_p * 2)(b"true"), None)
dist.all_reduce(total)
""")
    box.run("--nodes=2", "--shutdown-timeout=1", "--report=report.json", script, status=1)
    diagnosis = box.read_json("report.json")["failure"]["diagnosis"]
    assert (diagnosis["id"], diagnosis["ranks"]) == ("ranks.blocked", [1])


def test_an_abort_beside_a_busy_thread_is_reported_as_an_abort(box):
    script = box.script(f"import ctypes{BUSY}time.sleep(0.1); ctypes.CDLL(None).abort()")
    for _ in range(30):
        assert "killed by SIGABRT" in box.run(script, status=134).err


def test_the_abort_of_a_forked_child_is_not_taken_for_the_workers_signal(box):
    script = box.script("""
        import ctypes, faulthandler
        os.waitpid(os.fork() or os.abort(), 0)
        faulthandler.enable(); ctypes.string_at(0)
    """)
    assert "killed by SIGSEGV" in box.run(script, status=139).err
