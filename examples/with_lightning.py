"""Lightning on tutti: torchrun --nproc-per-node 2 with_lightning.py"""

import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model, inputs, targets = Regression(), torch.randn(12, 8), torch.randn(12, 1)

trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="tutti"),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=10,
    barebones=True,
)
trainer.fit(model, DataLoader(TensorDataset(inputs, targets), batch_size=12))

loss = torch.nn.functional.mse_loss(model.linear(inputs), targets)
trainer.print(f"{dist.get_backend()} on {dist.get_world_size()} ranks: loss {loss:.6f}")
