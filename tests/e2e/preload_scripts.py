"""Scripts for comparing launchers: usual ones, and ones written to break preloading."""

from typing import NamedTuple

# Every script ends in this, with its losses.
REPORT = """
def report(losses=()):
    import gc, json, os, sys
    seen = {"losses": list(losses), "draws": DRAWS, "env": dict(os.environ), "argv": sys.argv, "path": sys.path}
    seen["forked"] = "-X" in open("/proc/self/cmdline").read().split("\\0")
    seen["collector"] = gc.isenabled(), gc.get_threshold()
    seen["directory"] = os.path.basename(os.getcwd())
    if torch := sys.modules.get("torch"):
        seen["threads"] = torch.get_num_threads(), torch.get_num_interop_threads()
    files = {name: object.__getattribute__(module, "__dict__").get("__file__")
             for name, module in [*sys.modules.items()] if issubclass(type(module), type(sys))}
    seen["modules"] = {name: file for name, file in files.items()
                       if name.split(".")[0] not in sys.stdlib_module_names and not name.startswith(OURS)}
    targets = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd") if int(fd) > 2]
    seen["files"] = sorted(path for path in targets if os.path.isfile(path) and "/watch/" not in path)
    seen["stdin"] = sys.stdin.name, sys.stdin.seekable(), sys.stdin.read()
    with open(f"{os.environ['RESULTS']}/{os.environ['RANK']}.json", "w") as out:
        json.dump(seen, out)
OURS = "_gpulaunch", "sitecustomize", "_sysconfigdata"
import os, random, sys
DRAWS = [random.random()]
DRAWS += [sys.modules["numpy"].random.rand()] if "numpy" in sys.modules else []
DRAWS += [sys.modules["torch"].rand(1).item()] if "torch" in sys.modules else []
"""

TRAIN = """
def train(batches=None):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    torch.manual_seed(1 + dist.get_rank())
    for inputs in batches() if batches else torch.randn(5, 8, 4):
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        for weights, gradient in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
            dist.all_reduce(gradient)
            weights.data -= 0.05 * gradient
        yield loss.item()
    dist.destroy_process_group()
"""

LOADER = """
class Noise(torch.utils.data.Dataset):
    def __len__(self): return 24
    def __getitem__(self, _): return torch.randn(4) + numpy.random.rand() + random.random()
if __name__ == "__main__":
    report(train(lambda: torch.utils.data.DataLoader(Noise(), 8, True, num_workers=2, multiprocessing_context="%s")))
"""

TRAINER = """
set_seed(0)
words = datasets.Dataset.from_dict({"input_ids": [[(row * 7 + place) % 50 for place in range(8)] for row in range(32)]})
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2))
options = TrainingArguments(
    "out", max_steps=4, logging_steps=1, per_device_train_batch_size=4, use_cpu=True, ddp_backend="gloo",
    report_to=[], save_strategy="no")
trainer = Trainer(model, options, train_dataset=words.map(lambda row: {"labels": row["input_ids"]}))
trainer.train()
report(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
"""

LIGHTNING = """
lightning.seed_everything(0)
losses = []
class Sum(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, inputs):
        losses.append(loss := torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(1, keepdim=True)))
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, barebones=True)
trainer.fit(Sum(), torch.utils.data.DataLoader(list(torch.randn(64, 4)), batch_size=8))
report(loss.item() for loss in losses)
"""

DEEPSPEED = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
zero = {"stage": 1, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, "zero_allow_untested_optimizer": True})
torch.manual_seed(1 + engine.global_rank)
losses = []
for inputs in torch.randn(4, 8, 4):
    losses.append(loss := (engine(inputs) - inputs.sum(1, keepdim=True)).square().mean())
    engine.backward(loss), engine.step()
report(loss.item() for loss in losses)
torch.distributed.destroy_process_group()
"""

ACCELERATE = """
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
torch.manual_seed(1 + accelerator.process_index)
losses = []
for inputs in torch.randn(4, 8, 4):
    losses.append(loss := (model(inputs) - inputs.sum(1, keepdim=True)).square().mean())
    accelerator.backward(loss), optimizer.step(), optimizer.zero_grad()
report(loss.item() for loss in losses)
accelerator.end_training()
"""

JAX = """
rank = int(os.environ["RANK"])
jax.distributed.initialize(os.environ["JAX_MEETS_AT"], 2, rank, coordinator_bind_address=os.environ["JAX_MEETS_AT"])
def step(weights, inputs):
    loss, gradient = jax.value_and_grad(lambda w: jnp.square(inputs @ w - inputs.sum(1)).mean())(weights)
    return weights - 0.1 * jax.lax.pmean(gradient, "ranks"), loss
weights, losses = jnp.zeros((1, 4)), []
for key in jax.random.split(jax.random.key(rank), 4):
    weights, loss = jax.pmap(step, axis_name="ranks")(weights, jax.random.normal(key, (1, 8, 4)))
    losses.append(loss.addressable_data(0).item())
