"""Deadlines of messages, and calls of different kinds in different orders."""

import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import tutti_torch
from forks import KILLED, die, job, raises, run
from job import data, same

SHORT = timedelta(seconds=0.5)


def group_with_a_short_timeout():
    group = dist.new_group()
    group._get_backend(torch.device("cpu"))._set_default_timeout(SHORT)
    return group


@job(3)
def a_deadline_starts_when_somebody_waits(me):
    group = group_with_a_short_timeout()
    found = torch.zeros(3, 5)
    if me.rank == 0:
        works = [dist.irecv(found[tag], 1, group, tag) for tag in range(3)]
        assert not works[1].is_completed()
        with raises("timeout", "not done after 20 ms", [1]):
            works[2].wait(timedelta(milliseconds=20))
        works[2].wait(timedelta(days=365 * 300))  # Far longer than the group's timeout.
        me.wait_for("sent", 1)
        for work in works:
            work.wait()
        same(found, data(1, 3, 5))
        with raises("timeout", ranks=[2]):
            dist.recv(found[0], 2, group)
    elif me.rank == 1:
        time.sleep(4 * SHORT.total_seconds())
        for tag in reversed(range(3)):
            dist.send(data(1, 3, 5)[tag], 0, group, tag)
        me.tell("sent")
    me.meet("done")


@job(2)
def a_future_has_a_deadline(me):
    group = group_with_a_short_timeout()
    if me.rank == 0:
        with raises("timeout", ranks=[1]):
            dist.irecv(torch.zeros(1), 1, group).get_future().wait()
    me.meet("done")


@job(3)
def a_listener_outlasts_its_peer(me):
    if me.rank == 2:
        return
    listening = dist.irecv(torch.zeros(1), 2)
    me.wait_for_exit(2)
    time.sleep(0.7)
    sending = dist.isend(data(me.rank, 9), 1 - me.rank)
    dist.recv(found := torch.zeros(9), 1 - me.rank)
    sending.wait()
    same(found, data(1 - me.rank, 9))
    me.meet("talked", [0, 1])
    with raises("mismatch", "closed the communicator", [2]):
        listening.wait()


@job(2, statuses={1: KILLED})
def polling_notices_a_death(me):
    if me.rank == 1:
        me.wait_for("posted", 0)
        die()
    work = dist.irecv(torch.zeros(1), 1)
    me.tell("posted")
    while not work.is_completed():
        time.sleep(0.01)
    with raises("peer_lost", ranks=[1]):
        work.wait()


@job(3)
def a_listener_that_is_late_is_blamed(me):
    work = dist.irecv(torch.zeros(1), (me.rank + 1) % 3)
    assert not work.is_completed()
    if me.rank != 1:
        with raises("timeout", ranks=[1]):
            options = dist.BarrierOptions()
            options.timeout = 2 * SHORT
            dist.group.WORLD.barrier(options).wait()
    me.meet("done")


@job(3, starts=False)
def barriers_on_a_gpu_are_ordered_apart_from_host_calls(me):
    """It needs no GPU. One rank that claims to have one makes all keep device calls apart."""
    tutti_torch._has_gpu = lambda: me.rank == 1
    me.start()
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    options = dist.BarrierOptions()
    options.device = torch.device("cuda", 0)
    totals = [data(me.rank, 9, call=call) for call in range(40)]
    saver = threading.Thread(target=lambda: [dist.all_reduce(total) for total in totals])
    saver.start()
    for _ in range(20):
        time.sleep(0.001 * me.rank)
        backend.barrier(options).wait()
    saver.join()
    same(totals, [sum(data(r, 9, call=call) for r in range(3)) for call in range(40)])
    assert tutti_torch.counters().calls == 60


if __name__ == "__main__":
    run(globals())
