"""The monitor hook: a site's plugin, and the health and network plugins on stand-in hardware."""

import os
import signal

import pytest

from fabrics import fabric
from harness import is_alive, on_standins, wait_until
from hosts import JOB
from jobs import WORKER, events, finish, job_status
from machines import SMALL, give_gpus

QUICK = "[plugin.network]\nconnect_timeout = 0.6\nmonitor_seconds = 0.1" + SMALL + "monitor_seconds = 0.1"


def site_monitor(box, body):
    """The flags for a plugin whose monitor runs `body`, with `say(findings, readings)` at hand."""
    box.write(
        "site/plugin.py",
        f"""#!/usr/bin/env python3
import json, os, pathlib, sys, time
def say(findings=(), readings=()):
    print(json.dumps({{"findings": findings, "readings": readings}}), flush=True)
if json.loads(input())["hook"] == "describe":
    print(json.dumps({{"protocols": [1], "hooks": ["monitor"]}})); sys.exit()
pathlib.Path("monitor.tmp").write_text(str(os.getpid()))
os.rename("monitor.tmp", {str(box.directory / "monitor.pid")!r})
{body}
""",
    )
    return ["--events=events", "--config", box.write("site.toml", "[plugin.site]\ncommand = 'site/plugin.py'")]


def monitored(box):
    return [finding for event in events(box) if event["event"] == "monitored" for finding in event["findings"]]


def await_finding(box, name):
    return wait_until(lambda: [finding for finding in monitored(box) if finding["id"] == name], name)[0]


def test_a_monitors_finding_is_told_once_and_never_stops_the_job(box):
    finding = {"id": "site.fan", "severity": "error", "message": "a fan has stopped", "fix": "replace it"}
    flags = site_monitor(box, f"while True: say([{finding}]); time.sleep(0.05)")
    job = box.start(*flags, "--strict", "--report=report.json", box.script(WORKER)).wait_for("a fan has stopped")
    assert "site.fan" in [finding["id"] for finding in job_status(box)["findings"]]
    finish(box, job)
    assert [(finding["id"], finding["severity"]) for finding in monitored(box)] == [("site.fan", "warning")]
    assert "site.fan" in [finding["id"] for finding in box.read_json("report.json")["findings"]]
    assert not is_alive(box.pid("monitor"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("print('{', flush=True); time.sleep(999)", "a bad reply"),
        ("while True: say()", "too fast"),
        ("while True: print('x' * 9999, end='')", "no longer monitors"),
    ],
)
def test_a_monitor_that_breaks_is_named_and_the_job_finishes(box, body, words):
    job = box.start(*site_monitor(box, body), box.script(WORKER))
    assert words in await_finding(box, "site.plugin_skipped")["message"]
    finish(box, job)


def test_a_frozen_monitor_does_not_hold_up_the_end(box):
    job = box.start(*site_monitor(box, "time.sleep(999)"), box.script(WORKER))
    os.kill(box.pid("monitor"), signal.SIGSTOP)
    finish(box, job)
    assert not is_alive(box.pid("monitor"))
    assert monitored(box) == []


def test_no_monitor_runs_with_the_watch_off(box):
    box.run(*site_monitor(box, ""), "--watch=off", "--no-python", "sleep", 3)
    assert not box.exists("monitor.pid")


def start_on_standin_gpus(box):
    give_gpus(box, 2)
    flags = ["--events=events", "--config", box.write("quick.toml", QUICK)]
    job = box.start(*flags, "--nproc-per-node=2", box.script(WORKER), env={"STANDIN_BAD_GPU": 1})
    wait_until(lambda: box.exists("xids"), "the monitor to start")
    # Once this has come, the monitor has its first readings.
    box.write("xids", "45 31 31 ")
    return job, await_finding(box, "health.application_xid")


@on_standins
def test_an_applications_xid_is_not_blamed_on_the_gpu_and_the_gpus_own_is(box):
    job, note = start_on_standin_gpus(box)
    assert note["severity"] == "note"
    with (box.directory / "xids").open("a") as xids:
        xids.write("79 ")
    assert "Xid 79" in await_finding(box, "health.xid")["message"]
    finish(box, job)
    assert [finding["severity"] for finding in monitored(box)] == ["note", "warning"]


@on_standins
@pytest.mark.parametrize(
    ("reading", "value", "finding"),
    [
        ("ECC_ERRORS", 1, "ecc_errors"),
        ("CLOCK_REASONS", 0x40, "gpu_throttled"),
        ("NVLINKS", 11, "nvlink_down"),
        ("NVLINK_RECOVERIES", 1, "nvlink_errors"),
        ("RECOVERY_ACTION", 2, "gpu_needs_recovery"),
    ],
)
def test_a_fault_that_comes_while_the_job_runs_is_a_warning(box, reading, value, finding):
    job, _ = start_on_standin_gpus(box)
    box.write(f"STANDIN_{reading}", str(value))
    found = await_finding(box, f"health.{finding}")
    assert found["severity"] == "warning"
    assert "-000000000001)" in found["message"]
    finish(box, job)
    assert len(monitored(box)) == 2


@pytest.mark.gpu
def test_a_real_bad_address_is_the_applications(box, whole_gpu):
    script = box.script("""
        import ctypes, torch
        torch.ones(1, device="cuda"); time.sleep(4)
        freed = torch.ones(1 << 28, device="cuda")
        ctypes.CDLL("libcuda.so.1").cuMemFree_v2(ctypes.c_uint64(freed.data_ptr()))
        try:
            freed.add_(1).sum().item()
        finally:
            wait_for("go"); os._exit(0)
    """)
    job = box.start("--events=events", script)
    wait_until(lambda: monitored(box), "an Xid", 30)
    finish(box, job)
    assert [(finding["id"], finding["severity"]) for finding in monitored(box)] == [("health.application_xid", "note")]


@on_standins
def test_a_port_that_has_errors_and_then_goes_down_is_named_on_every_node(box, lab):
    hosts = fabric(box, lab, *[{"mlx5_0": {"counters/link_downed": 4}}] * 2)
    flags = [*JOB, "--nodes=2", "--config", box.write("quick.toml", QUICK), box.script(WORKER)]
    nodes = [box.start(f"--events={name}", *flags, on=host) for name, host in zip(["events", "b"], hosts, strict=True)]
    box.pid("0.1")
    port, counts = "tree1/sys/class/infiniband/mlx5_0/ports/1", iter(range(5, 10**9))
    wait_until(lambda: box.write(f"{port}/counters/link_downed", str(next(counts))) and monitored(box), "a finding")
    box.write(f"{port}/state", "1: DOWN")
    await_finding(box, "network.link_down")
    finish(box, *nodes)
    assert [(finding["node"], finding["message"]) for finding in monitored(box)] == [
        ("b", "link_downed of RDMA port mlx5_0:1 is growing"),
        ("b", "RDMA port mlx5_0:1 has gone down"),
    ]
