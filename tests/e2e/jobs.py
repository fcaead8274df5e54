"""Jobs of several nodes whose workers say where they stand, and ways to harm them."""

import contextlib
import json
import os
import signal

from harness import ROOT, children, free_port, wait_until

LOOPS = ROOT / "tests/e2e/training_loops.py"

# Each attempt's workers leave "ATTEMPT.RANK.pid", print their place, and run until "go" exists.
WORKER = """
attempt, size = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["WORLD_SIZE"]
print(f"attempt {attempt} rank {rank} of {size}")
ready(f"{attempt}.{rank}")
wait_for("go")
"""


def tree_of(pid):
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            found += children(parent)
    return found


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def frozen(*launches):
    pids = [pid for launch in launches for pid in tree_of(launch.pid)]
    signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


@contextlib.contextmanager
def cut_off(host):
    host.drop("iifname eth0")
    host.sh("nft 'add chain inet t o { type filter hook output priority 0; }; add rule inet t o oifname eth0 drop'")
    try:
        yield
    finally:
        host.sh("nft delete table inet t")


def finish(box, *nodes):
    box.write("go", "")
    return [node.ends_with(0).out.splitlines() for node in nodes]


def start_server(box, port=None, *flags, address="127.0.0.1", **options):
    port = port or free_port()
    server = box.start("server", f"--rdzv-endpoint={address}:{port}", *flags, **options).wait_for("serving jobs")
    server.port, server.flags = port, [f"--rdzv-endpoint={address}:{port}", "--rdzv-conf=is_host=0,last_call_timeout=1"]
    return server


def events(box, name="events"):
    path = box.directory / name
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for_event(box, kind, count=1):
    wait_until(lambda: sum(event["event"] == kind for event in events(box)) >= count, f"the event {kind}")


def observations(box, kind=""):
    return [event for event in events(box) if event.get("id", "").startswith(f"watch.{kind}")]


def start_training(box, ranks, kind, *options, flags=(), **more):
    """Returns once every rank has made 30 steps."""
    job = box.start(f"--nodes={ranks}", "--events=events", *flags, LOOPS, kind, *options, **more)
    wait_until(lambda: all(box.exists(f"rank{rank}.pid") for rank in range(ranks)) or not job.running, "30 steps")
    assert job.running, job.err
    return job


def job_status(box, *flags):
    (job,) = box.run("status", "--json", *flags).json["jobs"]
    return job


# The ranks meet before the timeout counts, since busy cores start them far apart.
MEETING = """
import atexit, datetime, torch, torch.distributed as dist
on_gpu = torch.cuda.is_available()
total = torch.ones(3, device="cuda" if on_gpu else "cpu")
ready(); [wait_for(f"rank{other}.pid") for other in range(int(os.environ["WORLD_SIZE"]))]
def start(seconds=6, **options):
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(seconds=seconds), **options)
"""
