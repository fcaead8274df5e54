"""A planned stop, ahead of the time limit."""

import signal
import time

import pytest

from harness import TRAIN
from jobs import events

SAVES = """
def save(number, _):
    pathlib.Path(f"saved{rank}").write_text(signal.Signals(number).name)
    sys.exit(0)
"""
SAVES_ON_USR1 = SAVES + "signal.signal(signal.SIGUSR1, save); ready(); time.sleep(999)"


def stop_of(box):
    stop = box.read_json("r.json")["stop"]
    return {end: stop[end]["ranks"] for end in ("in_time", "no_handler", "failed", "killed")}


@pytest.mark.slow
def test_both_workers_save_and_both_nodes_say_unfinished_before_the_limit(box):
    started = time.monotonic()
    nodes = box.static_job(2, "--time-limit=10", "--stop-before=5", "--stop-signal=USR1", box.script(SAVES_ON_USR1))
    for node in nodes:
        assert "ranks 0-1 ended in time" in node.ends_with(124).err
    assert 5 < time.monotonic() - started < 10
    assert [(box.directory / f"saved{rank}").read_text() for rank in (0, 1)] == ["SIGUSR1"] * 2


def test_the_report_tells_the_ranks_apart_and_no_restart_follows(box):
    body = """
if rank == 0:
    # As a data loader would, it dies of the signal.
    if (loader := os.fork()) == 0:
        time.sleep(999)
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), sys.exit(os.waitpid(loader, os.WNOHANG)[0] != 0)))
elif 1 < rank < 5:
    signal.signal(signal.SIGTERM, {2: lambda *_: sys.exit(3), 3: lambda *_: None, 4: lambda *_: sys.exit(143)}[rank])
while rank != 5:
    time.sleep(999)
"""
    flags = [
        "--time-limit=0:16",
        "--stop-before=4",
        "--max-restarts=3",
        "--report=r.json",
        "--events=events",
        "--html=job.html",
    ]
    job = box.run("--nodes=2", "--nproc-per-node=3", "--check=off", *flags, box.script(body), status=124)
    assert stop_of(box) == {"in_time": [0, 4, 5], "no_handler": [1], "failed": [2], "killed": [3]}
    assert "worker.py had no handler for SIGTERM" in job.err
    kinds = [event["event"] for event in events(box)]
    assert (kinds.count("started"), kinds.count("restarting"), events(box)[-1]["status"]) == (1, 0, 124)
    assert "<h1>Unfinished" in (box.directory / "job.html").read_text()


def test_the_signal_reaches_a_script_behind_a_wrapper(box):
    wrapper = box.write("run.sh", f"#!/bin/bash\ntrap 'echo left' EXIT\npython3 {box.script(SAVES_ON_USR1)}\n")
    plain = box.write("plain.sh", "#!/bin/sh\npython3 worker.py | cat\n>after")
    flags = ["--time-limit=1m", "--stop-before=50s", "--stop-signal=10", "--check=off", "--no-python"]
    for job in [box.start(*flags, "--nodes=1", wrapper), box.start(*flags, "env", "RANK=1", plain)]:
        assert "rank 0 ended in time" in job.ends_with(124).err
    assert all(map(box.exists, ["saved0", "saved1", "after"]))


def test_the_earliest_limit_stops_an_elastic_job_on_every_node(box):
    flags = ["--nodes=1:2", "--rdzv-endpoint=127.0.0.1:29400", "--stop-signal=sigusr1", "--stop-before=1m"]
    box.env["GPULAUNCH_CHECK"] = "off"
    first = box.start(*flags, "--time-limit=1-00:00:00", box.script(SAVES_ON_USR1)).wait_for("waiting")
    second = box.start(*flags, "--time-limit=1m10s", "worker.py")
    first.ends_with(124), second.ends_with(124)
    assert all(map(box.exists, ["saved0", "saved1"]))


