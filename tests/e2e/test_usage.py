"""Flags, variables and configuration files: the right value, or one clear line and status 2."""

import re

import pytest

from harness import DUMP_ENV, ROOT, variables


def one_line(launch):
    (line,) = launch.err.splitlines()
    assert launch.out == ""
    return line


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--ndoes 3 t.py", "argument 1: unknown flag '--ndoes'; did you mean '--nodes'?"),
        (
            "--nodes 2 --nproc_per_nod3=2 t.py",
            "argument 3: unknown flag '--nproc_per_nod3'; did you mean '--nproc-per-node'?",
        ),
        ("--stric t.py", "did you mean '--strict'?"),
        ("-nodes 3 t.py", "did you mean '--nodes'?"),
        ("--node 3 t.py", "'--node' is ambiguous; it could be --nodes, --node-rank"),
        ("--check quikc t.py", "--check: 'quikc' is not one of off, quick, full; did you mean 'quick'?"),
        ("--nodes three t.py", "--nodes: 'three' is not a whole number from 1 to 65536"),
        ("--nodes 3:2 t.py", "the minimum is above the maximum"),
        ("--nodes --strict t.py", "--nodes needs a value"),
        ("--nodes 3", "no script to run"),
        ("--standalone=1 t.py", "--standalone takes no value"),
        ("--nnodes 2 --node-rank 2 t.py", "--node-rank 2 is outside 0 to 1"),
        ("--nnodes 2 --rdzv-endpoint http://a:1 t.py", "is not HOST, HOST:PORT or [IPV6]:PORT"),
        ("--config missing.toml t.py", "cannot read the configuration missing.toml: No such file"),
        ("--report missing/report.json t.py", "--report: cannot write missing/report.json"),
        ("--log-dir t.py t.py", "--log-dir: cannot make t.py"),
        ("--store-allow 10.0.0.0/33 t.py", "'10.0.0.0/33' is not a network"),
        ("doctor t.py", "gpulaunch doctor runs no script"),
        ("-m --no-python t.py", "cannot be used together"),
        ("--rdzv-backend zeus t.py", "Use --rdzv-backend c10d"),
        ("--rdzv-backend c10d --rdzv-endpoint x --rdzv-conf store_type=disk t.py", "'disk' is not one of tcp, file"),
        ("--rdzv-backend etcd --rdzv-conf protocol=ftp t.py", "'ftp' is not one of http, https"),
        ("--nodes 3 --segment 2 t.py", "--segment 2 does not divide the job's 3 nodes"),
        ("--nodes 2 --segment 2 --topology off t.py", "cannot be used with --topology off"),
        ("--topology / t.py", "a path such as spine1/leaf4"),
        ("--topology-file gone t.py", "cannot read gone"),
        ("--logs-specs custom t.py", "Use --log-dir"),
        ("--event-log-handler scuba t.py", "Use --report"),
        ("--nproc-per-node xpu t.py", "give the number of workers"),
    ],
)
def test_a_bad_command_line_gets_one_line(box, arguments, expected):
    box.write("t.py", "open('ran', 'w')")
    assert expected in one_line(box.run(*arguments.split(), status=2))
    assert not box.exists("ran")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('\nchekc = "full"', r"c.toml:2:1: unknown key 'chekc'; did you mean 'check'\?"),
        ('plugins = ["network",\n  "helth"]', r"c.toml:2:3: unknown plugin 'helth' .*did you mean 'health'\?"),
        ("[plugin.netwrok]", r"c.toml:1:9: unknown plugin 'netwrok' .*did you mean 'network'\?"),
        ("[plugin.health]\nmegabyte = 1", r"c.toml:2:1: unknown key 'megabyte' in .*did you mean 'megabytes'\?"),
        ("[plugin.health]\nstrict = true", r"c.toml:2:1: .*move it above the first \[table\]"),
        ('[plugin.health]\nmegabytes = "big"', r"c.toml:2:13: 'megabytes' takes a number"),
        ("[plugins.health]", r"c.toml:1:\d+: .*write \[plugin.NAME\]"),
        ('[plugin.mine]\ncommand = "./gone.sh"', r"c.toml:2:11: .*gone.sh is not there"),
        ("nodes = 0", r"c.toml:1:9: nodes: '0' is not a whole number"),
        ("check = quick", r"c.toml:1:9: "),
        ("version = 2", r"c.toml:1:11: this gpulaunch reads version 1"),
    ],
)
def test_a_bad_configuration_gets_one_line_with_its_place(box, content, expected):
    (box.directory / "c.toml").write_text(content)
    assert re.search(expected, one_line(box.run("--config=c.toml", "--no-python", "true", status=2)))


