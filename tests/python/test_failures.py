"""Errors, and going on after them."""

import copy
import os
import pickle
import signal
import threading

import numpy as np
import tutti
from ranks import LIMIT, all_data, data, fails, on_threads, same


def losing_a_rank():
    world = tutti.Communicator.from_environment()
    backwards = world.split(0, key=-world.rank)
    backwards.barrier()
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("peer_lost", ranks=[3]) as caught:
        backwards.allreduce(data(world.rank, 5), async_op=True).wait()
    assert caught.value.job_ranks == [0]
    with fails("peer_lost"):
        backwards.check()
    world = world.shrink()
    assert world.parent_ranks() == [1, 2, 3]
    array = data(world.parent_ranks()[world.rank], 5)
    world.allreduce(array)
    same(array, all_data(4, 5)[1:].sum(0))


def test_survivors_learn_who_died_and_go_on(start):
    start(4, losing_a_rank).finish(-signal.SIGKILL, 0, 0, 0)


def test_ranks_that_disagree_get_an_error_that_can_be_pickled():
    def body(comm):
        with fails("mismatch", "^ranks disagree", ranks=[2]) as caught:
            comm.allreduce(np.zeros(4, np.int32 if comm.rank == 2 else np.float32))
        return caught.value

    error = on_threads(3, body)[0]
    error.step = 7
    assert isinstance(error, RuntimeError) and f"{error.code}" == "mismatch"
    for clone in (pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
        assert type(clone) is tutti.Error and clone.code is tutti.ErrorCode.mismatch
        assert (str(clone), clone.ranks, clone.job_ranks, clone.step) == (str(error), [2], [2], 7)


def test_a_calls_own_timeout_names_the_late_rank():
    over = threading.Event()

    def body(comm):
        if comm.rank == 1:
            assert over.wait(LIMIT)
        with fails("timeout", "200ms", ranks=[1]):
            comm.barrier(timeout=0.2)
        over.set()

    on_threads(3, body)


def forking():
    comm = tutti.Communicator.from_environment()
    out = np.zeros(5, np.float32)
    work = comm.recv(out, 1 - comm.rank, async_op=True)
    if (child := os.fork()) == 0:
        for call in (comm.barrier, work.wait, work.test):
            with fails("unsupported", "forked child"):
                call()
        return
    assert os.waitpid(child, 0)[1] == 0
    comm.barrier()
    comm.send(data(comm.rank, 5), 1 - comm.rank)
    work.wait()
    same(out, data(1 - comm.rank, 5))


def test_a_forked_child_is_refused_and_exits_without_harm(start):
    start(2, forking).finish()
