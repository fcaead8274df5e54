"""Time limits, requeues and spares under a real Slurm."""

import os
import signal

import pytest

from clusters import slurm_says, start_slurm
from harness import BINARY, ROOT, TRAIN, parent_of, wait_until
from jobs import WORKER, events, signal_all, tree_of

pytestmark = pytest.mark.slow

PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=9 State=UP
PartitionName=patient Nodes=ALL GraceTime=60 State=UP
"""

# The first two allocations get through a third of the steps each, and then crawl until they are stopped.
PACE = """
import os, time
def pace(step, steps):
    if step > steps * (int(os.environ.get("SLURM_RESTART_COUNT", 0 if "SLURM_JOB_ID" in os.environ else 2)) + 1) / 3:
        time.sleep(1)
"""
PLAIN = f"""
import sys
sys.path.insert(0, "{TRAIN.parent}")
import train
batch = train.make_batch
train.make_batch = lambda step, size: pace(step, 600) or batch(step, size)
sys.argv[1:] = ["--steps=600", "--every=9999", f"--checkpoint={{sys.argv[1]}}.pt"]
train.main()
"""
TRAINER = """
import sys, torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
class Sum(torch.nn.Linear):
    def forward(self, inputs):
        pace(trainer.state.global_step, 600)
        return {"loss": (super().forward(inputs) - inputs.sum(1, keepdim=True)).square().mean()}
torch.manual_seed(0)
os.makedirs(name := sys.argv[1], exist_ok=True)
options = TrainingArguments(name, max_steps=600, learning_rate=1e-3, save_strategy="no", use_cpu=True,
    ddp_backend="gloo", report_to=[], disable_tqdm=True, enable_jit_checkpoint=True)
trainer = Trainer(Sum(4, 1), options, train_dataset=[{"inputs": row} for row in torch.randn(4000, 4)])
trainer.train(resume_from_checkpoint=get_last_checkpoint(name))
if trainer.state.global_step == 600 and trainer.is_world_process_zero():
    torch.save(trainer.model.state_dict(), f"{name}.pt")
