"""A rank uses only its own GPU, even when tutti's threads release its calls."""

import torch
import torch.distributed as dist
from job import run


def check_dropped_calls_make_no_context(device, rank, size):
    for _ in range(50):
        dist.all_reduce(torch.ones(1_000_003, device=device), async_op=True).get_future()
    dist.barrier()
    dist.group.WORLD._wait_for_pending_works()
    indices = range(torch.cuda.device_count())
    assert [i for i in indices if torch._C._cuda_hasPrimaryContext(i)] == [device.index]


if __name__ == "__main__":
    run(globals())
