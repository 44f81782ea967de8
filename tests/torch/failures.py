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


def check_every_refusal_takes_a_call_number(device, rank, size):
    group = connected_group(device)
    if rank == 0:
        with pytest.raises(ValueError, match="one tensor a rank"):
            group.allreduce([torch.ones(5, device=device)] * 2)
    with raises_backend_error(r"rank 0 \(.*refused"):
        allreduce_and_wait(group, 5, device)


def check_types_that_tutti_lacks_differ(device, rank, size):
    dtype = torch.float8_e4m3fnuz if rank == 1 else torch.float8_e5m2fnuz
    group = connected_group(device)
    with raises_backend_error(r"disagree.*type[^$]*rank 1 \("):
        found = torch.zeros(size, 5, device=device).to(dtype)
        dist.all_gather(list(found), found[rank].clone(), group)
        dist.barrier(group)
    group = connected_group(device)
    with raises_backend_error("a send and its receive differ"):
        if rank < 2:
            (dist.recv if rank else dist.send)(torch.zeros(5).to(dtype), 1 - rank, group)
        dist.barrier(group)


def check_monitored_barrier(device, rank, size):
    group = connected_group(device)
    backend = group._get_backend(torch.device("cpu"))
    group.monitored_barrier(timedelta(seconds=60))
    if rank == 0:
        with raises_backend_error("ranks 1-2 +not yet in this call"):
            group.monitored_barrier(timedelta(seconds=0.3), wait_all_ranks=True)
        assert backend.get_error() == torch._C._distributed_c10d.ErrorType.TIMEOUT
    dist.barrier()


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
