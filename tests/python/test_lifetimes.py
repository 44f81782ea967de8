"""Async calls, registered memory and closing: what stays alive, and for how long."""

import gc
import queue
import sys
import threading
import weakref

import numpy as np
import pytest
import tutti
from ranks import LIMIT, all_data, data, fails, on_threads, refused, same, wait_until


def test_arrays_outlive_a_dropped_work_and_no_longer():
    dropped = threading.Event()

    def body(comm):
        outs = np.zeros((300, 1001), np.float32)
        if comm.rank == 1:
            dropped.wait(LIMIT)
        alive = []
        for call in range(len(outs)):
            array = data(comm.rank, 1001, call)
            alive.append(weakref.ref(array))
            comm.allreduce(array, outs[call], async_op=True)
            del array
            if comm.rank == 0 and call == 100:
                gc.collect()
                assert all(reference() is not None for reference in alive)
                dropped.set()
        comm.barrier()
        assert all(reference() is None for reference in alive)
        for call, out in enumerate(outs):
            same(out, all_data(2, 1001, call).sum(0))

    on_threads(2, body)


def test_open_receives_do_not_keep_later_arrays(alone):
    outs = np.zeros((40, 3), np.float32)
    for tag, out in enumerate(outs):
        alone.recv(out, 0, tag=tag, async_op=True)
    alive = []
    for call in range(500):
        array = data(0, 3, call)
        alive.append(weakref.ref(array))
        alone.exchange([(array, 0, 99)], [(np.empty_like(array), 0, 99)], async_op=True)
    assert sum(reference() is not None for reference in alive) < 50
    for tag in range(len(outs)):
        alone.send(data(0, 3, tag), 0, tag=tag)
    same(outs, np.stack([data(0, 3, tag) for tag in range(len(outs))]))


def test_a_buffer_cannot_be_resized_until_the_call_is_done(alone):
    out = bytearray(2)
    work = alone.recv(out, 0, async_op=True)
    assert not work.test()
    with pytest.raises(BufferError):
        out.clear()
    alone.send(b"ab", 0)
    wait_until(work.test)
    out += b"c"
    assert out == b"abc"


def test_a_work_outlives_its_communicator():
    def body(comm):
        array = data(comm.rank, 100_003)
        work = comm.split(0).allreduce(array, async_op=True)
        work.wait()
        same(array, all_data(3, 100_003).sum(0))
        array = data(comm.rank, 100_003, 1)
        work = comm.allreduce(array, async_op=True)
        comm.close()
        same(array, all_data(3, 100_003, 1).sum(0))
        assert work.test()

    on_threads(3, body)


def test_callbacks_get_the_outcome_and_are_then_released(alone, monkeypatch):
    outcomes, out = queue.Queue(), np.zeros(3, np.float32)
    monkeypatch.setattr(sys, "unraisablehook", lambda raised: outcomes.put(raised.exc_type))
    alone.barrier().then(outcomes.put)
    assert outcomes.get_nowait() is None

    def callback(error):
        outcomes.put((error, out.tolist()))

    work = alone.recv(out, 0, async_op=True)
    work.then(lambda _: 1 / 0)
    work.then(callback)
    released = weakref.ref(callback)
    del work, callback
    assert outcomes.empty()
    alone.send(data(0, 3), 0)
    found = {str(outcomes.get(timeout=LIMIT)) for _ in range(2)}
    assert found == {str(ZeroDivisionError), str((None, data(0, 3).tolist()))}
    wait_until(lambda: released() is None)

    alone.recv(out, 0, async_op=True).then(outcomes.put)
    alone.abort()
    error = outcomes.get(timeout=LIMIT)
    assert (type(error), error.code, error.ranks) == (tutti.Error, "aborted", [0])


def test_a_callback_may_call_and_close_its_communicator(alone):
    closed = threading.Event()

    def callback(_):
        alone.barrier()
        alone.close()
        closed.set()

    alone.recv(bytearray(1), 0, async_op=True).then(callback)
    alone.send(b"a", 0, async_op=True)
    assert closed.wait(LIMIT)


