"""A plugin, a configuration, a profile, rules and a snapshot from release 0.1.0 load whole, with the same effect."""

import shutil

import pytest

from harness import details, finding_ids, variables
from machines import give_gpus, python_with_torch
from pins import RELEASE, assert_holds, fields, requests, unpack_snapshot, use_plugin, values, without

RAN = ["--no-python", "touch", "ran"]
EVERY_REQUEST = ["protocol", "hook", "timeout", "settings", "job", "node", "scratch"]
ALSO_GIVEN = {
    "decide": ["phase", "nodes", "rounds", "state", "plan", "checks", "expendable_nodes"],
    "measure": ["task", "group"],
    "configure": ["plan", "node_plan"],
    "diagnose": ["failure", "reports_failure"],
    "cleanup": ["failure"],
}


def promised(request):
    """The built-in plugins' facts and verdicts are their own affair."""

    def own(node):
        return node | {"facts": {name: facts for name, facts in node["facts"].items() if name == "site"}}

    kept = request | {"node": own(request["node"]), "nodes": [own(node) for node in request.get("nodes", [])]}
    kept["checks"] = [check for check in request.get("checks", []) if check["plugin"] == "site"]
    kept = {key: kept[key] for key in EVERY_REQUEST + ALSO_GIVEN.get(request["hook"], []) if key in kept}
    return kept | {"env": {"HOME": request["env"]["HOME"]}, "inventory": {"gpus": request["inventory"]["gpus"]}}


def finding(report, name):
    return next(each for each in report["findings"] if each["id"] == name)


def test_a_plugin_gets_every_hook_and_field_and_each_of_its_replies_counts(box):
    use_plugin(box, "rounds")
    users = {"SITE_USERS": "mine", "SITE_LIST": "kept:unwanted", "SITE_UNSET": "1"}
    worker = 'echo "$SITE_PLAN,$SITE_USERS,$SITE_LIST,${SITE_UNSET-unset},$SITE_REPAIRED" > seen.$RANK; '
    worker += "until [ -s seen.0 ] && [ -s seen.1 ] && [ -s seen.2 ]; do sleep .01; done; [ $RANK != 1 ] || exit 7"
    job = box.run("--nodes=3", "--report=report.json", "--no-python", "sh", "-c", worker, env=users, status=7)
    for rank in range(3):
        assert (box.directory / f"seen.{rank}").read_text() == f"all node{rank},mine,first:kept,unset,yes\n"
    every = requests(box)
    assert_holds("plugin-requests", {line for each in every for line in fields(promised(each), each["hook"])})
    for each in every:
        assert (each["protocol"], each["job"]["command"], each["seen"]["has_scratch"]) == (1, "run", True)

    last_nodes = [each["hook"] for each in every if each["node"]["host"].endswith("#2")]
    assert "audit" in last_nodes[last_nodes.index("inspect") :]
    in_order = ["describe", "prepare", "inspect", "configure", "measure", "measure", "measure", "diagnose", "cleanup"]
    assert [hook for hook in last_nodes if hook != "audit"] == in_order
    choose, *verify, audit = requests(box, "decide")
    assert [each["phase"] for each in (choose, *verify, audit)] == ["choose", *["verify"] * 4, "audit"]
    assert [each["state"] for each in verify] == [None, {"asked": 1}, {"asked": 2}, {"asked": 3}]
    assert [node["facts"]["site"] for node in choose["nodes"]] == [{"from": "inspect"}] * 3
    assert [node["facts"]["site"] for node in audit["nodes"]] == [{"from": "audit"}] * 3
    assert verify[0]["plan"] == "all"
    assert verify[0]["env"]["SITE_PLAN"] == verify[0]["seen"]["own_plan"] == "all node0"

    groups, ring, halted = (
        [result for group in each["groups"] for result in group["results"]] for each in verify[-1]["rounds"]
    )
    assert [each["result"] for each in groups] == [["alone", "0", 0, 1], ["b", "2", 0, 2], ["c", "1", 1, 2]]
    assert ring[2]["result"].items() >= {"complete": True, "first": "0", "previous": "1", "next": "0"}.items()
    assert {each["timeout"] for each in requests(box, "measure") if each["task"] == "ring"} == {88}
    assert [each["outcome"] for each in halted] == ["ok", "stopped", "failed"]
    assert [each["reports_failure"] for each in requests(box, "diagnose")].count(True) == 1
    assert {each["failure"]["status"] for each in requests(box, "diagnose") + requests(box, "cleanup")} == {7}

    report = box.read_json("report.json")
    assert details(report, "site", "choose") == {"hosts": 3}
    assert "chosen" in job.err
    assert "site.cause" in job.err
    expected = {"severity": "note", "message": "a note", "fix": "a cure", "ignored": False}
    assert finding(report, "site.noted").items() >= expected.items()
    assert finding(report, "site.not_tried")["severity"] == "skipped"
    assert finding(report, "site.audit")["node"].endswith("#2")


