"""The real torchrun, Accelerate, DeepSpeed and torchtune behind gpulaunch."""

import shlex

import pytest

from harness import DUMP_ENV, ROOT, TRAIN
from hosts import JOB

EXAMPLES = ROOT / "examples" / "frameworks"
ONE_MACHINE = "compute_environment: LOCAL_MACHINE\nnum_machines: 1\nnum_processes: 1\nuse_cpu: {cpu}\n"
FSDP = "distributed_type: FSDP\nmixed_precision: bf16\nfsdp_config:\n  fsdp_version: 2\n  fsdp_offload_params: true\n"
DEEPSPEED = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n"
RECIPE = """
import torch
from torchtune import config

@config.parse
def main(cfg):
    torch.distributed.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(config.instantiate(cfg.model))
    optimizer, tokens = torch.optim.Adam(model.parameters(), 0.03), torch.randint(16, (1, 8))
    for _ in range(cfg.steps):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(tokens)[0], tokens[0])).backward()
        optimizer.step()
    print(f"rank {rank} of {size}: learnt {loss < 0.1}, weights {sum(p.sum() for p in model.parameters()):.6f}")
    torch.distributed.destroy_process_group()

main()
"""
TINY_LLAMA = """
steps: 40
model: {_component_: torchtune.models.llama2.llama2, vocab_size: 16, num_layers: 1, num_heads: 2, num_kv_heads: 2,
        embed_dim: 16, max_seq_len: 8}
"""


def on_two_hosts(box, lab, *words):
    hosts = lab.hosts("a", "b")
    # torch looks up each peer's name, and would wait for a name server.
    for host in hosts:
        host.sh("printf '10.1.0.1 a\\n10.1.0.2 b\\n' >>/etc/hosts")
    return [node.ends_with(0) for node in [box.start("--nodes=2", *JOB, *words, on=host) for host in hosts]]


def line_that_works(launch):
    (line,) = launch.err.splitlines()
    name, *words = shlex.split(line.partition(". Run: ")[2])
    assert name == "gpulaunch"
    return words


@pytest.mark.parametrize(
    "command",
    [
        "torchrun",
        "torchrun --nnodes 2 --node_rank 0 --master-addr localhost --master_p=1",
        "python -u -m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint localhost:0",
    ],
)
def test_torchrun_trains_as_one_job(box, lab, command):
    first, _ = on_two_hosts(box, lab, "--exec", *command.split(), TRAIN, "--steps=3")
    assert "with 2 workers on cpu over gloo" in first.out


def test_a_job_of_one_node_leaves_the_command_to_itself(box):
    box.write("bin/torchrun", '#!/bin/sh\necho "$@" $PET_RDZV_ENDPOINT')
    words = ["--nnodes=4", "--master-addr", "far", "t.py"]
    assert box.run("--exec", "bin/torchrun", *words).out.split() == words


@pytest.mark.parametrize(
    ("command", "status", "expected"),
    [
        ("--nodes 2 torchrun --nproc 2 --stand w.py 'a b'", 127, "--nodes 2 --nproc 2 w.py 'a b'"),
        ("--nodes 2 --no-python --nproc-per-node 2 torchrun w.py", 2, "--nodes 2 --nproc-per-node 2 w.py"),
        ("--nodes 2 -m torch.distributed.launch w.py", 2, "--nodes 2 w.py '--local-rank=${local_rank}'"),
        ("deepspeed --num_gpus 4 -H hosts w.py x", 127, "--nproc-per-node 4 w.py '--local_rank=${local_rank}' x"),
        ("--nodes 2 --no-python deepspeed --no_local_rank --module w", 2, "--nodes 2 --module w"),
        (
            "--nodes 2 tune run --nproc_per_node 2 recipe --config c",
            127,
            "--nodes 2 --nproc_per_node 2 --no-python tune run recipe --config c",
        ),
        (
            "--nnodes 2 --exec torchrun --standalone -t3 w.py --standalone",
            2,
            "--nnodes 2 --exec torchrun -t3 w.py --standalone",
        ),
        ("--nnodes 2 --exec tune run --nnodes 1 r --config c", 2, "--nnodes 2 --exec tune run r --config c"),
        ("--nnodes 2 --exec deepspeed --num_nodes 3 -i localhost:0 w.py", 2, "--nnodes 2 --exec deepspeed w.py"),
        (
            "--nnodes 2 --exec accelerate launch --num_machines 1 --num_processes 8 w.py",
            2,
            "--nnodes 2 --exec accelerate launch w.py",
        ),
    ],
)
def test_what_would_hang_or_split_stops_at_once_with_the_line_that_works(box, command, status, expected):
    assert line_that_works(box.run(*shlex.split(command), status=status)) == shlex.split(expected)


def test_that_line_does_work(box):
    box.run(*line_that_works(box.run("--nodes=2", "torchrun", "--nproc=2", box.write("w.py", DUMP_ENV), status=127)))
    assert box.worker_env(3)["WORLD_SIZE"] == "4"


