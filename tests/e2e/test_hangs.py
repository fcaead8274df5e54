"""Stopped workers, ranks that never come, and --hang-timeout."""

import os
import signal

import pytest

from jobs import WORKER

ONE_RANK_SLEEPS = """
    import torch, torch.distributed as dist
    on_gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    total = torch.ones(1, device="cuda" if on_gpu else "cpu")
    for step in range(4):
        if (rank, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 2, "0"):
            time.sleep(999)
        dist.all_reduce(total)
        total.item()
    print("finished", total.item())
    dist.destroy_process_group()
"""


def check_that_the_sleeper_is_named_and_the_job_restarts(box, *flags):
    flags = ["--nodes=3", "--hang-timeout=15", "--max-restarts=1", "--log-dir=logs", *flags]
    job = box.run(*flags, box.script(ONE_RANK_SLEEPS))
    assert "the job hung: no worker made progress for 15 s. The odd one out is rank 1, on" in job.err
    sleeper, others = job.err.split("| rank 1")[1].split("| ranks 0, 2")
    assert 'worker.py", line 17 in <module>\ngpulaunch:   |     time.sleep(999)' in sleeper
    assert "all_reduce number" in others
    assert job.out == "finished 81.0\n" * 3
    assert len(list(box.directory.glob("logs/*/attempt_0/0/flight_recorder_*"))) == 3
    return job


def test_the_rank_that_sleeps_is_named_with_its_line_and_the_job_restarts(box):
    check_that_the_sleeper_is_named_and_the_job_restarts(box, "--preload=torch")


@pytest.mark.gpu
def test_the_same_over_nccl(box):
    box.env |= {"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH")}
    job = check_that_the_sleeper_is_named_and_the_job_restarts(box)
    print(job.err)
    assert "NCCL's status" in job.err


def test_a_worker_that_holds_the_gil_still_gives_its_stack_and_the_users_sitecustomize_runs(box):
    box.write("mine/sitecustomize.py", "import builtins; builtins.customised = True")
    script = box.script("""
        print(customised, os.environ["PYTHONPATH"], [entry for entry in sys.path if "gpulaunch-" in entry])
        import ctypes
        while True: ctypes.PyDLL(None).pause()
    """)
    job = box.run("--hang-timeout=3", script, env={"PYTHONPATH": "mine"}, status=75)
    assert job.out == "True mine []\n"
    assert "ctypes.PyDLL(None).pause()" in job.err


@pytest.mark.parametrize("progress", ["print(rank) if rank == 0 else None", "dist.barrier()"])
def test_output_of_any_rank_or_a_collective_is_progress(box, progress):
    script = box.script(f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(10):
            {progress}
            time.sleep(1)
    """)
    box.run("--nodes=2", "--hang-timeout=5", "--preload=torch", script)


def test_without_the_flag_nothing_is_put_in_the_workers(box):
    script = box.write("w.py", "import os, sys; print('PYTHONPATH' in os.environ, 'faulthandler' in sys.modules)")
    assert box.run(script).out == "False False\n"


def test_a_stopped_worker_is_named(box):
    job = box.start("--nodes=2", box.script(WORKER))
    os.kill(box.pid("0.1"), signal.SIGSTOP)
    job.wait_for(f"so the others will wait: rank 1 on {os.uname().nodename}#1")
    os.kill(box.pid("0.1"), signal.SIGCONT)
    box.write("go", "")
    job.ends_with(0)


def test_a_rank_that_never_reaches_init_process_group_is_named(box):
    script = box.script("""
        if rank == 1:
            wait_for("go")
        import torch.distributed as dist
        dist.init_process_group("gloo")
    """)
    job = box.start("--nodes=2", script).wait_for(f"in init_process_group for rank 1 on {os.uname().nodename}#1\n")
    box.write("go", "")
    job.ends_with(0)