@pytest.mark.parametrize("hook", ["prepare", "inspect", "audit", "decide", "configure"])
def test_a_plugins_error_stops_a_job_that_would_run(box, hook):
    give_gpus(box, 2)
    use_plugin(box, f"error:{hook}", box.env["GPULAUNCH_CONFIG"].read_text())
    command = ["--nodes=2", "--report=report.json", box.write("w.py", "open('ran', 'w')")]
    box.run(*command, status=69)
    assert (finding_ids(box.read_json("report.json"), "error"), box.exists("ran")) == (["site.bad"], False)
    box.run("--ignore=site.bad", *command)
    assert finding(box.read_json("report.json"), "site.bad")["ignored"]


@pytest.mark.parametrize(
    ("does", "keys", "nodes", "name", "severity"),
    [
        ("warning:inspect", "", "1", "doubtful", "warning"),
        ("crash:inspect", "", "1", "plugin_failed", "warning"),
        ("crash:inspect", "required = true", "1", "plugin_failed", "error"),
        ("hang:describe", "timeout = 0.2", "1", "plugin_timeout", "warning"),
        ("conflict", "", "1", "variable_conflict", "error"),
        ("exclude", "", "3", "host_excluded", "error"),
    ],
)
def test_the_findings_about_a_plugin(box, does, keys, nodes, name, severity):
    use_plugin(box, does, keys)
    box.run("--nodes", nodes, "--report=report.json", *RAN, status=69 if severity == "error" else 0)
    assert finding(box.read_json("report.json"), f"site.{name}")["severity"] == severity
    assert box.exists("ran") == (severity != "error")


def test_a_plugin_leaves_a_host_out_of_a_job_that_can_shrink(box):
    use_plugin(box, "exclude")
    assert box.run("--nodes=2:3", "--no-python", "printenv", "WORLD_SIZE").out == "2\n2\n"
    choices = [each for each in requests(box, "decide") if each["phase"] == "choose"]
    assert [(len(each["nodes"]), each["expendable_nodes"]) for each in choices] == [(3, 1), (2, 0)]


def test_a_plugin_without_a_command_is_found_by_its_name_and_given_the_inventory(box):
    shutil.copy(RELEASE / "plugin.py", box.directory / "gpulaunch-site")
    config = box.write("c.toml", 'plugins = ["site"]')
    python, _ = python_with_torch(box.directory / "venv")
    box.run("env", "--config", config, "--sysroot", unpack_snapshot(box), env={"PYTHON_EXEC": python})
    (request,) = requests(box, "decide")
    assert request["job"]["command"] == "env"
    assert_holds("plugin-inventory", fields(request["inventory"], "inventory"))


def test_the_configuration(box):
    give_gpus(box, 2)
    box.env |= {"GPULAUNCH_CONFIG": RELEASE / "config.toml", "STANDIN_BAD_GPU": 0, "STANDIN_ECC_ERRORS": 3}
    report = box.run("doctor", "--json").json
    assert (details(report, "health")["bytes"], report["job"]["world_size"]) == (131072, 2)
    assert "health.ecc_errors" not in finding_ids(report)
    assert finding(report, "site.noted")["ignored"]
    order = [check["plugin"] for check in report["checks"]]
    assert order.index("site") < order.index("cuda_compat") < order.index("network")
    (request,) = requests(box, "inspect")
    assert (request["timeout"], request["seen"]["arguments"], request["job"]["command"]) == (77, ["--fast"], "doctor")
    assert request["settings"] == {"anything": "you like", "nested": {"list": [1, 2.5, True]}}


def test_a_floor_in_the_configuration_stops_the_launch(box):
    give_gpus(box, 2)
    floor = box.write("c.toml", box.env["GPULAUNCH_CONFIG"].read_text() + "least_memory_gigabytes_per_second = 1e6")
    assert "health.below_floor" in finding_ids(box.run("doctor", "--json", "--config", floor, status=69).json, "error")


def test_the_snapshot_replays_as_the_same_machine(box):
    report = box.run("topo", "--json", "--sysroot", unpack_snapshot(box)).json
    machine = without(report["inventory"], "network_id", "python", "nccl_conf", "driver")
    assert_holds("snapshot", values(machine, "inventory") | values(report["topology"], "topology"))
    assert [len(machine[part]) for part in ("gpus", "nics", "rdma_ports")] == [1, 4, 2]
    assert report["inventory"]["nccl_conf"]["NCCL_DEBUG"]["value"] == "WARN"


class Site:
    """The snapshot's machine with a copy of the site's files, both to alter."""

    def __init__(self, box):
        self.box, self.acme = box, unpack_snapshot(box) / "opt" / "acme"
        self.profile = shutil.copytree(RELEASE / "site", box.directory / "site") / "platforms" / "acme.toml"

    def edit(self, old, new):
        assert old in self.profile.read_text()
        self.profile.write_text(self.profile.read_text().replace(old, new, 1))

    def report(self, **env):
        flags = ["--json", "--sysroot=snapshot", "--site-dir=site"]
        return self.box.run("env", *flags, env={"ACME_ZONE": "north1"} | env).json


