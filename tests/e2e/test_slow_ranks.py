"""Slow ranks and long waits in real training loops, and silence in healthy ones."""

import os
import socket
import time

import pytest

from harness import wait_until
from jobs import MEETING, events, finish, job_status, observations, start_training

HEALTHY = ["ddp", "fsdp", "pipeline", "subgroups", "uneven", "gathers", "saves", "evaluates"]
# For a longer soak.
HEALTHY_SECONDS = int(os.environ.get("GPULAUNCH_TESTS_SOAK_SECONDS", "75"))


def check_that_the_slow_rank_is_named(box, kind, where, share, source):
    job = start_training(box, 3, kind, "--pause=0.2")
    box.write("slow", f"1 {where} {share}")
    (named,) = wait_until(lambda: observations(box), "a slow rank")
    assert (named["event"], named["id"], named["ranks"]) == ("warning", "watch.slow_rank", [1])
    assert named["late_on"] == ("unknown" if kind == "graphs" else where)
    assert 0.06 * 0.2 < named["seconds"] < 3 * share * 0.2
    assert [(rank["state"] == "slow", rank["source"]) for rank in job_status(box)["ranks"]] == [
        (rank == 1, source) for rank in range(3)
    ]
    box.write("slow", "")
    job.wait_for("has recovered")
    finish(box, job)
    assert [event["id"] for event in observations(box)] == ["watch.slow_rank", "watch.recovered"]
    assert job.err.count("is slow") == 1
    return named["message"]


def test_a_slow_rank_is_named_once_and_so_is_its_recovery(box):
    assert "% of a CPU" in check_that_the_slow_rank_is_named(box, "ddp", "host", 0.5, "python_hook")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "gathers", "unbucketed"])
def test_a_tenth_is_enough(box, kind):
    check_that_the_slow_rank_is_named(box, kind, "host", 0.1, "python_hook")


def test_a_barrier_is_enough_to_compare_ranks(box):
    body = """
start(600)
while True:
    time.sleep(0.3 if rank == 1 else 0.2); dist.barrier()
"""
    box.start("--nodes=2", "--events=events", box.script(MEETING + body))
    box.pid("rank0")
    (named,) = wait_until(lambda: observations(box), "a slow rank")
    assert (named["id"], named["ranks"]) == ("watch.slow_rank", [1])


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["host", "gpu"])
@pytest.mark.parametrize("kind", ["ddp", "graphs"])
def test_the_same_over_nccl(box, whole_gpu, kind, where):
    words = check_that_the_slow_rank_is_named(box, kind, where, 0.1, "nccl_profiler")
    assert "(GPU 0" in words
    assert " MHz" in words


@pytest.mark.gpu
def test_ranks_are_not_compared_by_times_that_nccl_gets_wrong(box, one_real_gpu):
    job = start_training(box, 3, "mixed_graphs")
    wait_until(lambda: all(rank["collectives"] > 120 for rank in job_status(box)["ranks"]), "a whole window of steps")
    assert {(rank["source"], rank["step_seconds"]) for rank in job_status(box)["ranks"]} == {("nccl_profiler", None)}
    assert "give the graph a group of its own" in box.run("status").out
    finish(box, job)
    assert observations(box) == []


def check_that_the_sleeper_is_named_and_the_job_goes_on(box, **options):
    job = start_training(box, 3, "ddp", **options)
    box.write("sleep.1", "")
    (note,) = wait_until(lambda: observations(box, "long_wait"), "a long wait")
    assert (note["event"], note["ranks"]) == ("note", [1])
    assert note["message"].startswith("ranks 0, 2 have waited 3")
    assert "in all_reduce number " in note["message"]
    assert "time.sleep(40)" in note["message"]
    wait_until(lambda: not box.exists("sleep.1"), "the sleeper to wake")
    finish(box, job)
    assert "gpulaunch: warning" not in job.err


def test_a_rank_that_sleeps_is_named_with_its_line_and_the_job_goes_on(box):
    check_that_the_sleeper_is_named_and_the_job_goes_on(box)


