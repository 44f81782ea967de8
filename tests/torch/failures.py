"""Errors name the rank at fault. Each check fails a group of its own."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from job import run


def raises_backend_error(words):
    return pytest.raises(dist.DistBackendError, match=words)


def allreduce_and_wait(group, count, device):
    dist.all_reduce(torch.ones(count, device=device), group=group)
    dist.barrier(group)


def connected_group(device, seconds=60):
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    allreduce_and_wait(group, 1, device)
    dist.barrier()
    return group


def check_mismatch(device, rank, size):
    with raises_backend_error(r"disagree.*count[^$]*rank 1 \("):
        allreduce_and_wait(connected_group(device), 5 + (rank == 1), device)


def check_a_call_rejected_on_one_rank(device, rank, size):
    group = connected_group(device)
    if rank == 2:
        with pytest.raises(ValueError):
            dist.all_reduce(torch.ones(1, device=device).expand(5), group=group)
    with raises_backend_error(r"rank 2 \(.*refused"):
        allreduce_and_wait(group, 5, device)


def check_timeout(device, rank, size):
    group = connected_group(device, 3)
    if rank != 1:
        with raises_backend_error(r"rank 1 \(.*not yet in this call"):
            dist.all_reduce(torch.ones(5, device=device), group=group, async_op=True).wait()
            # On CUDA, wait() has already returned, so the error is raised asynchronously here.
            for _ in range(3000):
                time.sleep(0.01)
    dist.barrier()


def check_ctrl_c(device, rank, size):
    group = dist.new_group()
    if rank == 0:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            allreduce_and_wait(group, 5, device)
    dist.barrier()
    with raises_backend_error("rank 0 aborted"):
        allreduce_and_wait(group, 5, device)


def check_a_subgroup_names_global_ranks(device, rank, size):
    group = dist.new_group([1, 2])
    if rank > 0:
        with raises_backend_error(r"in the job +rank 2"):
            allreduce_and_wait(group, 4 + rank, device)
    dist.barrier()


def check_a_rank_that_exits(device, rank, size):
    dist.barrier()
    if rank == 2:
        time.sleep(0.5)
        os._exit(0)  # Any other status would have torchrun end the rest.
    with raises_backend_error("lost rank 2"):
        allreduce_and_wait(None, 5, device)


if __name__ == "__main__":
    run(globals())