def test_every_flag_survives_a_value_that_makes_no_sense(box):
    for flag in re.findall(r"^  (?:-\w, )?(--[a-z-]+) \S", box.run("--help").out, re.MULTILINE):
        launch = box.start(flag, "-1:/x", "--no-python", "true")
        assert launch.process.wait() in (0, 2), flag
        assert launch.process.returncode == 0 or flag.lstrip("-") in one_line(launch)


def test_a_bad_variable_is_named(box):
    assert "PET_NNODES: 'x' is not" in one_line(box.run("t.py", env={"PET_NNODES": "x"}, status=2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_configuration_saved_on_windows_means_the_same(box, encoding):
    (box.directory / "c.toml").write_bytes('\r\nnproc_per_node = 2\r\n\r\ncheck = "OFF"\r\n'.encode(encoding))
    box.run("--config=c.toml", box.write("w.py", DUMP_ENV))
    assert box.worker_env(1)["WORLD_SIZE"] == "2"


def test_a_utf16_configuration_is_named_as_such(box):
    (box.directory / "c.toml").write_bytes("nodes = 2\n".encode("utf-16"))
    assert "Save it as UTF-8" in one_line(box.run("--config=c.toml", "t.py", status=2))


@pytest.mark.parametrize(
    ("flags", "env", "winner"),
    [
        ([], {}, "file"),
        ([], {"PET_ROLE": "pet"}, "pet"),
        ([], {"PET_ROLE": "pet", "GPULAUNCH_ROLE": "ours"}, "ours"),
        (["--role=flag"], {"PET_ROLE": "pet", "GPULAUNCH_ROLE": "ours"}, "flag"),
    ],
)
def test_the_strongest_source_wins(box, flags, env, winner):
    box.run("--config", box.write("c.toml", 'role = "file"'), *flags, box.write("w.py", DUMP_ENV), env=env)
    assert box.worker_env(0)["ROLE_NAME"] == winner


@pytest.mark.parametrize(
    "env", [{"KUBERNETES_SERVICE_HOST": "a"}, {"MASTER_ADDR": "far-away"}, {"SLURM_NNODES": 3}, {"PMI_SIZE": 3}]
)
def test_nodes_are_not_quietly_run_here_inside_a_cluster(box, env):
    line = one_line(box.run("--nodes=3", "--no-python", "true", env=env, status=2))
    assert "--rdzv-endpoint" in line
    assert "--local" in line
    box.run("--nodes=3", "--local", "--no-python", "true", env=env)


def test_help_and_version(box):
    assert "gpulaunch --nodes 3 train.py" in box.run("--help").out
    assert re.fullmatch(r"gpulaunch \d+\.\d+\.\d+\n", box.run("--version").out)
    completion = box.run("--print-completion=bash").out
    assert "--nproc-per-node" in box.spawn(["bash", "-c", f"{completion}complete -p gpulaunch"]).ends_with(0).out


def test_the_manual_has_every_flag(box):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = re.findall(r"^  (?:-\w, )?(--[a-z-]+)", box.run("--help").out, re.MULTILINE)
    assert len(flags) > 40
    assert [flag for flag in flags if not re.search(f"{flag}[^a-z-]", manual)] == []


def test_the_manual_has_every_finding():
    sources = "".join(path.read_text() for part in ("launcher", "plugins") for path in (ROOT / part).rglob("*.cpp"))
    ids = set(re.findall(r'"((?:launcher|network|cuda_compat|health)\.[a-z_]+)"', sources))
    documented = re.findall(
        r"`((?:launcher|network|cuda_compat|health)\.[a-z_]+)`", (ROOT / "docs/checks.md").read_text()
    )
    assert ids == set(documented)


@pytest.mark.parametrize("name", ["default.toml", "site.toml"])
def test_the_shipped_configurations_work(box, name):
    report = box.run("doctor", "--json", "--config", ROOT / "configs" / name).json
    assert ("TRITON_CACHE_DIR" in variables(report)) == (name == "site.toml")


def test_every_link_of_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
