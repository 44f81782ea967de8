"""Trains a small GPT-2 on slow links with each way to send gradients: step time and loss curve.

scripts/slow-hosts 2 1gbit python benchmarks/compressed_ddp.py

It learns the bytes of tutti's manual, from the same start and the same batches each time.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from tutti_torch.ddp import CompressionState, compression_hook

SEQUENCE, BATCH, POINTS = 64, 2, 4
WAYS = [
    "gloo",
    "gloo-bf16",
    "tutti",
    "tutti-bf16",
    "tutti-int8",
    "tutti-bf16-feedback",
    "tutti-int8-feedback",
]


def wrap(model: Any, way: str) -> Any:
    backend, *options = way.split("-")
    group = dist.new_group(backend=backend)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    if options and backend == "gloo":
        wrapped.register_comm_hook(group, bf16_compress_hook)
    elif options:
        state = CompressionState(
            "int8" if "int8" in options else "bf16", group, "feedback" in options
        )
        wrapped.register_comm_hook(state, compression_hook)
    return wrapped


def train(way: str, text: Any, flags: argparse.Namespace) -> tuple[float, list[float]]:
    """Returns the median seconds of a step, and each step's loss over all ranks."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256,
        n_positions=SEQUENCE,
        n_embd=flags.width,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = wrap(transformers.GPT2LMHeadModel(config).to(text.device).eval(), way)  # No dropout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    batches = torch.Generator().manual_seed(dist.get_rank())
    times, losses = [], torch.zeros(flags.steps)
    for step in range(flags.steps):
        starts = torch.randint(len(text) - SEQUENCE, (BATCH, 1), generator=batches)
        tokens = text[starts + torch.arange(SEQUENCE)]
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
        times.append(time.perf_counter() - start)
    sums = [None] * dist.get_world_size()
    dist.all_gather_object(sums, sum(p.double().sum().item() for p in model.parameters()))
    if len(set(sums)) != 1:
        raise SystemExit(f"the ranks' parameters differ with {way}: {sums}")
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    return statistics.median(times), losses.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--steps", type=int, default=100, help=f"at least {POINTS}")
    parser.add_argument("--width", type=int, default=256, help="of the model, a multiple of 4")
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    if flags.steps < POINTS:
        parser.error(f"--steps must be at least {POINTS}")
    dist.init_process_group("tutti")
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = torch.tensor(list(b"".join(page.read_bytes() for page in pages)), device=flags.device)
    each = flags.steps // POINTS
    if dist.get_rank() == 0:
        print(f"{'':20} ms a step   mean loss of each {each} steps")
    for way in flags.ways:
        seconds, losses = train(way, text, flags)
        curve = [statistics.mean(losses[i * each : (i + 1) * each]) for i in range(POINTS)]
        if dist.get_rank() == 0:
            print(f"{way:20} {seconds * 1000:9.0f}  ", *(f"{x:.4f}" for x in curve), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
