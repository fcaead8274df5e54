"""Lightning: gpulaunch --nodes 2 lightning_train.py"""

import os

import lightning
import torch


class Sum(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


# Lightning wants the job's shape from the script, and checks it against the launcher's.
trainer = lightning.Trainer(
    strategy="ddp",
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=1,
    barebones=True,
)
model = Sum()
trainer.fit(model, torch.utils.data.DataLoader(list(torch.randn(2048, 4)), batch_size=16))  # type: ignore[arg-type]
print(f"rank {trainer.global_rank} of {trainer.world_size}: weight {model.layer.weight.mean():.2f}")
