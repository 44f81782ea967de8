"""The manual's recipes end with the loss of one process. scripts/test-torch-recipes runs this."""

import re

import pytest
import torch


def loss_of_one_process():
    torch.manual_seed(0)
    model, inputs, targets = torch.nn.Linear(8, 1), torch.randn(12, 8), torch.randn(12, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return torch.nn.functional.mse_loss(model(inputs), targets).item()


@pytest.mark.parametrize("name", ["accelerate", "lightning", "deepspeed"])
def test_recipe(torchrun, name):
    if torch.cuda.device_count() == 1:
        pytest.skip("these frameworks need a GPU for each rank, or none")
    output = torchrun(2, f"../../examples/with_{name}.py")
    found = re.findall(r"tutti on 2 ranks: loss (\S+)", output)
    assert [float(loss) for loss in found] == [pytest.approx(loss_of_one_process(), 1e-4)], output
