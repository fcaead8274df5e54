"""Hugging Face Accelerate: gpulaunch --nodes 2 accelerate_train.py (without GPUs, set ACCELERATE_USE_CPU=1)."""

import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
torch.manual_seed(accelerator.process_index)
for _ in range(60):
    inputs = torch.randn(16, 4, device=accelerator.device)
    optimizer.zero_grad()
    accelerator.backward((model(inputs) - inputs.sum(1, keepdim=True)).square().mean())
    optimizer.step()

weight = accelerator.unwrap_model(model).weight.mean()
print(f"rank {accelerator.process_index} of {accelerator.num_processes}: weight {weight:.2f}")
accelerator.end_training()