report(losses)
"""

# The user's own files, and packages that are installed.
FILES = {
    "settings.py": "import os\nos.environ['OMP_NUM_THREADS'] = '2'",
    "vendored/yaml.py": "VALUE = 7",
    "app/__init__.py": '"""Empty."""',
    "site-packages/by_rank.py": "import os\nVALUE = int(os.environ['LOCAL_RANK'])",
    "site-packages/draws.py": "import random\nVALUE = random.random()",
    "site-packages/seeds.py": "import torch\ntorch.manual_seed(3)",
    "site-packages/sets.py": "import os\nos.environ['SET_BY_IMPORT'] = '1'",
    "site-packages/opens.py": "FILE = open(__file__)",
    "site-packages/hooks.py": "import settings",
    "site-packages/computes.py": "import torch\ntorch.set_num_threads(2)\ntorch.ones(1 << 22).exp().sum()",
    "site-packages/listens.py": """
        import queue, threading
        asked, told = queue.Queue(), queue.Queue()
        threading.Thread(target=lambda: told.put(asked.get()), daemon=True).start()
    """,
    "site-packages/scratch.py": "import tempfile\nDIRECTORY = tempfile.TemporaryDirectory()",
}


class Script(NamedTuple):
    head: str
    is_forked: bool
    body: str = "report(train())"
    is_module: bool = False

    @property
    def text(self):
        return "\n".join([self.head, REPORT, TRAIN, self.body])


def with_value(value):
    return f"report([*train(), {value}])"


SCRIPTS = {
    "plain": Script("import torch\nimport torch.distributed as dist", True),
    "docstring and constants": Script(
        '"""Doc."""\nimport argparse, os\nRANK = int(os.environ["RANK"])\nimport torch', True
    ),
    "numpy first": Script("import numpy as np\nimport torch", True),
    "numpy alone": Script("import numpy.random", True, "numpy.random.seed(1); report(numpy.random.rand(3))"),
    "imports in main": Script("def main():\n    import torch\nif __name__ == '__main__':\n    main()", True),
    "a module": Script("import torch", True, is_module=True),
    "an optional import": Script("import torch\ntry:\n    import absent\nexcept ImportError:\n    pass", True),
    "a star": Script("from torch.nn import *", True),
    "the compiler": Script("import torch._dynamo\nfrom torch.distributed.fsdp import fully_shard", True),
    "forked loaders": Script("import numpy, torch", True, LOADER % "fork"),
    "spawned loaders": Script("import numpy, torch", True, LOADER % "spawn"),
    "loaders from a fork server": Script("import numpy, torch", True, LOADER % "forkserver"),
    "Trainer": Script(
        "import datasets\nfrom transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed",
        True,
        TRAINER,
    ),
    "Lightning": Script("import lightning\nimport torch", True, LIGHTNING),
    "DeepSpeed": Script("import torch\nimport deepspeed", True, DEEPSPEED),
    "Accelerate": Script("import torch\nfrom accelerate import Accelerator", True, ACCELERATE),
    "JAX": Script("import jax\nimport jax.numpy as jnp", True, JAX),
    "threads set first": Script("import os\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch", False),
    "threads set by putenv": Script("from os import putenv as put\nput('OMP_NUM_THREADS', '2')\nimport torch", False),
    "threads set by a helper": Script("import settings\nimport torch", False),
    "threads set by a default": Script(
        "import os\ndef f(x=os.environ.update(OMP_NUM_THREADS='2')): pass\nimport torch", False
    ),
    "threads set in between": Script("import os, numpy\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch", True),
    "threads set too late": Script("import os, torch\nos.environ['OMP_NUM_THREADS'] = '2'", True),
    "a cache set in between": Script(
        "import os, torch\nos.environ['HF_HOME'] = '/nowhere'\nimport datasets",
        True,
        with_value("str(datasets.config.HF_CACHE_HOME)"),
    ),
    "a vendored package": Script(
        "import sys\nsys.path.insert(0, 'vendored')\nimport yaml, torch", False, with_value("yaml.VALUE")
    ),
    "another directory": Script("import os\nos.chdir('vendored')\nimport torch", False),
    "a look at the modules": Script("import sys\nHAD = 'torch' in sys.modules\nimport torch", False, with_value("HAD")),
    "a variable read early": Script(
        "import os\nBEFORE = os.getenv('SET_BY_IMPORT')\nimport sets, torch", False, with_value("BEFORE")
    ),
    "a package that sets a variable": Script("import sets, torch", True),
    "a package that reads the rank": Script("import torch, by_rank", True, with_value("by_rank.VALUE")),
    "a package that draws": Script("import draws, torch", False, "DRAWS.append(draws.VALUE); report(train())"),
    "a package that seeds": Script("import seeds", True, with_value("DRAWS.pop()")),
    "a package that keeps a file": Script("import torch, opens", True, with_value("opens.FILE.read()")),
    "a package that imports ours": Script("import hooks, torch", False),
    "a package that uses OpenMP": Script(
        "import torch, computes", True, with_value("torch.ones(1 << 22).exp().sum().item()")
    ),
    "a package with a thread": Script(
        "import torch, listens", True, "listens.asked.put(5); " + with_value("listens.told.get(timeout=20)")
    ),
    "a package with a directory": Script(
        "import scratch, torch", False, "DRAWS.append(scratch.DIRECTORY.name); report()"
    ),
    "streams made anew": Script("import torch", True, "sys.stdout.reconfigure(encoding='utf-16'); report(train())"),
}
