"""Failures in which ranks wait for each other, with no flag: the cause is named, and not a victim."""

import os
import signal
import textwrap

import pytest

from jobs import MEETING


def script(box, body):
    return box.script(MEETING + textwrap.dedent(body))


def fail(box, body, *flags, status=1, env=None):
    """The job, and its report's diagnosis."""
    job = box.run(*flags or ["--nodes=2"], "--report=report.json", script(box, body), status=status, env=env)
    report = job.err[job.err.rindex("gpulaunch: the job failed") :]
    assert report[: report.index("gpulaunch:   | ")].count("\n") <= 15
    return report, box.read_json("report.json")["failure"]["diagnosis"]


def verdict(diagnosis):
    return diagnosis["id"], diagnosis["ranks"], diagnosis["confidence"]


SLEEPER = """
    start()
    for step in range(4):
        if (rank, step) == (2, 2):
            time.sleep(999)
        dist.all_reduce(total)
        total.sum().item()
"""


def check_the_sleeper(box, status, env=None):
    report, diagnosis = fail(box, SLEEPER, "--nodes=3", status=status, env=env)
    assert verdict(diagnosis) == ("ranks.late", [2], "certain")
    assert report.startswith(f"gpulaunch: the job failed because of rank 2 on {os.uname().nodename}#2")
    assert diagnosis["cause"].endswith("alive and never came")
    assert diagnosis["evidence"][0].endswith("`time.sleep(999)`")
    assert "all_reduce number 3 (3 x Float)" in diagnosis["evidence"][1]


def test_a_rank_that_sleeps_past_the_timeout_is_named_with_its_line(box):
    check_the_sleeper(box, 1)


# After a timeout, torch waits four times this long before it aborts.
SOON = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1000}


@pytest.mark.gpu
def test_the_sleeper_over_nccl(box, one_real_gpu):
    check_the_sleeper(box, 134, SOON)


def test_a_rank_that_a_watchdog_aborts_is_asked_beforehand_and_a_bystander_has_not_given_up(box):
    """The lines and their order are those of torch 2.11 over NCCL."""
    body = """
        import threading
        def say(words): print(words, file=sys.stderr)
        def watchdog():
            time.sleep(1)
            say("[rank0]:[E1229 ProcessGroupNCCL.cpp:689] Watchdog caught collective operation timeout")
            wait_for(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]) + "/stacks.txt"); time.sleep(2)
            traceback = "Traceback (most recent call last):\\n  File x\\n"
            say(traceback + "DistBackendError: NCCL communicator was aborted on rank 0.")
            os.abort()
        start(200)
        dist.all_reduce(total)
        if rank == 1:
            say("[rank1]:[E1229 ProcessGroupNCCL.cpp:1914] Received a dump signal due to a collective timeout")
            time.sleep(999)
        threading.Thread(target=watchdog).start()
        dist.all_reduce(total)
    """
    _, diagnosis = fail(box, body, status=134)
    assert verdict(diagnosis) == ("ranks.late", [1], "certain")
    assert diagnosis["cause"].endswith("alive and never came")
    assert "gave up in gloo:all_reduce number 2" in diagnosis["evidence"][1]


def test_a_timeout_counts_though_a_rank_that_it_cut_off_exits_first(box):
    body = """
        start(200)
        group = dist.new_group(timeout=datetime.timedelta(seconds=4 if rank == 0 else 200))
        if rank == 0: atexit.register(time.sleep, 999)
        if rank == 1: atexit.register(time.sleep, 1)
        if rank == 2: time.sleep(999)
        dist.recv(total, 0 if rank == 1 else 2, group)
    """
    report, diagnosis = fail(box, body, "--nodes=3")
    assert "closed by peer" in report
    assert verdict(diagnosis) == ("ranks.late", [2], "certain")


def test_a_timeout_while_rank_0_works_says_so(box):
    body = """
        start()
        while rank == 0:
            print("mapping"); time.sleep(1)
        dist.barrier()
    """
    _, diagnosis = fail(box, body, "--nproc-per-node=2")
    assert diagnosis["cause"] == "rank 1 timed out waiting for rank 0, which was alive and still working"
    assert "longer timeout" in diagnosis["cure"]


DISAGREEMENT = """
    start()
    dist.all_reduce(total)
    dist.broadcast(total, 0) if rank == 1 else dist.all_reduce(total)
    dist.barrier()
"""