"""
LIGHTNING = """
import sys, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
class Sum(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, _):
        pace(self.global_step, 600)
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * self.global_step + self.global_rank))
        return (self.layer(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)
torch.manual_seed(0)
saves = ModelCheckpoint(name := sys.argv[1], save_last=True, save_on_exception=True)
trainer = lightning.Trainer(strategy="ddp", num_nodes=2, devices=1, max_steps=600, callbacks=[saves], logger=False,
    enable_progress_bar=False)
trainer.fit(model := Sum(), torch.utils.data.DataLoader(range(9999)), ckpt_path="last")
if trainer.is_global_zero:
    torch.save(model.state_dict(), f"{name}.pt")
"""
# Says which allocation it is in, and ends the second.
ALLOCATIONS = """
run = os.environ.get("SLURM_RESTART_COUNT", "0")
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), open(f"saved{run}.{rank}", "w"), sys.exit(0)))
pathlib.Path(f"node{run}.{rank}").write_text(os.environ["SLURMD_NODENAME"])
ready(f"{run}.{rank}")
time.sleep(999 * (run == "0" or "always" in sys.argv))
"""


class Batch:
    def __init__(self, box, login, options, line):
        self.box, self.login = box, login
        script = box.write("job.sbatch", f"#!/bin/sh\n{line}") if isinstance(line, str) else None
        words = [script] if script else [ROOT / "examples/train.sbatch", *line]
        self.id = self.ask("sbatch", "--parsable", "--open-mode=append", "-ojob.out", *options.split(), *words)

    def ask(self, *command):
        return slurm_says(self.box, self.login, *command)

    def __getitem__(self, name):
        return self.ask("scontrol", "-o", "show", "job", self.id).split(f" {name}=")[1].split()[0]

    @property
    def output(self):
        return (self.box.directory / "job.out").read_text()

    def ends_as(self, state, restarts):
        wait_until(lambda: not self.ask("sh", "-c", f"sleep 1; squeue -h -j {self.id}"), "the job's end", 900)
        assert (self["JobState"], int(self["Restarts"])) == (state, restarts), self.output
        return self


@pytest.fixture
def sbatch(box, lab):
    box.env["PATH"] += f":{BINARY.parent}"
    login = start_slurm(box, lab, more=PREEMPTION)
    yield lambda options, line: Batch(box, login, options, line)
    slurm_says(box, login, "scancel", "--user=root")
    wait_until(lambda: not slurm_says(box, login, "squeue", "-h"), "Slurm to end its jobs", 60)


def keeper_of(worker):
    return parent_of(parent_of(worker))


@pytest.mark.parametrize("script", [PLAIN, TRAINER, LIGHTNING], ids=["plain", "trainer", "lightning"])
def test_one_sbatch_reaches_the_weights_of_an_unbroken_run_in_three_allocations(box, sbatch, script):
    import torch

    if script != PLAIN:
        box.activate("frameworks")
    box.env["OMP_NUM_THREADS"] = 1
    box.run("--nodes=2", box.write("w.py", PACE + script), "unbroken")
    flags = ["--nodes=2", "--stop-before=70", "--requeue=5", "--events=events", "--html=job.html"]
    job = sbatch("-N2 -t2", [*flags, "w.py", "broken"]).ends_as("COMPLETED", 2)
    assert job.output.count("ranks 0-1 ended in time") == 2, job.output
    torch.testing.assert_close(*(torch.load(box.directory / f"{name}.pt") for name in ("broken", "unbroken")))
    ends = [event.get("status", "requeuing") for event in events(box) if event["event"] in ("ended", "requeuing")]
    assert ends == [124, "requeuing", 124, "requeuing", 0]
    assert (box.directory / "job.html").read_text().count("<td>started</td>") == 3


def test_the_requeues_run_out_and_the_job_is_not_completed(box, sbatch):
    box.script(ALLOCATIONS)
    job = sbatch("-N2 -t1", "srun gpulaunch --stop-before 50 --requeue 1 worker.py always").ends_as("FAILED", 1)
    assert (job["ExitCode"], job.output.count("the requeues ran out")) == ("124:0", 1)
    assert all(box.exists(f"saved{run}.{rank}") for run in (0, 1) for rank in (0, 1))


def test_a_later_change_of_the_limit_is_followed(box, sbatch):
    job = sbatch("-N3 -t1", ["--stop-before=40", box.script(ALLOCATIONS)])
    box.pid("0.0")
    job.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")
    wait_until(lambda: job["RunTime"] > "00:00:35")
    assert not box.exists("saved0.0")
    job.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=1")
    assert job.ends_as("FAILED", 0)["ExitCode"] == "124:0"
    assert box.exists("saved0.2")


def test_the_example_sends_no_signal_that_was_not_asked_for(box, sbatch):
    sbatch("-t1", [box.script("time.sleep(45)")]).ends_as("COMPLETED", 0)


def test_a_scripts_own_error_and_scancel_are_never_requeued(box, sbatch):
    flags = ["--stop-before=2m", "--requeue=3"]
    assert sbatch("-t9", [*flags, box.script("sys.exit(124)")]).ends_as("FAILED", 0)["ExitCode"] == "124:0"
    for options, state in [([], "CANCELLED"), (["--batch", "--signal=TERM"], "FAILED")]:
        job = sbatch("-t9", [*flags, box.script(ALLOCATIONS)])
        box.pid("0.0"), box.pid("0.1"), box.pid("0.2")
        job.ask("scancel", *options, job.id)
        job.ends_as(state, 0)
        for name in box.directory.glob("*.pid"):
            name.unlink()


def test_nor_is_a_job_that_is_cancelled_while_it_saves(box, sbatch):
    script = box.script("signal.signal(signal.SIGUSR1, lambda *_: (ready(), time.sleep(999))); time.sleep(999)")
    job = sbatch("-t5", ["--stop-before=290", "--stop-signal=USR1", "--requeue=3", script])
    box.pid("rank0")
    job.ask("scancel", job.id)
    job.ends_as("CANCELLED", 0)


@pytest.mark.parametrize("partition", ["patient", "all"], ids=["with grace", "without"])
def test_a_preempted_job_saves_and_is_requeued(box, sbatch, partition):
    job = sbatch(f"-p{partition} --exclusive", ["--requeue=1", box.script(ALLOCATIONS)])
    box.pid("0.0"), box.pid("0.1"), box.pid("0.2")
    job.ask("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
    job.ends_as("COMPLETED", 1)
    assert all(box.exists(f"saved0.{rank}") for rank in range(3))


@pytest.mark.parametrize(("nodes", "victim", "excluded"), [(2, 1, "n2"), (2, 0, "n1"), (3, 1, "(null)")])
def test_a_lost_node_requeues_the_job_without_it_where_that_leaves_enough(box, sbatch, nodes, victim, excluded):
    job = sbatch(f"-N{nodes}", [f"--nodes={nodes}", "--requeue=1", box.script(ALLOCATIONS)])
    workers = [box.pid(f"0.{rank}") for rank in range(nodes)]
    signal_all(tree_of(keeper_of(workers[victim])), signal.SIGKILL)
    assert job.ends_as("COMPLETED", 1)["ExcNodeList"] == excluded
    assert excluded not in [(box.directory / f"node1.{rank}").read_text() for rank in range(nodes)]


def test_in_a_batch_script_a_spare_takes_the_place_of_node_0(box, sbatch):
    job = sbatch("-N3", ["--nodes=2", "--spares=1", "--requeue=1", box.script(WORKER)])
    first, _ = box.pid("0.0"), box.pid("0.1")
    os.kill(keeper_of(first), signal.SIGKILL)
    box.pid("1.0"), box.pid("1.1")
    assert "running" in box.run("status", job.id, on=job.login, env={"TMPDIR": box.write("away/keep", "").parent}).out
    box.write("go", "")
    assert "the job lost the node n1" in job.ends_as("COMPLETED", 0).output
