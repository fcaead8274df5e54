"""Failures from public bug reports, each reduced to a script of our own. The expected causes are model-labelled."""

import textwrap

import pytest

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
        MODEL + "for step in range(4):\n    model(batch).sum().backward()\n    if (rank, step) == (0, 2): dist.barrier()",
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
        "start(99); os.makedirs(f'tmp{rank}/x'); time.sleep(rank); os.renames(f'tmp{rank}', 'checkpoint'); dist.barrier()",
        ["one rank"],
    ),
    "huggingface/pytorch-image-models#693": (
        "start(99); open('tmp.pt', 'w'); dist.barrier(); os.rename('tmp.pt', 'last.pt'); dist.barrier()",
        ["one rank", "LOCAL_RANK"],
    ),
    "Physical-Intelligence/openpi#969": (
        "import shutil; start(99); os.makedirs('out', exist_ok=True); dist.barrier(); shutil.rmtree('out'); dist.barrier()",
        ["one rank"],
    ),
    "NVIDIA/DeepLearningExamples#1092": (
        "start(99); os.symlink('0.pt', 'last.pt'); dist.barrier()",
        ["one rank", "LOCAL_RANK"],
    ),
    "harlanhong/CVPR2022-DaGAN#30": (
        MODEL + "(model(batch).sum() + model(batch).sum()).backward()",
        ["broadcast_buffers=False"],
    ),
    "Albert-Ma/COSTA#2": (
        "raise RuntimeError('Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!')",
        ["mixes devices"],
    ),
    "ai2cm/ace#120": (MODEL + "model.load_state_dict(bare.state_dict())", ["model.module"]),
    "pytorch/pytorch#76069": (
        "os.environ['MASTER_PORT'] = str(21000 + rank); start(4)",
        ["changed MASTER_PORT"],
    ),
    "seba-1511/dist_tuto.pth#1": (
        "os.environ['TORCHELASTIC_USE_AGENT_STORE'] = 'False'; start(rank=0, world_size=2)",
        ["port that is taken"],
    ),
    "Project-MONAI/monai-physio#137": (
        MODEL + "for step in range(4):\n    loss = model(batch).sum()\n    if (rank, step) != (1, 2): loss.backward()\n",
        ["same collectives in the same order|same ones in the same order"],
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
        "sys.exit('Error: mkl-service + Intel(R) MKL: MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1 library.')",
        ["MKL_THREADING_LAYER=GNU"],
    ),
    "mistralai/mistral-finetune#98": (
        """
        print("A module that was compiled using NumPy 1.x cannot be run in\\nNumPy 2.1.1 as it may crash.", file=sys.stderr)
        raise ImportError("numpy.core.multiarray failed to import")
        """,
        ["numpy<2"],
    ),
}


@pytest.mark.parametrize("report", REPORTS)
def test_the_cause_of_a_public_report_is_named(box, report):
    body, expected = REPORTS[report]
    job = box.start("--nodes=2", box.script(MEETING + textwrap.dedent(body)))
    assert job.process.wait(240) != 0
    said = job.err[job.err.rindex("gpulaunch: the job failed") :]
    for words in expected:
        assert any(wording in said for wording in words.split("|")), said
