"""Accelerate on tutti: torchrun --nproc-per-node 2 with_accelerate.py"""

import torch
import torch.distributed as dist
from accelerate import Accelerator

torch.manual_seed(0)
model, inputs, targets = torch.nn.Linear(8, 1), torch.randn(12, 8), torch.randn(12, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

dist.init_process_group("tutti")  # Accelerate then keeps this group.
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model, optimizer = accelerator.prepare(model, optimizer)

own = slice(accelerator.process_index, None, accelerator.num_processes)
inputs, targets = inputs.to(accelerator.device), targets.to(accelerator.device)
for _ in range(10):
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs[own]), targets[own]))
    optimizer.step()

loss = torch.nn.functional.mse_loss(model(inputs), targets)
accelerator.print(f"{dist.get_backend()} on {dist.get_world_size()} ranks: loss {loss:.6f}")
dist.destroy_process_group()