def test_a_stop_signal_cuts_the_time_to_save_short(box):
    script = box.script("signal.signal(signal.SIGUSR1, lambda *_: ready('saving'))\nwhile True: time.sleep(999)")
    flags = ["--time-limit=1000", "--stop-before=990", "--check=off", "--stop-signal=USR1", "--shutdown-timeout=1"]
    job = box.start(*flags, script)
    box.pid("saving")
    job.send(signal.SIGTERM)
    job.ends_with(124, patience=60)


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("sys.exit(3)", 3), ("sys.exit(124)", 124)])
def test_a_job_that_ends_before_the_signal_ends_as_ever(box, body, status):
    job = box.run("--time-limit=4:00:00", "--report=r.json", box.script(body), status=status)
    assert (box.read_json("r.json")["stop"], "unfinished" in job.err) == (None, False)


def test_slurms_end_time_counts_without_scontrol_and_only_with_a_flag(box):
    env = {"SLURM_JOB_ID": 7, "SLURM_JOB_END_TIME": int(time.time()) + 71, "PATH": box.env["PATH"].split(":")[0]}
    unasked = box.start(box.script("wait_for('go')", "waits.py"), env=env)
    job = box.run(
        "--stop-before=60", "--check=off", "--stop-signal=USR1", box.script(SAVES_ON_USR1), env=env, status=124
    )
    assert "before Slurm's time limit" in job.err
    box.write("go", "")
    unasked.ends_with(0)


def test_an_unknown_limit_is_a_warning(box):
    env = {"SLURM_JOB_ID": 7, "PATH": box.env["PATH"].split(":")[0]}
    job = box.start("--stop-signal=USR1", box.script("wait_for('go')"), env=env).wait_for("time limit is unknown")
    box.write("go", "")
    job.ends_with(0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--time-limit=60 --stop-before=1m", "leaves no time to run"),
        ("--time-limit=soon", "such as 90m or 4:00:00"),
        ("--time-limit=0", "above 0"),
        ("--stop-before=10", "needs --time-limit"),
        ("--time-limit=9 --stop-signal=KILL", "cannot save on SIGKILL"),
        ("--time-limit=9 --stop-signal=USR3", "is not a signal"),
        ("--time-limit=9 --exec", "cannot be used with --exec"),
        ("--requeue=-1", "whole number"),
    ],
)
def test_a_contradiction_is_refused(box, flags, words):
    assert words in box.run(*flags.split(), "w.py", status=2).err


def test_a_configuration_for_slurm_only_warns_elsewhere(box):
    config = box.write("c.toml", 'stop-before = "5m"\nrequeue = 3')
    assert box.run("--config", config, "--no-python", "true").err.count("has no effect") == 2


def test_a_job_that_restarted_says_where_its_time_went(box):
    script = box.script("time.sleep(1); os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' or os.kill(os.getpid(), 9)")
    started = time.monotonic()
    job = box.run("--max-restarts=1", "--report=r.json", script)
    spent = box.read_json("r.json")["seconds_spent"]
    assert 2 < spent["running"] < sum(spent.values()) < time.monotonic() - started
    assert min(spent["checking"], spent["waiting"]) > 0
    assert "upper bound on useful time" in job.err
    assert "upper bound" not in box.run("--max-restarts=1", "--no-python", "true").err


def test_the_page_carries_on_across_a_requeue_and_not_into_another_job(box):
    def moments(job, restarts):
        env = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}
        box.run("--html=job.html", box.script("sys.exit('--> <b>')"), env=env, status=1)
        page, past = (box.directory / "job.html").read_text().split("</html>")
        assert (past.count("-->"), "<b>" in page + past) == (1, False)
        return page.count("<td>started</td>")

    assert [moments(7, None), moments(7, 1), moments(7, 2), moments(8, 1), moments(8, 1)] == [1, 2, 3, 1, 1]


@pytest.mark.gpu
def test_training_over_nccl_saves_and_resumes(box, one_real_gpu):
    train = [TRAIN, "--every=9999999", "--checkpoint=c.pt"]
    job = box.run("--nodes=2", "--time-limit=50", *train, "--steps=9999999", status=124)
    assert ("on cuda over nccl" in job.out, "ranks 0-1 ended in time" in job.err) == (True, True)
    step = int(job.out.split("stopped at step ")[1])
    assert f"training from step {step} " in box.run("--nodes=2", *train, f"--steps={step + 1}").out
