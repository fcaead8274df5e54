"""The share of an unbroken run's steps that each launcher gets through, with a fault a minute. Needs root."""

import contextlib
import itertools
import os
import runpy
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launchers import DLROVER, FT_LAUNCHER, LAUNCHERS, other_launchers, process_tree
from measures import BINARY, NO_GPU, ROOT, Scoreboard

Lab = runpy.run_path(str(ROOT / "tests" / "e2e" / "hosts.py"))["Lab"]
WORKER = str(Path(__file__).with_name("checkpointing.py"))
MINUTES = int(os.environ.get("GPULAUNCH_BENCH_MINUTES", "20"))
FAULTS = ["worker", "node", "node 0", "hang", "partition"]
RANKS = 3
# As a scheduler would, each launcher that exits is started again after this.
RESPAWN_SECONDS = 1
PARTITION_SECONDS = 15

# From a host's number, its processes.
HostCommands = Callable[[int], list[list[str]]]


def elastic(*launcher: str, conf: str = "") -> HostCommands:
    job = [f"--nnodes={RANKS}", "--rdzv-backend=c10d", "--rdzv-endpoint=10.1.0.1:29400", "--rdzv-id=bench"]
    return lambda host: [
        [*launcher, *job, f"--local-addr=10.1.0.{host + 1}", f"--rdzv-conf={conf}is_host={int(host == 0)}"]
    ]


def dlrover(host: int) -> list[list[str]]:
    """It has no spares, and its master is on the first host."""
    address = f"10.1.0.{host + 1}"
    job = ["env", "DLROVER_MASTER_ADDR=10.1.0.1:29400", "ELASTIC_JOB_NAME=bench", f"NODE_NUM={RANKS}"]
    job += [f"POD_IP={address}", f"NODE_RANK={host}", f"NODE_ID={host}"]
    agent = [*job, f"{DLROVER}/dlrover-run", f"--nnodes={RANKS}", f"--local-addr={address}", "--monitor-interval=1"]
    master = [f"{DLROVER}/python", "-m", "dlrover.python.master.main", "--platform=local", "--job_name=bench"]
    return [agent, [*master, "--port=29400", f"--node_num={RANKS}"]][: 2 if host == 0 else int(host < RANKS)]


def contenders() -> dict[str, HostCommands]:
    quick = "keep_alive_interval=1,keep_alive_max_attempt=4,read_timeout=10,"
    # With its agents' store, which keeps the last attempt's keys, torchrun's restart of several nodes mostly fails.
    own_store = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
    every = {
        "gpulaunch": elastic(BINARY, "--node-timeout=4", "--shutdown-timeout=1", "--bad-hosts-file=off"),
        "torchrun": elastic(*own_store, *LAUNCHERS["torchrun"], "--shutdown-timeout=1", conf=quick),
        "ft_launcher": elastic(*own_store, str(FT_LAUNCHER), "--workers-stop-timeout=1", conf=quick),
        "DLRover": dlrover,
    }
    return {name: commands for name, commands in every.items() if name in LAUNCHERS | other_launchers()}