def check_the_disagreement(box, status, env=None):
    _, diagnosis = fail(box, DISAGREEMENT, "--nodes=3", status=status, env=env)
    assert verdict(diagnosis) == ("ranks.different_collectives", [1], "certain")
    assert ":broadcast number 2" in diagnosis["cause"]
    assert ":all_reduce number 2" in diagnosis["cause"]


def test_ranks_in_different_collectives_are_shown_each_in_its_own(box):
    check_the_disagreement(box, 1)


@pytest.mark.gpu
def test_the_disagreement_over_nccl(box, one_real_gpu):
    check_the_disagreement(box, 134, SOON)


def test_collectives_of_different_sizes_are_named(box):
    job = box.start("--nodes=2", script(box, "start(); dist.all_reduce(torch.ones(1000 * (rank + 1)))"))
    assert job.process.wait(240) != 0
    assert "must pass the same size and type" in job.err


@pytest.mark.parametrize("layout", ["--nodes=2", "--nproc-per-node=2"])
def test_a_rank_that_ends_early_with_0_is_named(box, layout):
    body = """
        start(200)
        for step in range(5):
            if (rank, step) == (1, 3):
                sys.exit(0)
            dist.all_reduce(total)
    """
    _, diagnosis = fail(box, body, layout)
    assert verdict(diagnosis)[:2] == ("ranks.early_exit", [1])


def test_a_ranks_own_network_error_is_no_lost_peer(box):
    body = """
        start(200)
        if rank == 1:
            atexit.register(time.sleep, 2); atexit.register(dist.destroy_process_group)
            raise ConnectionResetError("could not download shard 42")
        dist.all_reduce(total)
    """
    report, _ = fail(box, body)
    assert report.startswith("gpulaunch: the job failed: rank 1")
    assert "shard 42" in report


def test_a_rank_that_prints_its_reason_and_exits_is_quoted(box):
    body = "start(200); rank == 1 and sys.exit(print('the loss is nan') or 3); dist.all_reduce(total)"
    report, _ = fail(box, body, status=3)
    assert "| The end of its stdout:\ngpulaunch:   | the loss is nan\n" in report


def test_a_world_size_of_the_scripts_own_is_named_early_and_at_the_end(box):
    words = "the script waits for 4 ranks, and the job has 2"
    box.start("--nproc-per-node=2", script(box, "start(999, world_size=4, rank=rank)")).wait_for(f"warning: {words}")
    report, diagnosis = fail(box, "start(3, world_size=4, rank=rank)", "--nproc-per-node=2")
    assert diagnosis["cause"] == words
    assert "/2; beside it were set 0, 1" in report


def test_ranks_that_take_the_local_rank_for_their_own_are_named(box):
    _, diagnosis = fail(box, "start(3, world_size=2, rank=int(os.environ['LOCAL_RANK']))")
    assert diagnosis["cause"] == "ranks 0-1 each joined the process group as rank 0"


def test_a_stale_lock_is_named_and_a_running_builds_is_not(box):
    waiter = box.script("""
        from torch.utils.file_baton import FileBaton
        baton = FileBaton(sys.argv[1])
        if baton.try_acquire():
            wait_for("go")
            baton.release()
        else:
            ready(sys.argv[1])
            baton.wait()
    """)
    healthy = box.start("--nproc-per-node=2", waiter, "fresh")
    box.pid("fresh")
    lock = box.write("stale", "")
    os.utime(lock, (0, lock.stat().st_mtime - 3 * 3600))
    stuck = box.start(waiter, "stale").wait_for(f"waits for the lock file {lock}")
    assert "which is 3 h old" in stuck.err
    box.write("go", "")
    assert "lock" not in healthy.ends_with(0).err


def test_an_error_that_a_handler_swallows_is_named(box):
    body = """
        start()
        try:
            assert rank == 0, "a bad batch"
            dist.all_reduce(total)
        except AssertionError:
            time.sleep(999)
    """
    assert fail(box, body)[1]["cause"] == "rank 1 left the others, to handle AssertionError: a bad batch"


def test_a_stopped_rank_is_the_cause_of_the_others_timeout(box):
    body = "start(); dist.barrier(); rank == 0 and os.kill(os.getpid(), signal.SIGSTOP); dist.barrier()"
    assert verdict(fail(box, body)[1]) == ("ranks.stopped", [0], "certain")


