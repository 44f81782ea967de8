"""A rank that leaves waits for no call that nobody will answer, but its sends still arrive."""

import sys
import time

import torch
import torch.distributed as dist
from forks import job, raises, run
from job import data, same

LARGE = 1_000_003  # Such a send cannot finish before its receive is posted.


@job(3)
def open_receives_hold_nobody(me):
    """Rank 0 destroys its group, and rank 1 just ends. Rank 2 outlives both."""
    dist.irecv(torch.zeros(3), (me.rank + 1) % 3, tag=9)
    listening = dist.irecv(torch.zeros(3), tag=8)
    dist.barrier()
    if me.rank == 0:
        dist.destroy_process_group()
        with raises("aborted", "closed before a send matched"):
            listening.wait()
    if me.rank == 2:
        me.wait_for_exit(0, 1)


@job(3)
def dropped_calls_arrive_after_their_rank_has_left(me):
    """Rank 0 destroys its group, and rank 1 just ends."""
    if me.rank < 2:
        for count in (5, LARGE):
            dist.isend(data(me.rank, count, 2).t(), 2)
        dist.all_reduce(data(me.rank, 7), async_op=True)
        me.tell("leaving")
        if me.rank == 0:
            dist.destroy_process_group()
        return
    me.wait_for("leaving", 0, 1)
    time.sleep(2.5)  # Rank 1's interpreter has ended.
    dist.all_reduce(total := data(2, 7))
    same(total, sum(data(rank, 7) for rank in range(3)))
    for sender in (0, 1):
        for count in (5, LARGE):
            dist.recv(found := torch.zeros(2, count), sender)
            same(found, data(sender, count, 2).t())


@job(4, statuses={0: 3, 1: 1, 2: 1})
def failing_ranks_abandon_their_calls(me):
    """By sys.exit, by an exception, and by destroying the group while handling one."""
    groups = [dist.new_group([rank, 3]) for rank in range(3)]
    if me.rank == 3:
        me.wait_for_exit(0, 1, 2)
        for rank, group in enumerate(groups):
            with raises("aborted", ranks=[rank]):
                dist.barrier(group)
        return
    dist.isend(torch.zeros(LARGE), 3, groups[me.rank])
    dist.all_reduce(torch.zeros(5), group=groups[me.rank], async_op=True)
    if me.rank == 0:
        sys.exit(3)
    try:
        raise RuntimeError("this traceback is expected")
    finally:
        if me.rank == 2:
            dist.destroy_process_group()


@job(2)
def sends_that_nobody_receives(me):
    dist.isend(torch.zeros(LARGE), 1 - me.rank)
    if me.rank == 0:
        dist.destroy_process_group()


@job(2)
def a_collective_that_nobody_joins(me):
    if me.rank == 0:
        dist.all_reduce(torch.zeros(5), async_op=True)


@job(2)
def a_peer_that_waits_in_another_group_is_told(me):
    group = dist.new_group()
    if me.rank == 0:
        dist.all_reduce(torch.zeros(5), async_op=True)
        return
    with raises("mismatch", "closed the communicator", [0]):
        dist.recv(torch.zeros(1), 0, group)


if __name__ == "__main__":
    run(globals(), ends_python=True)
