"""What release 0.1.0 gave programs to read: every JSON field with its type, every metric and every finding's id."""

import http.client
import re

import pytest

from harness import BINARY, ROOT, free_port, wait_until
from hosts import doctor
from jobs import WORKER, events, finish, frozen, start_server, wait_for_event
from machines import give_gpus
from pins import assert_holds, fields, recorded, unpack_snapshot, use_plugin, without

FAILS_ONCE = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and rank == 1:\n    raise KeyError('labels')\n"


def report_fields(report):
    """Without what depends on this machine: the snapshot stands in for its hardware."""
    found = fields(without(report, "env", "checks", "inventory"), "report")
    found |= fields(list(report["env"].values()), "report.env")
    found |= fields({part: report["inventory"][part] for part in ("gpus", "driver", "python")}, "report.inventory")
    for check in report["checks"]:
        found |= fields(check, f"report.checks[{check['plugin']},{check['phase']}]")
    return found


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path)
    response = connection.getresponse()
    assert response.status == 200
    return response.read().decode()


def metrics(page):
    """Each metric's kind and labels, and the values of those labels that queries select by."""
    found = {f"{name} is a {kind}" for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", page, re.MULTILINE)}
    for name, labels in re.findall(r"^(\w+)\{(.*)\} \S+$", page, re.MULTILINE):
        for label, value in re.findall(r'(\w+)="(.*?)"', labels):
            found.add(f"{name} has {label}" + ("" if label == "node" else f"={value}"))
    return found


def test_the_report_of_a_job_that_runs_and_then_fails(box):
    give_gpus(box, 2)
    use_plugin(box, keys=box.env["GPULAUNCH_CONFIG"].read_text())
    script = box.script(f"wait_for('go')\n{FAILS_ONCE}")
    job = box.start("--nodes=2", "--report=report.json", script, env={"SITE_UNSET": "1", "SITE_USERS": "mine"})
    wait_until(lambda: box.exists("report.json") or not job.running, "the report")
    running = box.read_json("report.json")
    assert (running["version"], running["status"], running["failure"]) == (1, None, None)
    box.write("go", "")
    job.ends_with(1)
    report = box.read_json("report.json")
    assert_holds("report-run", report_fields(report))
    expected = {"kind": "error", "rank": 1, "local_rank": 0, "status": 1, "exception": "KeyError: 'labels'"}
    assert report["failure"].items() >= expected.items()
    assert (report["status"], report["job"]["nodes"], report["job"]["world_size"]) == (1, 2, 2)
    setters = {name: report["env"][name]["by"] for name in ("CUDA_VISIBLE_DEVICES", "SITE_USERS", "SITE_UNSET")}
    assert setters == {"CUDA_VISIBLE_DEVICES": "launcher", "SITE_USERS": "user", "SITE_UNSET": "site"}
    assert report["env"]["SITE_UNSET"]["value"] is None


@pytest.mark.parametrize(
    ("kind", "command", "status"),
    [("killed", "kill -KILL $$", 137), ("hang", "exec sleep 999", 75)],
)
def test_the_kinds_of_failure(box, kind, command, status):
    limit = ["--hang-timeout=0.1"] if kind == "hang" else []
    env = {"TORCHELASTIC_ERROR_FILE": "error.json"}
    box.run("--report=report.json", *limit, "--no-python", "sh", "-c", command, env=env, status=status)
    assert box.read_json("report.json")["failure"]["kind"] == kind
    assert_holds("error-file", fields(box.read_json("error.json"), "error"))


def test_the_report_of_a_full_doctor(box):
    packages = give_gpus(box, 2)
    (packages / "torch" / "__init__.py").write_text("")
    full = box.start("doctor", "--json", "--check=full", "--nodes=2")
    wait_until(lambda: not full.running, "the doctor")
    assert_holds("report-doctor", report_fields(without(full.json, "findings")))


def test_the_report_of_two_hosts_without_gpus(box, lab):
    report, _ = doctor(box, lab.hosts("a", "b"))
    checks = [check for check in report["checks"] if check["plugin"] in ("network", "health")]
    assert_holds("report-hosts", report_fields(without(report, "findings") | {"checks": checks}))


def test_the_json_of_topo(box):
    report = box.run("topo", "--json", "--sysroot", unpack_snapshot(box)).json
    assert report["version"] == 1
    assert_holds("topo", fields(report, "topo"))


def test_events_status_and_metrics_of_a_job_that_restarts_and_has_a_silent_node(box):
    use_plugin(box)
    server_port, node_port = free_port(), free_port()
    server = start_server(box, None, f"--metrics-port=127.0.0.1:{server_port}")
    job = [*server.flags, "--rdzv-id=job7", "--nnodes=2", "--max-restarts=1"]
    script = box.script(FAILS_ONCE + WORKER)
    first = box.start(*job, "--node-rank=0", "--events=events", f"--metrics-port=127.0.0.1:{node_port}", script)
    second = box.start(*job, "--node-rank=1", script)
    box.pid("1.0"), box.pid("1.1")
    spare = box.start(*job, "--events=spare", script)
    wait_until(lambda: events(box, "spare"), "the spare")

    status = box.run("status", "--json", server.flags[0]).json
    assert_holds("status", fields(status, "status"))
    (listed,) = status["jobs"]
    assert listed.items() >= {"id": "job7", "phase": "running", "attempt": 1, "restarts": 1}.items()
    assert status["version"] == 1
    page = get(node_port, "/metrics")
    assert_holds("metrics-node", metrics(page))
    for name, value in {"attempt": 1, "restarts_total": 1, "nodes": 2, "world_size": 2}.items():
        assert re.search(rf"^gpulaunch_{name}\{{.*\}} {value}$", page, re.MULTILINE)
    assert_holds("metrics-server", metrics(get(server_port, "/metrics")))
    get(node_port, "/healthz"), get(server_port, "/healthz")

    with frozen(second):
        wait_for_event(box, "warning")
    wait_for_event(box, "note")
    finish(box, first, second, spare)
    box.run("--events=events", "--no-python", "false", status=1)
    every = events(box) + events(box, "spare")
    assert_holds("events", {line for event in every for line in fields(event, event["event"])})


def test_every_finding_can_still_be_made_and_is_in_the_manual():
    binary = BINARY.read_bytes()
    # A compiler may fold a short text into instructions.
    sources = "".join(path.read_text() for part in ("launcher", "plugins") for path in (ROOT / part).rglob("*.?pp"))
    manual = (ROOT / "docs" / "checks.md").read_text()
    ids = recorded("findings")
    assert [name for name in ids if f"{name}\0".encode() not in binary and f'"{name}"' not in sources] == []
    ids += [f"PLUGIN.{name}" for name in ("plugin_failed", "plugin_timeout", "variable_conflict", "host_excluded")]
    assert [name for name in [*ids, "te_triton", "te_flash_attn", "te_parts"] if f"`{name}`" not in manual] == []
