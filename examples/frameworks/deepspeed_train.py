"""DeepSpeed with ZeRO: gpulaunch --nodes 2 deepspeed_train.py"""

import deepspeed
import torch

model = torch.nn.Linear(4, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    config={
        "train_micro_batch_size_per_gpu": 16,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    },
)
torch.manual_seed(engine.global_rank)
for _ in range(60):
    inputs = torch.randn(16, 4, device=engine.device)
    engine.backward((engine(inputs) - inputs.sum(1, keepdim=True)).square().mean())
    engine.step()

print(f"rank {engine.global_rank} of {engine.world_size}: weight {model.weight.mean():.2f}")
torch.distributed.destroy_process_group()