def test_a_launcher_inside_a_shell_gets_an_endpoint_and_a_warning_where_that_is_not_enough(box):
    for rank, node in enumerate(box.static_job(2, "--exec", "sh", "-c", "echo $PET_RDZV_ENDPOINT deepspeed t.py")):
        assert node.ends_with(0).out.startswith("127.0.0.1:"), rank
        assert "deepspeed is not told this node's rank" in node.err


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--config_file c.yaml", "--cpu --num_processes 2 --main_process_port 1"])
@pytest.mark.parametrize("supervision", [["--exec"], []], ids=["exec", "supervised"])
def test_accelerate_trains_as_one_job(box, lab, supervision, flags):
    box.activate("frameworks")
    box.write("c.yaml", ONE_MACHINE.format(cpu="true") + "distributed_type: 'NO'\n")
    nodes = on_two_hosts(
        box, lab, *supervision, "accelerate", "launch", *flags.split(), EXAMPLES / "accelerate_train.py"
    )
    for rank, node in enumerate(nodes):
        assert f"rank {rank} of 2: weight 1.00" in node.out


@pytest.mark.slow
@pytest.mark.parametrize("yaml", [FSDP, DEEPSPEED], ids=["fsdp", "deepspeed"])
def test_workers_get_all_that_accelerate_makes_of_its_yaml(box, lab, yaml):
    def settings():
        return {
            name: value for name, value in box.worker_env(1).items() if name.startswith(("ACCELERATE", "FSDP", "OMP"))
        }

    box.activate("frameworks")
    box.env["ACCELERATE_USE_CPU"] = "true"
    box.write("c.yaml", ONE_MACHINE.format(cpu="false").replace("processes: 1", "processes: 2") + yaml)
    command = ["accelerate", "launch", "--config_file=c.yaml", box.write("w.py", DUMP_ENV)]
    box.spawn(command).ends_with(0)
    theirs = settings()
    assert theirs.keys() & {"FSDP_OFFLOAD_PARAMS", "ACCELERATE_DEEPSPEED_ZERO_STAGE"}
    box.run("--nodes=2", *command)
    assert (settings(), box.worker_env(3)["WORLD_SIZE"]) == (theirs, "4")
    (box.directory / "env.3.json").unlink()
    on_two_hosts(box, lab, "--exec", *command)
    assert (settings(), box.worker_env(3)["WORLD_SIZE"]) == (theirs, "4")


@pytest.mark.slow
def test_a_job_with_an_accelerate_yaml_is_supervised(box):
    box.activate("frameworks")
    box.write("c.yaml", ONE_MACHINE.format(cpu="true") + "distributed_type: MULTI_CPU\nmixed_precision: bf16\n")
    worker = """
        from accelerate import Accelerator
        accelerator = Accelerator()
        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise OSError("no shard")
        accelerator.wait_for_everyone()
        print(accelerator.mixed_precision, accelerator.num_processes, *sys.argv[1:])
    """
    job = box.run(
        "--nodes=2", "--max-restarts=1", "accelerate", "launch", "--config_file", "c.yaml", box.script(worker), "-m"
    )
    assert job.out.splitlines() == ["bf16 2 -m"] * 2
    assert "OSError: no shard" in job.err


@pytest.mark.slow
def test_an_accelerate_that_cannot_make_the_job_says_why(box):
    box.activate("frameworks")
    command = ["accelerate", "launch", "--config_file=c.yaml", box.write("w.py", "")]
    assert "c.yaml` does not exist" in box.run(*command, status=2).err
    meeting = "num_machines: 2\nnum_processes: 4\nmachine_rank: 1\nmain_process_ip: head\nmain_process_port: 5\n"
    box.write("c.yaml", "distributed_type: MULTI_GPU\nuse_cpu: false\n" + meeting)
    expected = "--nnodes 2 --node-rank 1 --master-addr head --master-port 5 accelerate"
    assert " ".join(line_that_works(box.run(*command, status=2))).startswith(expected)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--hostfile theirs --num_gpus 1 --num_nodes 2"])
def test_deepspeed_trains_as_one_job(box, lab, flags):
    box.activate("frameworks")
    box.write("theirs", "a slots=8\nb slots=8\n")
    for rank, node in enumerate(
        on_two_hosts(box, lab, "--exec", "deepspeed", *flags.split(), EXAMPLES / "deepspeed_train.py")
    ):
        assert f"rank {rank} of 2: weight 1.00" in node.out


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--exec tune run", "--exec tune run --nproc_per_node 1", "--no-python tune run"])
def test_torchtune_trains_as_one_job(box, lab, command):
    box.activate("torchtune")
    box.write("recipe.py", RECIPE)
    nodes = on_two_hosts(box, lab, *command.split(), "recipe.py", "--config", box.write("c.yaml", TINY_LLAMA))
    ends = [node.out.partition(f"rank {rank} of 2: learnt True")[2].strip() for rank, node in enumerate(nodes)]
    assert ends[0] == ends[1] != ""
