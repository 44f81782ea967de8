"""Times an FSDP2 step, its compute alone, and its collectives alone.

torchrun --nproc-per-node 4 benchmarks/fsdp.py
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class Omitted:
    """Stands in for one of FSDP2's collectives, and lists the calls that it leaves out."""

    def __init__(self, collective: Callable[..., object], calls: list[Callable[[], object]]):
        self.collective = collective
        self.calls = calls
        self.records = True

    def allocate(self, size: Any, *, dtype: Any, device: Any) -> Any:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Any, input_tensor: Any, **options: Any) -> None:
        if self.records:
            options["async_op"] = False
            buffers = torch.zeros_like(output_tensor), torch.zeros_like(input_tensor)
            self.calls.append(functools.partial(self.collective, *buffers, **options))


def milliseconds(step: Callable[[], object], device: Any, steps: int) -> float:
    """For one step on the slowest rank: the median of three batches, after one to warm up."""
    times = []
    for _ in range(4):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.get_device_module(device).synchronize()
        slowest = torch.tensor((time.perf_counter() - start) * 1000 / steps, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(slowest.item())
    return float(statistics.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tutti")
    parser.add_argument("--registered", action="store_true", help="take buffers from the backend")
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 16")
    parser.add_argument("--tokens", type=int, default=512, help="in each of 8 sequences")
    parser.add_argument("--steps", type=int, default=4, help="in each batch")
    flags = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(flags.backend)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))

    layer = functools.partial(torch.nn.TransformerEncoderLayer, dropout=0.0, batch_first=True)
    layers = [layer(flags.width, 16, 4 * flags.width, device=device) for _ in range(8)]
    model = torch.nn.Sequential(*layers)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        module.set_allocate_memory_from_process_group_for_comm(flags.registered)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randn(8, flags.tokens, flags.width, device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens).float().square().mean().backward()
        optimizer.step()

    whole = milliseconds(step, device, flags.steps)

    calls: list[Callable[[], object]] = []
    gather = Omitted(dist.all_gather_into_tensor, calls)
    scatter = Omitted(dist.reduce_scatter_tensor, calls)
    for module in layers:
        module.set_custom_all_gather(gather)
        module.set_custom_reduce_scatter(scatter)
    step()
    gather.records = scatter.records = False
    compute = milliseconds(step, device, flags.steps)
    collectives = milliseconds(lambda: [call() for call in calls], device, flags.steps)
    if dist.get_rank() == 0:
        print(
            f"step {whole:.1f} ms, compute {compute:.1f}, {len(calls)} collectives "
            f"{collectives:.1f}: {whole / (compute + collectives):.2f} times their sum"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
