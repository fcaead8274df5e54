"""Real DDP with checkpoints on test hosts, through seeded faults."""

import os
import random
import re
import signal
import sys
import time

import pytest
import torch

from harness import TRAIN, children, is_alive, wait_until
from jobs import cut_off, events, frozen, start_server, tree_of

LEASE = 4
FAULTS = ["worker killed", "agent killed", "node cut off", "node frozen", "server killed", "node added"]

# The example, slowed down so that it outlasts the faults, with a pid for each worker.
SLOWED = f"""
    import os, runpy, time, torch
    step = torch.optim.SGD.step
    torch.optim.SGD.step = lambda self: (time.sleep(0.1), step(self))
    print("worker", os.getpid(), "attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
    runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""


class Chaos:
    def __init__(self, box, lab, nodes):
        self.box, self.seen = box, set()
        self.home, *self.hosts = lab.hosts("server", "a", "b", "c", "d")
        box.env["GPULAUNCH_TOKEN"] = "0123456789abcdef"
        self.server = start_server(box, 29400, address="10.1.0.1", on=self.home)
        self.command = [
            *self.server.flags,
            "--rdzv-id=chaos",
            f"--nodes={nodes}",
            "--max-restarts=999",
            "--events=events",
        ]
        self.command += [f"--node-timeout={LEASE}", "--shutdown-timeout=1", "--preload=torch,torch._dynamo"]
        self.command += [box.write("slowed.py", SLOWED), "--steps=999999", "--every=2", "--checkpoint=job.pt"]
        self.nodes, self.all_nodes = {}, []
        for _ in range(3):
            self.add_node()
        self.wait_for_training()

    def add_node(self):
        host = next(host for host in self.hosts if host not in self.nodes)
        self.nodes[host] = self.box.start(*self.command, on=host)
        self.all_nodes.append(self.nodes[host])

    def saves(self):
        return sum(node.out.count("saved") for node in self.all_nodes)

    def workers(self):
        """Of each host that has one running."""
        pids = {host: re.findall(r"worker (\d+)", node.out) for host, node in self.nodes.items()}
        return {host: int(found[-1]) for host, found in pids.items() if found and is_alive(int(found[-1]))}

    def wait_for_training(self):
        """Until every node has settled, and checkpoints come again."""

        def is_settled():
            assert all(node.running for node in self.nodes.values()), [node.err[-2000:] for node in self.nodes.values()]
            jobs = self.box.run("status", "--json", self.server.flags[0], on=self.home).json["jobs"]
            self.box.launches.pop()
            states = [node["state"] for job in jobs for node in job["nodes"]]
            time.sleep(0.2)
            return len(states) == len(self.nodes) and states.count("running") == 3 and "silent" not in states

        wait_until(is_settled, "the job to settle")
        before = self.saves()
        wait_until(lambda: self.saves() >= before + 2 and len(self.workers()) == 3, "training to go on")
        self.seen |= {pid for node in self.nodes.values() for pid in tree_of(node.pid)}

    def inflict(self, fault, dice):
        host, worker = dice.choice(list(self.workers().items()))
        pause = dice.choice([0.5, LEASE + 2])
        if fault == "worker killed":
            os.kill(worker, signal.SIGKILL)
        elif fault == "agent killed":
            node = self.nodes.pop(host)
            os.kill(dice.choice([node.pid, *children(node.pid)]), signal.SIGKILL)
            node.process.wait()
            if len(self.nodes) < 3:
                self.add_node()
        elif fault in ("node cut off", "node frozen"):
            with cut_off(host) if fault == "node cut off" else frozen(self.nodes[host]):
                time.sleep(pause)
        elif fault == "server killed":
            self.server.send(signal.SIGKILL)
            self.server.process.wait()
            time.sleep(dice.choice([0, 1]))
            self.server = start_server(self.box, 29400, address="10.1.0.1", on=self.home)
        else:
            if len(self.nodes) == len(self.hosts):
                spare = self.nodes.pop(next(each for each in self.nodes if each not in self.workers()))
                spare.send(signal.SIGTERM)
                spare.ends_with(143)
            self.add_node()
        self.wait_for_training()

    def stop(self):
        for node in self.nodes.values():
            node.send(signal.SIGTERM)
        for node in self.nodes.values():
            node.ends_with(143)
        wait_until(lambda: not any(map(is_alive, self.seen)), "every process to end", 30)


@pytest.mark.parametrize(
    ("seed", "rounds", "nodes"),
    [(0, 1, "3"), pytest.param(1, 11, "3", marks=pytest.mark.slow), pytest.param(2, 6, "2:3", marks=pytest.mark.slow)],
)
def test_every_fault_ends_in_recovery_with_the_weights_of_an_undisturbed_run(box, lab, seed, rounds, nodes):
    dice, chaos = random.Random(seed), Chaos(box, lab, nodes)
    for fault in dice.sample(FAULTS * rounds, len(FAULTS) * rounds):
        chaos.inflict(fault, dice)
    chaos.stop()

    result = torch.load(box.directory / "job.pt")
    box.spawn([sys.executable, TRAIN, f"--steps={result['step']}", "--checkpoint=alone.pt"]).ends_with(0)
    calm = torch.load(box.directory / "alone.pt")["model"]
    torch.testing.assert_close(result["model"], calm, rtol=0, atol=1e-5)
    started = [(event["attempt"], event["first_rank"]) for event in events(box) if event["event"] == "started"]
    assert len(started) == len(set(started))
    worst = max((result["model"][name] - calm[name]).abs().max() for name in calm)
    print(f"{len(FAULTS) * rounds} faults, {max(started)[0] + 1} attempts, {result['step']} steps, off by {worst:.1e}")
