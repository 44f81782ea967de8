"""DeepSpeed's ZeRO stage 2 on tutti: torchrun --nproc-per-node 2 with_deepspeed.py"""

import deepspeed
import torch
import torch.distributed as dist

torch.manual_seed(0)
model, inputs, targets = torch.nn.Linear(8, 1), torch.randn(12, 8), torch.randn(12, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {
    "train_batch_size": 12,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}

deepspeed.init_distributed(dist_backend="tutti")
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

own = slice(dist.get_rank(), None, dist.get_world_size())
inputs, targets = inputs.to(engine.device), targets.to(engine.device)
for _ in range(10):
    engine.backward(torch.nn.functional.mse_loss(engine(inputs[own]), targets[own]))
    engine.step()

loss = torch.nn.functional.mse_loss(engine(inputs), targets)
if dist.get_rank() == 0:
    print(f"{dist.get_backend()} on {dist.get_world_size()} ranks: loss {loss:.6f}")
dist.destroy_process_group()