@pytest.fixture
def site(box):
    return Site(box)


def test_the_profile_with_its_vendors_script(site):
    report = site.report()
    assert details(report, "network").items() >= {"platform": "acme", "transport": "AcmeNet"}.items()
    expected = {"NCCL_IB_TC": "41", "NCCL_ACME_HOME": "/opt/acme", "NCCL_NET_PLUGIN": "acme"}
    assert variables(report).items() >= (expected | {"LD_LIBRARY_PATH": "/opt/acme/lib:/opt/acme/lib64"}).items()
    (site.acme / "env.sh").write_text("export NCCL_GIVEN=$ACME_HOME")
    assert variables(site.report())["NCCL_GIVEN"] == "/opt/acme"
    site.edit('["{control}", "rail*"]', '["{control}"]')
    assert variables(site.report())["GLOO_SOCKET_IFNAME"] == "eth0"


def test_the_profile_with_its_own_values(site):
    (site.acme / "env.sh").unlink()
    (site.acme / "topo-1.xml").touch()
    (site.acme / "tuning.conf").touch()
    expected = {"NCCL_IB_TC": "106", "ACME_CONTROL": "eth0", "ACME_DATA": "rail0,rail1", "ACME_SECOND": "rail1"}
    expected |= {"ACME_VARIANT": "later", "ACME_TUNING": "/opt/acme/tuning.conf", "NCCL_IB_GID_INDEX": "3"}
    assert variables(site.report()).items() >= (expected | {"NCCL_TOPO_FILE": "/opt/acme/topo-1.xml"}).items()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"Acme*"', '"Other*"'),
        ('"Anvil"', '"Hammer"'),
        ('"Acme Boards"', '"Other"'),
        ('"B1"', '"B2"'),
        ('"tag-1"', '"tag-2"'),
        ("north*", "south*"),
        ("15b3:1021", "15b3:1022"),
        ("/opt/acme/lib*", "/opt/acme/absent*"),
        ('"Ethernet"', '"InfiniBand"'),
        ("least_gbps = 400", "least_gbps = 401"),
        ("least_interfaces = 3", "least_interfaces = 4"),
        ("priority = 5", "priority = -11"),
    ],
)
def test_each_of_the_profiles_conditions_counts(site, old, new):
    site.edit(old, new)
    assert details(site.report(), "network")["platform"] == "roce"


@pytest.mark.parametrize(
    ("part", "cure"),
    [
        ("lib/libnccl-net-acme.so", "install acme-net"),
        ("lib64/libacme.so.1", "install acme-net"),
        ("daemon.pid", "start acmed"),
    ],
)
def test_each_part_of_the_profiles_transport_is_looked_for(site, part, cure):
    (site.acme / part).unlink()
    missing = finding(site.report(), "network.platform_incomplete")
    assert cure in missing["fix"]
    assert "Acme's cluster" in missing["message"]


def test_the_profiles_provider_and_names_are_held_against_the_users_variables(site):
    assert "network.user_rdma_off" not in finding_ids(site.report(FI_PROVIDER="acme", NCCL_NET="Acme"))
    assert "network.user_rdma_off" in finding_ids(site.report(FI_PROVIDER="tcp"))


def broken_rules(box, name, packages, source, status):
    python, directory = python_with_torch(box.directory / name, "2.11.0+cpu", None)
    for package, version in packages.items():
        metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        box.write(directory / f"{package.replace('-', '_')}-{version}.dist-info" / "METADATA", metadata)
    box.write(directory / "acme" / "loader.py", source)
    report = box.run("doctor", "--json", "--site-dir", RELEASE / "site", env={"PYTHON_EXEC": python}, status=status)
    lead = "cuda_compat.incompatible."
    return {each["id"].removeprefix(lead): each for each in report.json["findings"] if each["id"].startswith(lead)}


def test_the_rules(box):
    bad = {"acme-loader": "1.3+cu124", "acme-core": "2.0", "acme-tools": "2.1"}
    found = broken_rules(box, "bad", bad, "old_call()", 69)
    assert {name: each["severity"] for name, each in found.items()} == {
        "ranges": "warning",
        "parts": "note",
        "unpatched": "error",
    }
    assert "checkpoints do not load" in found["ranges"]["message"]
    assert found["ranges"]["fix"] == "install acme-loader 1.4"
    good = {"acme-loader": "1.3.1", "acme-core": "2.0", "acme-tools": "2.0"}
    assert broken_rules(box, "patched", good, "old_call()  # patched", 0) == {}
    assert broken_rules(box, "new", bad | {"acme-loader": "1.4"}, "new_call()", 0).keys() == {"parts"}


def test_the_ids_of_the_built_in_rules(box):
    packages = {"transformer-engine": "2.8.0", "transformer-engine-torch": "2.7.0", "triton": "3.5.0"}
    found = broken_rules(box, "venv", packages | {"flash-attn": "2.8.3"}, "", 0)
    assert found.keys() >= {"te_triton", "te_parts", "te_flash_attn"}
