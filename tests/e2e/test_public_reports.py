"""Failures from public bug reports, each reduced to a script of our own. The expected causes are model-labelled."""

import textwrap

import pytest

from harness import free_port
from jobs import MEETING

pytestmark = pytest.mark.slow

MODEL = """
start()
from torch.nn.parallel import DistributedDataParallel
bare = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model, batch = DistributedDataParallel(bare), torch.randn(8, 4)
"""

# The report on GitHub, the script for two nodes, and words that gpulaunch's own lines must have.
REPORTS = {
    "pytorch/pytorch#77562": (
        """
        start()
        loss = torch.ones(1); dist.reduce(loss, 0)
        if rank == 0: dist.all_gather([total.clone(), total.clone()], total)
        dist.all_reduce(total)
        """,
        ["rank 0 called gloo:all_gather", "on the rank or the data"],
    ),
    "huggingface/transformers#10596": (
        """
        start()
        if rank == 0: dist.all_gather([total.clone(), total.clone()], total)
        dist.barrier()
        """,
        ["rank 0 called gloo:all_gather", "rank 1 called gloo:barrier"],
    ),
    "EleutherAI/sparsify#5": (
        MODEL
        + "for step in range(4):\n    model(batch).sum().backward()\n    if (rank, step) == (0, 2): dist.barrier()",
        ["rank 0 called gloo:barrier"],
    ),
    "FareedKhan-dev/train-llm-from-scratch#32": (
        MODEL + "model(batch).sum().backward()\nif rank == 0: model(batch)\ndist.destroy_process_group()",
        ["ranks.early_exit", "`if rank == 0: model(batch)`", "unwrapped"],
    ),
    "huggingface/accelerate#223": (
        "start()\nwhile rank == 0: sum(range(9999))\ndist.broadcast(total, 0)",
        ["rank 0, which was alive and still working", "longer timeout"],
    ),
    "FanqingM/MM-Eureka-V0#8": (
        "start(99); os.makedirs(f'tmp{rank}/x'); time.sleep(rank); "
        "os.renames(f'tmp{rank}', 'checkpoint'); dist.barrier()",
        ["one rank"],
    ),
    "huggingface/pytorch-image-models#693": (
        "start(99); open('tmp.pt', 'w'); dist.barrier(); os.rename('tmp.pt', 'last.pt'); dist.barrier()",
        ["one rank", "LOCAL_RANK"],
    ),
    "Physical-Intelligence/openpi#969": (
        "import shutil; start(99); os.makedirs('out', exist_ok=True); dist.barrier(); "
        "shutil.rmtree('out'); dist.barrier()",
        ["one rank"],
    ),
    "NVIDIA/DeepLearningExamples#1092": (
        "start(99); os.symlink('0.pt', 'last.pt'); dist.barrier()",
        ["one rank", "LOCAL_RANK"],
    ),
    "harlanhong/CVPR2022-DaGAN#30": (
        # It takes cuDNN's BatchNorm to fail for real.
        "raise RuntimeError('one of the variables needed for gradient computation has "
        "been modified by an inplace operation')",
        ["broadcast_buffers=False"],
    ),
    "Albert-Ma/COSTA#2": (
        "raise RuntimeError('Expected all tensors to be on the same device, but found "
        "at least two devices, cuda:0 and cpu!')",
        ["mixes devices"],
    ),
    "ai2cm/ace#120": (MODEL + "model.load_state_dict(bare.state_dict())", ["model.module"]),
    "pytorch/pytorch#76069": (
        "os.environ['MASTER_PORT'] = str(21000 + rank); start(4)",
        ["address of its own", "MASTER_PORT=2100"],
    ),
    "seba-1511/dist_tuto.pth#1": (
        "os.environ['TORCHELASTIC_USE_AGENT_STORE'] = 'False'; start(rank=0, world_size=2)",
        ["port that is taken"],
    ),
    "Project-MONAI/monai-physio#137": (
        MODEL
        + "for step in range(4):\n    loss = model(batch).sum()\n    if (rank, step) != (1, 2): loss.backward()\n",
        ["same collectives in the same order"],
    ),
    "QwenAudio/CosyVoice#297": (
        "start()\nfor step in range(3 + rank): dist.all_reduce(total)\ndist.barrier()",
        ["rank 0 called gloo:barrier", "number of steps"],
    ),
    "Lightning-AI/pytorch-lightning#6430": (
        """
        start()
        try:
            if rank == 1: raise ValueError("a bad batch")
            dist.all_reduce(total)
        except ValueError:
            dist.broadcast(total, 0)
        """,
        ["ValueError: a bad batch"],
    ),
    "ai2cm/ace#850": (
        """
        import threading
        start()
        if rank == 1:
            threading.Thread(target=time.sleep, args=(999,)).start()
            raise ValueError("the loss is NaN")
        dist.all_reduce(total)
        """,
        ["the job failed: rank 1", "ValueError: the loss is NaN"],
    ),
    "open-compass/opencompass#1040": (
        "sys.exit('Error: mkl-service + Intel(R) MKL: MKL_THREADING_LAYER=INTEL is "
        "incompatible with libgomp.so.1 library.')",
        ["MKL_THREADING_LAYER=GNU"],
    ),
    "mistralai/mistral-finetune#98": (
        """
        print("A module that was compiled using NumPy 1.x cannot be run in NumPy 2.1.1", file=sys.stderr)
        raise ImportError("numpy.core.multiarray failed to import")
        """,
        ["numpy<2"],
    ),
    "NVIDIA/nccl#479": ("start(); dist.send(total, 1 - rank); dist.recv(total, 1 - rank)", ["batch_isend_irecv"]),
    "pytorch/pytorch#172668": (
        "start()\nfor step in range(3): (dist.send if (step + rank) % 2 or step == 2 else dist.recv)(total, 1 - rank)",
        ["batch_isend_irecv"],
    ),
    "meta-pytorch/torchrec#4149": (
        """
        start()
        groups = [dist.new_group(timeout=datetime.timedelta(seconds=6)) for _ in range(2)]
        for group in groups[:: 1 - 2 * rank]: dist.all_reduce(total, group=group)
        """,
        ["waited for each other in different calls", "same order"],
    ),
    "cornstarch-org/Cornstarch#76": (
        "start()\nif rank == 0: dist.new_group([0, 1], timeout=datetime.timedelta(seconds=6))\ndist.barrier()",
        ["every rank must call new_group"],
    ),
    "h2oai/h2ogpt#671": (
        "raise ValueError('Inconsistent compute device and `device_id` on rank 3: cuda:0 vs cuda:3')",
        ["set_device"],
    ),
    "bghira/SimpleTuner#1239": (
        "torch.nn.functional.embedding(torch.tensor([0]), torch.empty(0))",
        ["sharded"],
    ),
    "sgl-project/sglang#33289": (
        """
        start()
        if rank == 1: dist.all_gather([total.clone(), total.clone()], total)
        dist.broadcast(total, 0)
        """,
        ["rank 1 called gloo:all_gather", "on the rank or the data"],
    ),
    "argonne-lcf/dlio_benchmark#297": (
        """
        import threading
        lock = threading.Lock()
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                with lock: return index
        start()
        if rank == 1: lock.acquire()
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
            dist.all_reduce(total)
        """,
        ["rank 1, which waited for data", "`with lock: return index`", "num_workers=0"],
    ),
    "huggingface/transformers#17412": (
        """
        import json
        start()
        with open("config.json" if rank == 0 else os.devnull, "w"):
            dist.barrier()
            json.load(open("config.json")) if rank else time.sleep(999)
        """,
        ["another rank was writing it"],
    ),
    "karpathy/nanochat#336": (
        """start(); rank == 0 and os.makedirs("last", exist_ok=not time.sleep(999)); torch.save(total, "last/1.pt")""",
        ["only one rank makes it", "exist_ok=True"],
    ),
    "bghira/SimpleTuner#1880": (
        """import torch.distributed.checkpoint as dcp; start(); dcp.load({"total": total}, checkpoint_id=".")""",
        ["no finished distributed checkpoint"],
    ),
    "rwth-i6/returnn#1554": (
        "list(torch.utils.data.DataLoader([lambda: 1], num_workers=1, multiprocessing_context='spawn'))",
        ["such as a data loader's", "top level"],
    ),
    "pytorch/pytorch#12261": ("start(); torch.save(dist.group.WORLD, f'{rank}.pt')", ["holds a process group"]),
    "NVIDIA-NeMo/Automodel#2468": (
        MODEL + "[model(batch).sum().backward() for step in range(4) if (rank, step) != (1, 1)]; dist.barrier()",
        ["rank 1 called gloo:barrier", "on the rank or the data"],
    ),
}


@pytest.mark.parametrize("report", REPORTS)
def test_the_cause_of_a_public_report_is_named(box, report):
    body, expected = REPORTS[report]
    job = box.start("--nodes=2", box.script(MEETING + textwrap.dedent(body)))
    assert job.process.wait(240) != 0
    said = job.err[job.err.rindex("gpulaunch: the job failed") :]
    for words in expected:
        assert words in said


def test_a_node_rank_that_stands_after_the_script_is_named(box):
    """ai4d-iasc/trixie#58"""
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    node = box.start(*flags, box.write("w.py", ""), "--node_rank=1").wait_for("Missing: node rank 1")
    assert "--node_rank=1 stands after the script" in node.err


def test_a_script_that_differs_between_nodes_is_named(box):
    """horovod/horovod#2640"""
    port, source = free_port(), box.script(MEETING + "start(); CALL")
    text = (box.directory / source).read_text()
    nodes = [
        box.static_node(rank, 2, port, box.write(f"copy{rank}/train.py", text.replace("CALL", call)))
        for rank, call in enumerate(["dist.barrier()", "dist.all_reduce(total)"])
    ]
    said = nodes[0].ends_with(1).err
    assert "train.py differs between" in said
    assert "the same code" in said