def test_a_closed_communicator_refuses_calls(alone):
    alone.close()
    alone.close()
    alone.abort()
    assert (alone.rank, alone.size) == (0, 1)
    assert repr(alone) == "<tutti.Communicator: rank 0 of 1, closed>"
    for call in (alone.barrier, alone.check, alone.counters, alone.shrink, alone.parent_ranks):
        with refused("the communicator is closed"):
            call()


def test_closing_leaves_another_threads_call_to_finish():
    closed = threading.Event()

    def body(comm):
        if comm.rank == 1:
            closed.wait(LIMIT)
            comm.send(data(1, 5), 0)
            with fails("mismatch", "closed the communicator"):
                comm.barrier()
            return
        out = np.zeros(5, np.float32)
        thread = threading.Thread(target=comm.recv, args=(out, 1))
        thread.start()
        wait_until(lambda: comm.counters().calls == 1)
        comm.close()
        closed.set()
        thread.join()
        same(out, data(1, 5))

    on_threads(2, body)


def test_another_thread_can_abort_a_close(alone):
    work = alone.recv(bytearray(1), 0, async_op=True)
    thread = threading.Thread(target=alone.close)
    thread.start()
    wait_until(lambda: "closed" in repr(alone))
    alone.abort()
    thread.join()
    with fails("aborted"):
        work.wait()


def test_an_exception_in_a_with_block_aborts_open_calls():
    def body(comm):
        if comm.rank == 1:
            with fails("aborted", ranks=[0]):
                comm.recv(bytearray(1), 0)
            return
        with pytest.raises(ZeroDivisionError), comm:
            comm.recv(bytearray(1), 1, async_op=True)
            raise ZeroDivisionError

    on_threads(2, body)


def test_objects_come_only_from_the_library():
    for kind in (tutti.Communicator, tutti.Work, tutti.RegisteredMemory):
        with pytest.raises(TypeError):
            kind()
    with pytest.raises(BufferError):
        memoryview(tutti.RegisteredMemory.__new__(tutti.RegisteredMemory))


def count_mappings():
    with open("/proc/self/maps") as maps:
        return sum("memfd:" in line for line in maps)


def allocating():
    comm = tutti.Communicator.from_environment()
    count, before = 300_001, count_mappings()
    memory = comm.allocate(4 * count)
    assert (memory.nbytes, memory.device, memory.__dlpack_device__()) == (4 * count, None, (1, 0))
    by_buffer = np.frombuffer(memory, np.float32)
    by_dlpack = np.from_dlpack(memory).view(np.float32)
    del memory
    by_buffer[:] = data(comm.rank, count)
    comm.allreduce(by_dlpack)
    same(by_buffer, all_data(3, count).sum(0))
    del by_buffer
    assert count_mappings() > before
    by_dlpack[:] = data(comm.rank, count, 1)
    comm.allreduce(by_dlpack, async_op=True)
    del by_dlpack
    comm.barrier()
    assert count_mappings() == before

    assert bytes(comm.allocate(0)) == b""
    with refused("^(?!nbytes)"):
        comm.allocate(2**60)
    memory = comm.allocate(5)
    memoryview(memory)[:] = b"rank%d" % comm.rank
    comm.broadcast(memory, 2)
    with fails("mismatch"):
        comm.allreduce(bytearray(5) if comm.rank == 0 else memory)
    comm.close()
    memoryview(memory)[:] = b"after"
    assert bytes(memory) == b"after"


def test_allocated_memory_lasts_as_long_as_its_views_and_calls(start):
    start(3, allocating).finish()


def test_a_registration_lasts_as_long_as_its_calls():
    dropped = threading.Event()

    def body(comm):
        array = data(comm.rank, 300_001)
        registration = comm.register_memory(array)
        same(np.frombuffer(registration, np.float32), array)
        if comm.rank == 1:
            dropped.wait(LIMIT)
        first = comm.allreduce(array, async_op=True)
        del registration
        dropped.set()
        first.wait()
        same(array, all_data(2, 300_001).sum(0))

        registration, alive = comm.register_memory(array), weakref.ref(array)
        del array
        assert alive() is not None
        del registration
        assert alive() is None

    on_threads(2, body)
