"""Examples on other packages match one process. scripts/test-torch-recipes runs this."""

import os
import re
import subprocess
import sys
from pathlib import Path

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


def test_tensor_parallel_decoding_matches_one_process(torchrun):
    output = torchrun(3, "../../examples/tensor_parallel_llama.py", "--tokens=4")
    assert output.count("ms a token, logits within") == 2, output


def test_compressed_training_on_slow_links_follows_the_plain_loss():
    benchmark = [sys.executable, "benchmarks/compressed_ddp.py", "--steps=8", "--width=64"]
    output = subprocess.check_output(
        ["scripts/slow-hosts", "2", "1gbit", *benchmark],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        text=True,
        timeout=600,
    )
    curves = [[float(loss) for loss in line.split()[2:]] for line in output.splitlines()[1:]]
    assert len(curves) == 7 and curves[0][-1] < curves[0][0] - 0.1, output
    assert all(curve == pytest.approx(curves[0], abs=0.02) for curve in curves), output
