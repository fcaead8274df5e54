"""Stopped workers, ranks that never come, and --hang-timeout."""

import os
import signal

import pytest

from jobs import WORKER

# On busy cores the start could outlast any timeout, so something prints meanwhile.
START = """
    import subprocess
    ticker = subprocess.Popen("while sleep 1; do echo >&2; done", shell=True)
    import torch, torch.distributed as dist
    on_gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    total = torch.ones(1, device="cuda" if on_gpu else "cpu")
    dist.barrier()
    ticker.kill()
"""

ONE_RANK_SLEEPS = """
    for step in range(4):
        if (rank, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 2, "0"):
            time.sleep(999)
        dist.all_reduce(total)
        total.item()
    print("finished", total.item())
    dist.destroy_process_group()
"""


def check_that_the_sleeper_is_named_and_the_job_restarts(box):
    job = box.run(
        "--nodes=3", "--hang-timeout=15", "--max-restarts=1", "--log-dir=logs", box.script(START + ONE_RANK_SLEEPS)
    )
    assert "the job hung: no worker made progress for 15 s. The odd one out is rank 1, on" in job.err
    sleeper, others = job.err.split("| rank 1")[1].split("| ranks 0, 2")
    assert 'worker.py", line 22 in <module>\ngpulaunch:   |     time.sleep(999)' in sleeper
    assert "all_reduce number" in others
    assert job.out == "finished 81.0\n" * 3
    assert len(list(box.directory.glob("logs/*/attempt_0/0/flight_recorder_*"))) == 3
    return job


def test_the_rank_that_sleeps_is_named_with_its_line_and_the_job_restarts(box):
    check_that_the_sleeper_is_named_and_the_job_restarts(box)


@pytest.mark.gpu
def test_the_same_over_nccl(box, one_real_gpu):
    assert "NCCL's status" in check_that_the_sleeper_is_named_and_the_job_restarts(box).err


def test_nccls_own_status_follows_the_stacks(box):
    # As NCCL's src/ras/client_support.cc: it listens at NCCL_RAS_ADDR, answers in parts as its peers do, and closes.
    script = box.script("""
        import socket
        host, port = os.environ["NCCL_RAS_ADDR"].split(":")
        with socket.create_server((host, int(port))) as server, server.accept()[0] as client:
            assert client.recv(100).lower() == b"status\\n"
            client.sendall(b"Job summary\\n===========\\n\\n")
            time.sleep(1)
            client.sendall(b"#0-0 (1a2b) MISMATCH\\n")
        time.sleep(999)
    """)
    job = box.run("--hang-timeout=5", script, status=75)
    assert "| NCCL's status:\ngpulaunch:   |   Job summary\ngpulaunch:   |   #0-0 (1a2b) MISMATCH\n" in job.err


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
    script = box.script(f"{START}\n    for _ in range(12): {progress}; time.sleep(1)\n    os._exit(0)")
    box.run("--nodes=2", "--hang-timeout=5", script)


def test_a_preloaded_worker_gives_its_stack_without_our_frames(box):
    job = box.run("--hang-timeout=3", "--preload=json", box.script("time.sleep(999)"), status=75)
    assert "time.sleep(999)" in job.err
    assert job.err.count("File ") == 1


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