# A signal brings the first back to Python, and not the second.
@pytest.mark.parametrize("wait", ["time.sleep(998)", "os.read(os.pipe()[0], 1)"])
def test_a_data_loader_that_hangs_gives_its_own_line(box, wait):
    body = f"""
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                if (rank, index) == (1, 2):
                    {wait}
                return index
        start()
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
            dist.all_reduce(total)
    """
    _, diagnosis = fail(box, body)
    assert diagnosis["cause"].endswith("rank 1, which waited for data")
    assert diagnosis["evidence"][0].endswith(f"`{wait}`")


def test_the_hang_report_blames_the_ranks_that_are_behind_though_they_are_most(box):
    body = """
        start(200)
        for step in range(4):
            if rank > 0 and step == 3:
                time.sleep(999)
            dist.all_reduce(total)
    """
    # Their imports are silent, and on busy cores could outlast the timeout.
    ticking = "import subprocess; subprocess.Popen(f'until [ -e rank{rank}.pid ]; do sleep 1; echo; done', shell=True)"
    job = box.run("--nodes=3", "--hang-timeout=8", box.script(ticking + MEETING + textwrap.dedent(body)), status=75)
    assert "The odd ones out are ranks 1-2" in job.err


def test_the_first_line_has_the_signal_while_survivors_linger(box):
    worker = box.script("signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); time.sleep(999)")
    job = box.start("--nproc-per-node=2", "--shutdown-timeout=999", worker)
    box.pid("rank0")
    os.kill(box.pid("rank1"), signal.SIGKILL)
    job.wait_for(f"rank 1 on {os.uname().nodename} was killed by SIGKILL")
    assert job.running


@pytest.mark.parametrize(
    "sabotage",
    [
        "[os.remove(name) for name in glob.glob('[01].*')]",
        "[pathlib.Path(f'{r}.{name}').write_bytes(os.urandom(99999)) for r in '01' for name in NOTES]",
        """[pathlib.Path(f'{r}.last').write_text('{"collectives": [' * 999) for r in '01']""",
        "[os.mkfifo(f'{r}.{name}') for r in '01' for name in ('last', 'answer', 'count')]",
    ],
    ids=["missing", "junk", "cut short", "pipes"],
)
def test_bad_evidence_hides_neither_the_error_nor_the_status(box, sabotage):
    worker = box.script(f"""
        import glob
        NOTES = "pid stack last answer count".split()
        ready()
        if rank == 0:
            import ctypes; ctypes.PyDLL(None).sleep(999); time.sleep(999)
        wait_for("rank0.pid")
        os.chdir(*glob.glob("tmp/*/watch"))
        {sabotage}
        print("RuntimeError: [gloo/transport] Timed out", file=sys.stderr)
        sys.exit(7)
    """)
    assert "| RuntimeError: [gloo/transport] Timed out" in box.run("--nproc-per-node=2", worker, status=7).err


def test_a_healthy_job_says_three_lines_though_a_rank_is_slow(box):
    body = "start(200); time.sleep(12 * rank); dist.all_reduce(total); dist.destroy_process_group()"
    said = box.run("--nodes=2", script(box, body)).err.splitlines()
    said = [line for line in said if line.startswith("gpulaunch")]
    assert len(said) == 3
    assert said[0].startswith("gpulaunch: 2 workers on 2 nodes, all on this machine")


SEEN = """
    import faulthandler, os, sys
    print(faulthandler.is_enabled(), len(os.listdir("/proc/self/task")), "_gpulaunch_watch" in sys.modules)
    print(sorted(name for name in os.environ if "WATCH" in name or name == "PYTHONPATH"))
"""


def test_the_hook_leaves_no_variable_or_thread_and_watch_off_leaves_nothing(box):
    assert box.run(box.write("w.py", SEEN)).out == "True 1 True\n[]\n"
    assert box.run("--watch=off", "w.py").out == "False 1 False\n[]\n"
    assert box.run("w.py", env={"PYTHONFAULTHANDLER": ""}).out == "False 1 True\n[]\n"
    assert box.run("--no-python", "sh", "-c", "echo ${PYTHONPATH:-own}").out == "own\n"


def test_a_script_that_closes_every_descriptor_keeps_its_files_whole(box):
    worker = box.script("""
        os.closerange(3, 1024)
        files = [open(f"file{rank}.{number}", "w") for number in range(20)]
        ready()
        wait_for("rank0.pid"), wait_for("rank1.pid")
        sys.exit(5) if rank == 1 else time.sleep(999)
    """)
    box.run("--nproc-per-node=2", worker, status=5)
    assert [path.read_bytes() for path in box.directory.glob("file*")] == [b""] * 40
