"""The watch stays out where it is not safe, and a job outlasts any damage to it."""

import contextlib
import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from harness import BUILD, DUMP_ENV, children, on_standins, wait_until
from jobs import LOOPS, MEETING, WORKER, finish, job_status, signal_all, start_training, tree_of
from machines import give_gpus


def weights(job):
    (agreed,) = {line for line in job.ends_with(0).out.splitlines() if line.startswith("weights")}
    return agreed


def watch_directories(box):
    return list(box.directory.glob("tmp/*/watch"))


def monitors_of(job):
    found = []
    for pid in tree_of(job.pid):
        with contextlib.suppress(OSError):
            found += [pid] * Path(f"/proc/{pid}/cmdline").read_text().endswith("\0health\0")
    return found


def check_that_harm_changes_nothing(box, *harms):
    loop = ["ddp", "--steps=150", "--pause=0.05"]
    job = start_training(box, 2, *loop)
    for harm in harms:
        harm(job)
    assert weights(job) == weights(box.start("--nodes=2", "--watch=off", LOOPS, *loop))
    assert "is slow" not in job.err


def test_the_job_outlasts_a_frozen_hook_and_a_watch_whose_files_are_gone(box):
    def harm(_job):
        first, second = watch_directories(box)
        # The hook's thread blocks for good on opening this.
        for rank in range(2):
            wait_until(lambda rank=rank: not (first / f"{rank}.progress.partial").exists())
            os.mkfifo(first / f"{rank}.progress.partial")
        shutil.rmtree(second, ignore_errors=True)

    check_that_harm_changes_nothing(box, harm)


def test_the_job_outlasts_frozen_agents(box):
    def freeze(job):
        workers = {box.pid("rank0"), box.pid("rank1")}
        agents = [pid for pid in tree_of(job.pid) if workers & set(children(pid))]
        assert len(agents) == 2
        signal_all(agents, signal.SIGSTOP)
        try:
            wait_until(lambda: all("\tZ" in Path(f"/proc/{pid}/status").read_text() for pid in workers), "the end")
        finally:
            signal_all(agents, signal.SIGCONT)

    check_that_harm_changes_nothing(box, freeze)


@pytest.mark.gpu
def test_the_job_outlasts_a_ring_full_of_junk_and_monitors_that_are_killed_or_frozen(box, one_real_gpu):
    def fill_rings(_job):
        assert [rank["source"] for rank in job_status(box)["ranks"]] == ["nccl_profiler"] * 2
        rings = list(box.directory.glob("tmp/*/watch/?.ring"))
        assert len(rings) == 2
        for ring in rings:
            with ring.open("r+b") as memory:
                memory.write(random.randbytes(ring.stat().st_size))

    def harm_monitors(job):
        first, second = monitors_of(job)
        os.kill(first, signal.SIGKILL)
        os.kill(second, signal.SIGSTOP)

    check_that_harm_changes_nothing(box, fill_rings, harm_monitors)


@pytest.mark.gpu
def test_a_ring_that_nobody_reads_is_written_over(box, whole_gpu):
    script = box.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        os.kill(os.getppid(), signal.SIGSTOP)
        for part in (parts := torch.full((17_000, 1), 1 - rank, device="cuda")):
            dist.broadcast(part, 0)
        assert parts.sum().item() == 17_000
        os.kill(os.getppid(), signal.SIGCONT)
        ready(); wait_for("go")
        dist.destroy_process_group()
    """)
    job = box.start("--nodes=2", script)
    box.pid("rank0")
    wait_until(lambda: [rank["collectives"] for rank in job_status(box)["ranks"]] == [17_000] * 2, "the counts", 20)
    finish(box, job)


@pytest.mark.gpu
def test_a_graph_can_be_captured_while_the_hook_asks_about_a_pending_collective(box, one_real_gpu):
    body = """
start(600)
dist.all_reduce(total)
values, graph = torch.zeros(1, device="cuda").add_(0), torch.cuda.CUDAGraph()
torch.cuda.synchronize()
if rank == 1:
    wait_for("captured")
work = dist.all_reduce(total, async_op=True)
if rank == 0:
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(); wait_for("go"); values.add_(1); graph.capture_end()
    open("captured", "w")
