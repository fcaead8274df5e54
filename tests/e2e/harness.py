"""Runs the real binary, and makes sure that nothing a test starts outlives it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GPULAUNCH_TESTS_BUILD", ROOT / "build"))
SANITIZED = os.environ.get("GPULAUNCH_TESTS_SANITIZED")  # the directory of such a build
BINARY = Path(SANITIZED or BUILD) / "gpulaunch"
STANDINS = BUILD / "tests" / "standins"
TRAIN = ROOT / "examples" / "train.py"

# Only ever a bound on a hang: two busy cores can take a long while to import torch several times.
PATIENCE = int(os.environ.get("GPULAUNCH_TESTS_PATIENCE", "240"))

unsanitized = pytest.mark.skipif(bool(SANITIZED), reason="a sanitizer has memory, threads and system calls of its own")
on_standins = pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl"), reason="a real driver would answer for the stand-ins"
)

DUMP_ENV = """
    import json, os, sys
    with open(f"env.{os.environ['RANK']}.json", "w") as out:
        json.dump(dict(os.environ), out)
"""

# Writes its pid where Sandbox.pid() finds it.
READY = """
import os, pathlib, signal, sys, time
rank = int(os.environ.get("RANK", 0))
def ready(name=None, pid=None):
    name = name or f"rank{rank}"
    pathlib.Path(f"{name}.tmp").write_text(str(pid or os.getpid()))
    os.rename(f"{name}.tmp", f"{name}.pid")
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def wait_until(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def stat_fields(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def state_of(pid):
    return stat_fields(pid)[0]


def parent_of(pid):
    return int(stat_fields(pid)[1])


def is_alive(pid):
    try:
        return state_of(pid) != "Z"
    except OSError:
        return False


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def processes_in(directory):
    """Those that work there, as everything that a sandbox starts does."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [int(process.name)] * ((process / "cwd").readlink() == directory)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def finding_ids(report, *severities):
    return sorted({f["id"] for f in report["findings"] if not severities or f["severity"] in severities})


def message(report, finding_id):
    messages = [finding["message"] for finding in report["findings"] if finding["id"] == finding_id]
    assert messages, report["findings"]
    return messages[0]


def variables(report):
    """Without the one that every job with a torch gets."""
    return {name: entry["value"] for name, entry in report["env"].items() if not name.endswith("_ERROR_HANDLING")}


def alarms(report):
    return finding_ids(report, "error", "warning")


def details(report, plugin, phase=None):
    return next(c["details"] for c in report["checks"] if c["plugin"] == plugin and phase in (None, c["phase"]))


def site_plugin(box, **replies):
    """The flags for a plugin that gives each of these hooks its reply."""
    replies["describe"] = {"protocols": [1], "hooks": list(replies)}
    answer = f"print(json.dumps({replies!r}[json.loads(input())['hook']]))"
    box.write("site/plugin.py", f"#!/usr/bin/env python3\nimport json\n{answer}")
    earlier = box.env["GPULAUNCH_CONFIG"].read_text() if "GPULAUNCH_CONFIG" in box.env else ""
    return ["--config", box.write("site.toml", earlier + "\n[plugin.site]\ncommand = 'site/plugin.py'")]


class Launch:
    """A running command whose output goes to files, unless the test gives it other streams."""

    def __init__(self, command, stem, **options):
        self.out_path, self.err_path = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self.out_path.open("wb") as out, self.err_path.open("wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True}
            self.process = subprocess.Popen([str(word) for word in command], **defaults | options)
        self.pid = self.process.pid

    @property
    def out(self):
        return self.out_path.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self.err_path.read_bytes().decode(errors="replace")

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def running(self):
        return self.process.poll() is None

    def send(self, number):
        self.process.send_signal(number)

    def wait_for(self, words):
        wait_until(lambda: words in self.out + self.err or not self.running, repr(words))
        assert words in self.out + self.err, self.err
        return self

    def ends_with(self, status, patience=PATIENCE):
        assert self.process.wait(patience) == status, f"status {self.process.returncode}\n{self.err[-4000:]}"
        return self


class Sandbox:
    def __init__(self, directory):
        self.directory = directory
        self.launches = []
        (directory / "tmp").mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(directory),
            "TMPDIR": str(directory / "tmp"),
            "LANG": "C.UTF-8",
            "CUDA_VISIBLE_DEVICES": "",
        }

    def write(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content).lstrip("\n"))
        if path.read_text().startswith("#!"):
            path.chmod(0o755)
        return path

    def script(self, body, name="worker.py"):
        """A worker with `rank`, `ready()` and `wait_for()` at hand."""
        return self.write(name, READY + textwrap.dedent(body))

    def spawn(self, command, env=None, **options):
        """In `env`, None unsets a variable."""
        merged = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        stem = self.directory / f"launch{len(self.launches)}"
        self.launches.append(Launch(command, stem, cwd=self.directory, env=merged, **options))
        return self.launches[-1]

    def start(self, *arguments, on=(), **options):
        """`on` is a command prefix, such as a test host's."""
        return self.spawn([*on, BINARY, *arguments], **options)

    def run(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).ends_with(status)

    def static_node(self, rank, nodes, port, *arguments, **options):
        flags = [f"--nnodes={nodes}", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return self.start(*flags, *arguments, **options)

    def static_job(self, nodes, *arguments, **options):
        port = free_port()
        return [self.static_node(rank, nodes, port, *arguments, **options) for rank in range(nodes)]

    def python(self, source, on=(), env=None, **options):
        """Starts a program that can import the checkout's package."""
        script = self.write(f"caller{len(self.launches)}.py", source)
        return self.spawn([*on, sys.executable, script], env=self.package_env() | (env or {}), **options)

    def package_env(self):
        paths = [ROOT / "python", *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": ":".join(map(str, paths)), "PATH": f"{BINARY.parent}:{self.env['PATH']}"}

    def activate(self, name):
        """Puts one of the Python environments of ./dev test-all first on the PATH."""
        if not (BUILD / name / "bin/python").exists():
            pytest.skip("needs ./dev test-all")
        self.env |= {"PATH": f"{BUILD / name / 'bin'}:{self.env['PATH']}", "HF_HUB_OFFLINE": 1}

    def busy_the_cores(self, loops):
        """Until the test ends."""
        for _ in range(loops):
            self.spawn(["sh", "-c", "while :; do :; done"])

    def exists(self, name):
        return (self.directory / name).exists()

    def read_json(self, name):
        return json.loads((self.directory / name).read_text())

    def worker_env(self, rank):
        return self.read_json(f"env.{rank}.json")

    def pid(self, name):
        wait_until(lambda: self.exists(f"{name}.pid"), f"{name} to start")
        return int((self.directory / f"{name}.pid").read_text())

    def close(self):
        for launch in self.launches:
            if launch.running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(launch.pid, signal.SIGKILL)
            launch.process.wait()
