"""One true cause, the same on every node."""

import os
import re
import signal

import pytest

from harness import children, is_alive, wait_until

RESET = "raise RuntimeError('[gloo/transport/tcp/pair.cc:534] Connection reset by peer')"


def report_of(node):
    return node.err[node.err.index("gpulaunch: the job") :].partition("gpulaunch: the workers' files are in")[0]


def same_report(nodes, status):
    (report,) = {report_of(node.ends_with(status)) for node in nodes}
    return report


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("print('last words', file=sys.stderr); sys.exit(42)", 42, "exited with status 42\ngpulaunch:   | last words"),
        ("{}['key']", 1, "| KeyError: 'key'"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
        ("os.kill(os.getpid(), 11)", 139, "was killed by SIGSEGV"),
    ],
)
def test_every_node_stops_and_names_the_worker_that_failed(box, ending, status, words):
    nodes = box.static_job(3, "--nproc-per-node=2", box.script(f"if rank == 3: {ending}\ntime.sleep(999)"))
    report = same_report(nodes, status)
    assert re.match(rf"gpulaunch: the job failed: rank 3 on {os.uname().nodename} \(local rank 1, pid \d+\)", report)
    assert words in report


def test_real_gloo_victims_that_exit_first_are_not_blamed(box):
    worker = box.script("""
        import atexit, contextlib, socket, torch, torch.distributed as dist
        def exit_slowly():
            for fd in range(3, 999):
                with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    copy.getpeername()
                    copy.shutdown(socket.SHUT_WR)
            time.sleep(999)
        dist.init_process_group("gloo")
        if rank == 1:
            atexit.register(exit_slowly)
            raise ValueError("the true cause")
        dist.all_reduce(torch.ones(1))
    """)
    report = same_report(box.static_job(2, worker), 1)
    assert "the job failed: rank 1" in report
    assert "| ValueError: the true cause" in report


@pytest.mark.parametrize(("later", "status"), [("os._exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_a_later_exit_that_explains_more_is_preferred(box, later, status):
    worker = box.script(f"""
        ready()
        if rank == 0:
            wait_for("rank1.pid")
            {RESET}
        wait_for("rank0.pid")
        while os.path.exists("/proc/" + open("rank0.pid").read()):
            time.sleep(0.01)
        {later}
    """)
    assert "the job failed: rank 1" in same_report(box.static_job(2, worker), status)


def test_with_only_lost_connections_the_cause_is_called_unknown(box):
    assert "the cause is unknown" in same_report(box.static_job(2, box.script(RESET)), 1)
    assert "the job failed: rank 0" in box.run(box.script(RESET), status=1).err


@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_node_is_named_and_outranks_its_victims(box, lab, victim):
    hosts = lab.hosts("a", "b", "c")
    worker = box.script(
        f"ready()\nwait_for('rank{victim}.pid')\n"
        f"while os.path.exists('/proc/' + open('rank{victim}.pid').read()): time.sleep(0.01)\n{RESET}"
    )
    nodes = [box.start("--nnodes=3", "--rdzv-endpoint=10.1.0.1", worker, on=host) for host in hosts]
    workers = [box.pid(f"rank{rank}") for rank in range(3)]
    nodes.pop(victim).send(signal.SIGKILL)
    assert f"the job lost the node {'abc'[victim]}" in same_report(nodes, 75)
    wait_until(lambda: not any(map(is_alive, workers)), "the lost node to clear up")


def test_a_frozen_server_cannot_hold_a_failed_node(box):
    nodes = box.static_job(2, box.script("ready(); wait_for(f'go{rank}'); sys.exit(6)"))
    box.pid("rank0"), box.pid("rank1")
    (agent,) = children(nodes[0].pid)
    os.kill(agent, signal.SIGSTOP)
    try:
        box.write("go1", "")
        nodes[1].ends_with(6)
    finally:
        os.kill(agent, signal.SIGCONT)
    nodes[0].ends_with(6)


def test_when_all_ranks_raise_the_report_is_printed_once_and_last(box):
    job = box.run("--nodes=3", "--nproc-per-node=2", box.script("raise ValueError(f'from {rank}')"), status=1)
    assert job.err.count("the job failed") == 1
    rank = re.search(r"the job failed: rank (\d)", job.err)[1]
    assert report_of(job).endswith(f"| ValueError: from {rank}\n")


@pytest.mark.parametrize(("flags", "lines"), [([], 1), (["--redirects=1"], 3)])
def test_nodes_on_one_console_name_their_files_only_if_output_went_there(box, flags, lines):
    worker = box.script("""
        ready()
        for other in range(3):
            wait_for(f"rank{other}.pid")
        os.abort() if rank == 2 else time.sleep(999)
    """)
    job = box.run("--nodes=3", *flags, worker, status=134)
    assert job.err.count("the workers' files are in") == lines


@pytest.mark.parametrize("merged_by", ["a file", "srun"])
def test_separately_started_nodes_whose_output_merges_report_once(box, merged_by):
    with (box.directory / "both").open("a+") as both:
        options = {"stderr": both} if merged_by == "a file" else {"env": {"SLURM_STEP_NUM_TASKS": 2}}
        nodes = [node.ends_with(5) for node in box.static_job(2, "--no-python", "sh", "-c", "exit 5", **options)]
        both.seek(0)
        assert (both.read() + "".join(node.err for node in nodes)).count("the job failed") == 1


def test_a_recorded_error_reaches_the_report_and_the_launchers_own_error_file(box):
    worker = box.script("""
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            os.close(2)
            raise ValueError("recorded")
        main()
    """)
    job = box.start("--log-dir=logs", "--report=report.json", worker, env={"TORCHELASTIC_ERROR_FILE": "own.json"})
    status = job.process.wait()
    assert "| ValueError: recorded" in job.err
    own = box.read_json("own.json")["message"]
    assert (own["message"], own["errorCode"]) == ("ValueError: recorded", status)
    assert box.read_json("report.json")["failure"]["error_file"].endswith("attempt_0/0/error.json")


def test_a_malformed_error_file_is_passed_over(box):
    job = box.run("--no-python", "sh", "-c", 'echo "{" >$TORCHELASTIC_ERROR_FILE; echo why >&2; exit 3', status=3)
    assert "| why" in job.err


def test_the_restart_budget_runs_out_and_no_log_is_overwritten(box):
    command = ["--no-python", "sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT; exit 9"]
    box.run("--max-restarts=2", "--log-dir=logs", "-r1", *command, status=9)
    assert [path.read_text() for path in sorted(box.directory.glob("logs/*/attempt_*/0/stdout.log"))] == [
        "0\n",
        "1\n",
        "2\n",
    ]