work.wait()
dist.destroy_process_group()
"""
    job = box.start("--nodes=2", box.script(MEETING + body), env={"NCCL_PROFILER_PLUGIN": "none"})
    box.pid("rank0")
    wait_until(lambda: "all_reduce number 2" in box.run("status").out, "the hook to see the wait")
    finish(box, job)


def test_off_leaves_no_trace(box):
    script = box.write("w.py", DUMP_ENV + "    assert not [name for name in sys.modules if 'gpulaunch' in name]")
    box.run("--nproc-per-node=2", "--watch=off", script)
    assert not {"NCCL_PROFILER_PLUGIN", "GPULAUNCH_WATCH_RING"} & set(box.worker_env(0))


def why_no_profiler(box, *flags, **options):
    script = box.write("w.py", DUMP_ENV + "    import time\n    while not os.path.exists('go'): time.sleep(0.01)")
    job = box.start(*flags, "--nproc-per-node=2", script, **options)
    wait_until(lambda: box.exists("env.0.json") or not job.running, "the workers")
    reason = wait_until(lambda: job_status(box)["nodes"][0]["why_no_profiler"], "the reason")
    assert f"The NCCL profiler times nothing: {reason}" in box.run("status").out
    finish(box, job)
    assert "GPULAUNCH_WATCH_RING" not in box.worker_env(0)
    assert "warning" not in job.err
    return reason


@on_standins
@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--watch=full"], {"NCCL_PROFILER_PLUGIN": "inspector"}, "NCCL_PROFILER_PLUGIN is inspector"),
        ([], {"STANDIN_NCCL_VERSION": 23102}, "not known to be safe with NCCL 2.31.2"),
        (["--watch=full"], {"STANDIN_NCCL_VERSION": 22605}, "cannot time its kernels"),
        (["--watch=full"], {}, "gave it no times"),
        (["--watch=full"], {"STANDIN_PROFILER_CRASHES": 1}, "failed with it loaded"),
        (["--watch=full", "--check=off"], {}, "collective"),
    ],
)
def test_the_profiler_stays_out_and_status_says_why(box, flags, env, words):
    give_gpus(box, 2)
    assert words in why_no_profiler(box, *flags, env=env)
    assert box.worker_env(0).get("NCCL_PROFILER_PLUGIN") == env.get("NCCL_PROFILER_PLUGIN")


@on_standins
@pytest.mark.parametrize("name", ["libnccl-profiler.so", "libnccl-net.so"])
def test_it_gives_way_to_a_profiler_that_nccl_would_find_by_itself(box, name):
    give_gpus(box, 2)
    shutil.copy(BUILD / "libnccl-profiler-gpulaunch.so", box.write(f"theirs/{name}", ""))
    env = {"LD_LIBRARY_PATH": f"{box.env['LD_LIBRARY_PATH']}:{box.directory}/theirs"}
    assert f"{name} is another profiler" in why_no_profiler(box, "--watch=full", env=env)


@on_standins
def test_and_to_one_in_nccls_configuration(box):
    give_gpus(box, 2)
    env = {"NCCL_CONF_FILE": box.write("nccl.conf", "NCCL_PROFILER_PLUGIN=inspector\n")}
    assert "is inspector" in why_no_profiler(box, "--watch=full", env=env)


@on_standins
@pytest.mark.parametrize(
    ("mount", "words"),
    [("-o size=64m tmpfs /dev/shm", "/dev/shm is too small"), ("-o noexec tmpfs tmp", "no library can be loaded")],
)
def test_it_stays_out_of_a_cramped_container(box, lab, mount, words):
    give_gpus(box, 2)
    host = lab.host("a")
    host.sh(f"cd {box.directory}; mount -t tmpfs {mount}")
    job = box.start("--watch=full", "--nproc-per-node=2", box.script(WORKER), on=host)
    box.pid("0.1")
    wait_until(lambda: words in box.run("status", on=host).out, words, 30)
    finish(box, job)


def test_the_hook_frees_nothing_of_torchs_while_python_ends(box):
    body = """
        import atexit, gc

        class Garbage:
            def __del__(self, main=os.getpid(), thread=__import__("threading").get_native_id):
                while thread() != main:
                    self.matrix @ self.matrix

        @atexit.register
        def leave_garbage_to_the_next_thread_that_allocates():
            garbage = Garbage()
            garbage.matrix, garbage.cycle = torch.ones(200, 200), garbage
            del garbage
            gc.set_threshold(1)
            time.sleep(1)

        import torch
        gc.set_threshold(10**9)
        gc.collect()
    """
    box.run("--preload=off", box.script(body))
