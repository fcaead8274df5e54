"""TORCHELASTIC_ENABLE_FILE_TIMER, with PyTorch's own client."""

import pytest

ENABLED = {"TORCHELASTIC_ENABLE_FILE_TIMER": 1}
TIMER = """
from torch.distributed.elastic import timer
def expires(after, scope, number=signal.SIGKILL):
    return timer.expires(after, scope, timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], number))
"""


def test_an_expired_timer_names_its_rank_and_scope_and_the_rank_that_it_waited_for(box):
    worker = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(200):
    with expires(60, "fine"):
        pass
dist.barrier()
if rank == 0:
    time.sleep(999)
with expires(2, "all-reduce <1>"):
    dist.all_reduce(torch.ones(1))
"""
    job = box.run("--nodes=2", "--report=r.json", box.script(TIMER + worker), env=ENABLED, status=75)
    assert "the timer 'all-reduce <1>' of rank 1 on" in job.err
    assert "time.sleep(999)" in job.err
    assert box.read_json("r.json")["failure"]["diagnosis"]["ranks"] == [0]


@pytest.mark.parametrize("flag", ["--watch=on", "--watch=off"])
def test_a_childs_timer_sends_its_own_signal_and_the_job_can_restart(box, flag):
    worker = """
print(os.environ["TORCHELASTIC_TIMER_FILE"])
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    with expires(0, "only a warning", 0):
        wait_for("go")
elif os.fork() == 0:
    signal.signal(signal.SIGUSR2, lambda *_: (print("got SIGUSR2"), os._exit(0)))
    with expires(0.1, "loading", signal.SIGUSR2):
        time.sleep(999)
else:
    os.wait()
"""
    box.write("timers", "")
    job = box.start(
        flag, "--max-restarts=1", box.script(TIMER + worker), env=ENABLED | {"TORCHELASTIC_TIMER_FILE": "timers"}
    )
    job.wait_for("the timer 'only a warning' of rank 0")
    box.write("go", "")
    assert job.ends_with(0).out.splitlines() == ["timers", "got SIGUSR2", "timers"]
    assert "the timer 'loading' of rank 0" in job.err


def test_junk_and_the_timers_of_other_processes_harm_nobody(box):
    bystander = box.spawn(["sleep", "999"])
    request = f'{{"pid": {bystander.pid}, "scope_id": "s", "expiration_time": 1, "signal": 9}}'
    script = f"printf '%s\\n' junk '{request}' >$TORCHELASTIC_TIMER_FILE; sleep 1"
    assert "timer" not in box.run("--no-python", "sh", "-c", script, env=ENABLED).err
    assert bystander.running


def test_a_file_of_the_users_is_not_taken_for_the_pipe(box):
    notes = box.write("notes", "mine")
    job = box.run("--no-python", "true", env=ENABLED | {"TORCHELASTIC_TIMER_FILE": "notes"}, status=70)
    assert "notes: File exists" in job.err
    assert notes.read_text() == "mine"
