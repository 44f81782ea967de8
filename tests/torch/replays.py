"""A program that only replays a graph learns of a rank's death, and gets NaN until then."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from job import run


def check_a_death_between_replays(device, rank, size):
    values = torch.ones(4099, device=device)
    dist.all_reduce(values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(values)
    with pytest.raises(dist.DistBackendError, match="lost rank 1"):
        for step in range(3000):
            if rank == 1 and step == 5:
                os._exit(0)  # Any other status would have torchrun end the rest.
            values.fill_(step + rank)
            graph.replay()
            assert (values == 2 * step + 1).all() if step < 5 else values.isnan().all()
            time.sleep(0.01)


if __name__ == "__main__":
    run(globals())
