"""Times a DDP step on each backend, and with no communication.

torchrun --nproc-per-node 2 benchmarks/ddp.py
"""

import argparse
import contextlib
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Loss = Callable[[Any], Any]


def resnet() -> tuple[Any, Loss]:
    import torchvision

    images = torch.randn(32, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (32,), device="cuda")
    return (
        torchvision.models.resnet50(),
        lambda model: torch.nn.functional.cross_entropy(model(images), labels),
    )


def gpt2() -> tuple[Any, Loss]:
    import transformers

    tokens = torch.randint(50257, (4, 512), device="cuda")
    return (
        transformers.GPT2LMHeadModel(transformers.GPT2Config()),
        lambda model: model(tokens, labels=tokens).loss,
    )


def time_steps(model: Any, loss: Loss, backend: str, steps: int) -> list[float]:
    """Milliseconds per step on the slowest rank, for each of three batches."""
    group = dist.new_group(backend="tutti" if backend == "no_sync" else backend)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=1e-4)
    times = []
    for count in (3, steps, steps, steps):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count):
            with wrapped.no_sync() if backend == "no_sync" else contextlib.nullcontext():
                with torch.autocast("cuda", torch.bfloat16):
                    value = loss(wrapped)
                value.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        slowest = torch.tensor((time.perf_counter() - start) * 1000 / count)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(slowest.item())
    if backend != "no_sync":
        sums = [None] * dist.get_world_size()
        dist.all_gather_object(sums, sum(p.double().sum().item() for p in model.parameters()))
        if len(set(sums)) != 1:
            raise SystemExit(f"the ranks' parameters differ on {backend}: {sums}")
    return times[1:]


def to_row(name: str, model: Any, times: dict[str, list[float]]) -> dict[str, Any]:
    timings = {
        backend: {
            "time_us": statistics.median(each) * 1000,
            "least_us": min(each) * 1000,
            "most_us": max(each) * 1000,
        }
        for backend, each in times.items()
    }
    return {
        "collective": "step",
        "model": name,
        "type": "f32",
        "bytes": sum(p.nbytes for p in model.parameters()),
        "in_place": timings.pop("tutti", None),
        "out_of_place": None,
        "peers": timings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["no_sync", "tutti", "gloo"])
    parser.add_argument("--steps", type=int, default=10, help="in each batch")
    parser.add_argument("--json", type=Path, help="also write the times here, as tutti-bench does")
    flags = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("tutti")
    rows = []
    for name, make in (("ResNet-50", resnet), ("GPT-2", gpt2)):
        with torch.device("cuda"):
            model, loss = make()
        times = {}
        for backend in flags.backends:
            each = times[backend] = time_steps(model, loss, backend, flags.steps)
            if dist.get_rank() == 0:
                spread = f"{min(each):.1f} to {max(each):.1f}"
                print(f"{name:10} {backend:8} {statistics.median(each):7.1f} ms ({spread})")
        rows.append(to_row(name, model, times))
    if flags.json and dist.get_rank() == 0:
        report = {
            "version": 1,
            "machine": torch.cuda.get_device_name(),
            "libraries": [f"PyTorch {torch.__version__}"],
            "rows": rows,
        }
        flags.json.write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