@pytest.mark.gpu
@pytest.mark.parametrize("env", [{}, {"NCCL_PROFILER_PLUGIN": "none"}])
def test_the_same_over_nccl_with_and_without_the_profiler(box, one_real_gpu, env):
    check_that_the_sleeper_is_named_and_the_job_goes_on(box, env=env)


def test_printing_does_not_hide_a_hang(box):
    script = box.script(
        MEETING
        + """
import threading
def chatter():
    while True:
        print("alive", flush=True); time.sleep(0.5)
threading.Thread(target=chatter, daemon=True).start()
start(600)
dist.all_reduce(total)
time.sleep(999) if rank == 1 else dist.all_reduce(total)
"""
    )
    job = box.run("--nodes=2", "--hang-timeout=20", script, status=75)
    assert "no worker made progress for 20 s. The odd one out is rank 1" in job.err


def check_that_rank_0_may_save_after_the_others_have_left(box):
    body = """
start(600)
for _ in range(20):
    dist.all_reduce(total); total.cpu(); time.sleep(0.1)
dist.barrier()
time.sleep(40) if rank == 0 else dist.destroy_process_group()
"""
    box.run("--nodes=2", "--events=events", box.script(MEETING + body))
    assert observations(box) == []


def test_rank_0_may_save_after_the_others_have_left(box):
    check_that_rank_0_may_save_after_the_others_have_left(box)


@pytest.mark.gpu
@pytest.mark.parametrize("profiler", [None, "none"])
def test_it_may_over_nccl_too(box, one_real_gpu, profiler):
    box.env["NCCL_PROFILER_PLUGIN"] = profiler
    check_that_rank_0_may_save_after_the_others_have_left(box)


def check_that_a_wait_for_a_rank_that_has_exited_ends_the_job(box):
    """Over shared memory or RDMA nobody notices an exit. Here, its sockets stay open in a message that nobody reads."""
    body = """
start(600)
for _ in range(20):
    dist.all_reduce(total); total.cpu(); time.sleep(0.1)
if rank == 1:
    import socket
    sockets = [int(fd.name) for fd in pathlib.Path("/proc/self/fd").iterdir() if fd.is_socket()]
    (keeper := socket.socket(socket.AF_UNIX)).connect(chr(0) + sys.argv[1])
    socket.send_fds(keeper, [b"x"], sockets)
    os._exit(0)
dist.all_reduce(total); total.cpu()
"""
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.bind(f"\0keeper-{os.getpid()}")
        keeper.listen()
        job = box.run("--nodes=2", box.script(MEETING + body), f"keeper-{os.getpid()}", status=75)
    assert "in all_reduce number 21, and rank 1 had exited" in job.err


def test_a_job_that_waits_for_a_rank_that_has_exited_is_stopped(box):
    check_that_a_wait_for_a_rank_that_has_exited_ends_the_job(box)


@pytest.mark.gpu
def test_and_so_is_one_over_nccl(box, one_real_gpu):
    check_that_a_wait_for_a_rank_that_has_exited_ends_the_job(box)


def check_that_nothing_is_said(box, kind, *options):
    job = start_training(box, 4, kind, *options)
    time.sleep(HEALTHY_SECONDS)
    assert all(rank["collectives"] > 30 for rank in job_status(box)["ranks"])
    finish(box, job)
    assert [event for event in events(box) if event["event"] in ("warning", "monitored")] == []
    notes = [(event["id"], event["ranks"]) for event in observations(box)]
    assert notes[:1] == [("watch.long_wait", [0])] * (kind == "saves")


@pytest.mark.slow
@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_job_raises_no_alarm(box, kind):
    check_that_nothing_is_said(box, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_nor_does_one_on_busy_cores(box, kind):
    box.busy_the_cores(len(os.sched_getaffinity(0)))
    check_that_nothing_is_said(box, kind, "--pause=0", "--width=384")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*HEALTHY, "graphs"])
def test_nor_does_one_over_nccl(box, whole_gpu, kind):
    check_that_nothing_is_said(box, kind)