class Job:
    """Three ranks on four hosts, which are network namespaces that lead nowhere else."""

    def __init__(self, directory: Path, commands: HostCommands) -> None:
        directory.mkdir()
        self.directory = directory
        self.lab = Lab(directory)
        names = "".join(f"10.1.0.{host + 1} h{host}\n" for host in range(RANKS + 1))
        self.hosts = self.lab.hosts(*(f"h{host}" for host in range(RANKS + 1)))
        self.commands = {}
        for number, host in enumerate(self.hosts):
            host.sh(f"printf '127.0.0.1 localhost\n{names}' >/etc/hosts")
            for place, words in enumerate(commands(number)):
                script = ["--max-restarts=1000", WORKER, str(directory)] if place == 0 else []
                self.commands[number, place] = [*host, *words, *script]
        self.processes: dict[tuple[int, int], subprocess.Popen[bytes]] = {}
        self.start_at = dict.fromkeys(self.commands, 0.0)
        self.cut_until: dict[int, float] = {}

    def tend(self, now: float) -> None:
        for key, process in list(self.processes.items()):
            if process.poll() is not None:
                del self.processes[key]
                self.start_at[key] = now + RESPAWN_SECONDS
        for key in [key for key, when in self.start_at.items() if when <= now]:
            del self.start_at[key]
            env = NO_GPU | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            with (self.directory / f"h{key[0]}.log").open("ab") as log:
                self.processes[key] = subprocess.Popen(
                    self.commands[key],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        for host in [host for host, until in self.cut_until.items() if until <= now]:
            del self.cut_until[host]
            self.hosts[host].sh("nft delete table inet t")

    def tree_on(self, host: int) -> list[int]:
        return [pid for key, process in self.processes.items() if key[0] == host for pid in process_tree(process.pid)]

    def kill(self, pids: list[int]) -> None:
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def harm(self, fault: str, now: float) -> None:
        """Any but the first host, as long as it has a rank."""
        places = [path.read_text().split() for path in sorted(self.directory.glob("rank?"))]
        host, worker = next(((int(name[1:]), int(pid)) for name, pid in filter(None, places) if name != "h0"), (1, 0))
        if fault == "hang":
            (self.directory / f"hang{worker}").touch()
        elif fault == "partition":
            self.hosts[host].drop("iifname eth0")
            self.hosts[host].sh("nft 'add chain inet t o { type filter hook output priority 0; }'")
            self.hosts[host].sh("nft 'add rule inet t o oifname eth0 drop'")
            self.cut_until[host] = now + PARTITION_SECONDS
        else:
            pids = self.tree_on(0 if fault == "node 0" else host)
            self.kill([pid for pid in pids if fault != "worker" or pid == worker])

    def checkpoints(self) -> dict[int, str]:
        log = self.directory / "checkpoints"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return {int(step): digest for step, digest in map(str.split, lines)}

    def step(self) -> int:
        return max(self.checkpoints(), default=0)

    def close(self) -> None:
        for host in range(len(self.hosts)):
            self.kill(self.tree_on(host))
        for process in self.processes.values():
            process.wait()
        self.lab.close()


def run_side_by_side(jobs: dict[str, Job], unbroken: Job) -> dict[str, int]:
    """The steps that each has saved, from when all had started. Their faults take turns within each minute."""

    def tend_until(condition: Callable[[], bool]) -> None:
        while not condition():
            for job in [unbroken, *jobs.values()]:
                job.tend(time.monotonic())
            time.sleep(0.05)

    everyone = jobs | {"unbroken": unbroken}
    patience = time.monotonic() + 300
    tend_until(lambda: all(job.step() for job in everyone.values()) or time.monotonic() > patience)
    started = time.monotonic()
    first, last = {}, {}
    for minute in range(MINUTES + 1):
        for place, (name, job) in enumerate(everyone.items()):
            due = started + 60 * (minute + place / len(everyone))
            tend_until(lambda: time.monotonic() >= due)  # noqa: B023
            if minute == 0:
                first[name] = job.step()
            if minute == MINUTES:
                last[name] = job.step() - first[name]
            elif job is not unbroken:
                job.harm(FAULTS[minute % len(FAULTS)], time.monotonic())
    return last


def goodput(board: Scoreboard) -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        launchers = contenders()
        jobs = {
            name: stack.enter_context(contextlib.closing(Job(Path(directory) / name, commands)))
            for name, commands in (launchers | {"unbroken": launchers["gpulaunch"]}).items()
        }
        unbroken = jobs.pop("unbroken")
        steps = run_side_by_side(jobs, unbroken)
        reference = unbroken.checkpoints()
        print(f"{MINUTES} minutes with a fault in each. An unbroken run made {steps['unbroken']} steps")
        for name, job in jobs.items():
            ours = name == "gpulaunch"
            board.hold(f"{name}: share of those", steps[name] / steps["unbroken"], at_least=0.9 if ours else None)
            is_same = job.step() > 0 and job.checkpoints()[job.step()] == reference.get(job.step())
            board.hold("its weights are those of the unbroken run at that step", is_same, at_least=1 if ours else None)
