"""A tensor-parallel decode step gives the same under torch.compile's CUDA graphs as without."""

import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from job import data, run, same
from torch._dynamo.utils import counters

WIDTH, INNER, LAYERS = 64, 48, 3


def check_a_compiled_decode_step(device, rank, size):
    # Small whole numbers, so that no order of additions changes a bit.
    ups = [data(rank, WIDTH, INNER, call=i, device=device) - 2 for i in range(LAYERS)]
    downs = [data(rank, INNER, WIDTH, call=10 + i, device=device) - 2 for i in range(LAYERS)]

    def step(hidden):
        for up, down in zip(ups, downs, strict=True):
            partial = torch.relu(hidden @ up) @ down
            hidden = (hidden + collectives.all_reduce(partial, "sum", dist.group.WORLD)) % 7 - 3
        return hidden

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for token in range(12):
            hidden = data(size, 3, WIDTH, call=token, device=device)
            same(compiled(hidden).clone(), step(hidden))
    assert not counters["inductor"]["cudagraph_skips"]


if __name__ == "__main__":
    # NCCL takes ranks on one GPU only as separate hosts.
    os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}
    run(globals())
