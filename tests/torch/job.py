"""What the scripts that run under torchrun share."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def run(checks):
    """Runs each check_* function. Arguments: the device, and optionally the backend and names."""
    kind, backend, *names = (sys.argv[1:] + ["tutti"]) if len(sys.argv) == 2 else sys.argv[1:]
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    bound = device if kind == "cuda" else None
    dist.init_process_group(backend, timeout=timedelta(seconds=60), device_id=bound)
    for name, check in list(checks.items()):  # A warning adds a global.
        if name.startswith("check_") and (not names or name in names):
            check(device, dist.get_rank(), dist.get_world_size())
            if dist.get_rank() == 0:
                print(name, "passed", flush=True)
    dist.destroy_process_group()


def data(rank, *shape, call=0, dtype=torch.float32, device="cpu"):
    """Small whole numbers, which every type sums exactly."""
    generator = torch.Generator().manual_seed(1000 * call + rank)
    return torch.randint(0, 5, shape, generator=generator).to(device, dtype)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def delay(device):
    """Keeps the current stream busy, which exposes a call that does not wait for it."""
    if device.type == "cuda":
        torch.cuda._sleep(20_000_000)
