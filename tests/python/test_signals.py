"""Ctrl-C and other signals, in each kind of wait. Rank 0 waits for a rank 1 that does not come."""

import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tutti
from ranks import await_post, data, fails, post, refused, same, wait_until


def await_a_long_wait():
    """Returns once the main thread has slept again and again at one instruction."""

    def look():
        frame = sys._current_frames()[threading.main_thread().ident]
        status = Path(f"/proc/self/task/{os.getpid()}/status").read_text()
        sleeps = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)
        # A sandbox such as gVisor counts none. There, four quarters of a second must do.
        return (frame.f_code, frame.f_lasti), int(sleeps[1]) or 4 * time.monotonic()

    place, first = look()
    while True:
        time.sleep(0.1)
        new_place, sleeps = look()
        if new_place != place:
            place, first = new_place, sleeps
        elif sleeps > first + 3:
            return


@contextlib.contextmanager
def signalled(number=signal.SIGINT):
    thread = threading.Thread(target=lambda: await_a_long_wait() or os.kill(os.getpid(), number))
    thread.start()
    yield
    thread.join()


@contextlib.contextmanager
def interrupted():
    """With the default timeout of ten minutes, a wait that ignores Ctrl-C outlasts the test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with signalled(), pytest.raises(KeyboardInterrupt):
        yield


def fill_the_queue(comm):
    for _ in range(1000):
        comm.barrier(async_op=True)


def follow_an_async_call(comm):
    comm.barrier(async_op=True)
    comm.barrier()


def follow_another_thread(comm):
    def wait():
        with fails("aborted"):
            comm.barrier()

    threading.Thread(target=wait).start()
    wait_until(lambda: comm.counters().calls == 1)
    comm.barrier()


def close_on_a_collective(comm):
    comm.barrier(async_op=True)
    comm.close()


def close_on_a_message(comm):
    comm.recv(bytearray(1), 1, async_op=True)
    comm.close()


WAITS = [
    lambda comm: comm.barrier(),
    lambda comm: comm.allreduce(np.zeros(3_000_000)),
    lambda comm: comm.recv(bytearray(1), 1),
    lambda comm: comm.recv(bytearray(1), tutti.ANY_SOURCE),
    lambda comm: comm.send(bytes(50_000_000), 1),
    lambda comm: comm.split(0),
    lambda comm: comm.subgroup([0, 1]),
    lambda comm: comm.allocate(8),
    fill_the_queue,
    follow_an_async_call,
    follow_another_thread,
    close_on_a_collective,
    close_on_a_message,
]


def blocking_calls():
    world = tutti.Communicator.from_environment()
    for wait in WAITS:
        comm = world.split(0)
        if world.rank == 0:
            with interrupted():
                wait(comm)
        world.barrier()
        if world.rank == 1:
            with fails("aborted", ranks=[0]):
                wait_until(comm.check)

    comm = world.split(0)
    if world.rank == 0:
        comm.barrier(async_op=True)
        with interrupted():
            del comm
            time.sleep(0)
    world.barrier()
    if world.rank == 0:
        with interrupted():
            world.shrink()
        post("shrunk")
    await_post("shrunk")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ctrl_c_ends_every_blocking_call_and_tells_the_others(start, transport):
    start(2, blocking_calls, TUTTI_TRANSPORT=transport).finish()


def harmless_signals():
    comm = tutti.Communicator.from_environment()
    arrays = [data(comm.rank, 5, call) for call in range(2)]
    if comm.rank == 0:
        work = comm.allreduce(arrays[0], async_op=True)
        with interrupted():
            work.wait()

        def handler(*_):
            with refused("a signal handler cannot call the communicator"):
                comm.barrier()
            assert comm.counters().calls == 2
            comm.check()
            post("handled")

        signal.signal(signal.SIGINT, handler)
        with signalled():
            comm.allreduce(arrays[1])
    else:
        await_post("handled")
        comm.allreduce(arrays[0])
        comm.allreduce(arrays[1])
    same(np.stack(arrays), np.stack([data(0, 5, call) + data(1, 5, call) for call in range(2)]))


def test_a_call_survives_an_interrupted_wait_and_a_handler_that_returns(start):
    start(2, harmless_signals).finish()


def terminating():
    comm = tutti.Communicator.from_environment()
    if comm.rank == 1:
        with fails("aborted", ranks=[0]):
            comm.recv(bytearray(1), 0)
        return

    def handler(*_):
        comm.close()
        raise SystemExit(7)

    signal.signal(signal.SIGTERM, handler)
    with signalled(signal.SIGTERM):
        comm.barrier()


def test_a_handler_may_close_and_exit(start):
    assert start(2, terminating).finish(7, 0) == ["", ""]


def connecting():
    connect = tutti.Communicator.connect
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        address = f"tcp://127.0.0.1:{port}"
        with interrupted():
            connect(1, 2, address)
        store = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        os.environ |= store | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        folder = os.environ.pop("TUTTI_RENDEZVOUS")
        del os.environ["TUTTI_RANK"], os.environ["TUTTI_SIZE"]
        with interrupted():
            tutti.Communicator.from_environment()
    for rendezvous in (address, folder):
        for rank in (0, 1):
            with interrupted():
                connect(rank, 2, rendezvous)
    with interrupted():
        connect(1, 2, tutti.Communicator.invite())

    # Nothing of those attempts is left to hold the port, or to pose as a rank.
    for rendezvous in (address, folder):
        other = threading.Thread(target=lambda where=rendezvous: connect(1, 2, where).barrier())
        other.start()
        connect(0, 2, rendezvous).barrier()
        other.join()


def test_ctrl_c_ends_a_connect_which_can_then_be_tried_again(start):
    assert start(1, connecting).finish() == [""]
