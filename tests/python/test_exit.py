"""The interpreter exits cleanly, whatever is still going on."""

import atexit
import os
import subprocess
import sys
import threading
import time

import numpy as np
import tutti
from ranks import LIMIT, await_post, data, fails, post, same

kept = []


def connect():
    """The communicator is still there when the interpreter exits."""
    kept.append(tutti.Communicator.from_environment())
    return kept[-1]


def leaving_calls_open():
    comm = connect()
    if comm.rank == 0:
        comm.send(data(0, 3_000_000), 1, async_op=True)
        comm.allreduce(data(0, 5), async_op=True).then(lambda error: print("called with", error))
        return
    time.sleep(2)  # Longer than the library's own grace at exit.
    out, array = np.zeros(3_000_000, np.float32), data(1, 5)
    comm.recv(out, 0)
    comm.allreduce(array)
    same(out, data(0, 3_000_000))
    same(array, data(0, 5) + data(1, 5))


def test_exit_finishes_the_calls_that_others_wait_for(start):
    assert start(2, leaving_calls_open).finish() == ["called with None\n", ""]


def leaving_early(how):
    comm = connect()
    if comm.rank == 1:
        await_post("gone")
        return
    comm.recv(bytearray(1), 1, async_op=True).then(print)
    if how == "raise":
        comm.barrier(async_op=True)
        raise ZeroDivisionError


def test_exit_waits_neither_for_a_receive_nor_after_an_exception(start):
    for job, status in [
        (start(2, leaving_early, "return"), 0),
        (start(2, leaving_early, "raise"), 1),
    ]:
        job.processes[0].wait(LIMIT)
        (job.folder / "posted-gone").touch()
        output = job.finish(status, 0)[0]
        assert output.endswith("ZeroDivisionError\n") if status else output == ""


def sending_in_vain():
    comm = connect()
    comm.send(bytes(50_000_000), 1 - comm.rank, async_op=True)


def test_ranks_that_all_exit_do_not_wait_for_each_other(start):
    start(2, sending_in_vain).finish()


class SlowToFinalize:
    """Gives daemon threads time to come back for the GIL while the interpreter is going."""

    def __del__(self, sleep=time.sleep):
        sleep(0.2)


class SlowArray:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **keywords):
        time.sleep(0.01)
        return np.zeros(3).__dlpack__(**keywords)


def with_daemon_threads():
    world = connect()

    def fail(comm):
        comm.abort()
        with fails("aborted"):
            comm.barrier()

    def call_back(comm):
        comm.barrier(async_op=True).then(lambda _: time.sleep(0.001))
        time.sleep(0.002)

    def repeat(step, comm):
        try:
            while True:
                step(comm)
        except tutti.Error:  # The other rank has gone.
            pass

    for step in [
        lambda comm: comm.allreduce(np.ones(100_000)),
        lambda comm: comm.allreduce(np.ones(100_000), async_op=True).wait(),
        lambda comm: comm.allreduce(SlowArray()),
        lambda comm: comm.recv(bytearray(1), tutti.ANY_SOURCE),
        lambda comm: comm.recv(bytearray(1), tutti.ANY_SOURCE, async_op=True).wait(),
        lambda comm: comm.split(0).allocate(4096),
        lambda comm: tutti.Communicator.connect(0, 2, f"file://{os.getcwd()}/{comm.rank}"),
        fail,
        call_back,
    ]:
        threading.Thread(target=repeat, args=(step, world.split(0)), daemon=True).start()
    sys.slow = SlowToFinalize()
    time.sleep(0.3)


def test_daemon_threads_in_calls_do_not_spoil_the_exit(start):
    for _ in range(3):
        assert start(2, with_daemon_threads).finish() == ["", ""]


def calling_from_atexit():
    comm = connect()
    array = data(comm.rank, 5)
    atexit.register(lambda: same(array, data(0, 5) + data(1, 5)) or post(comm.rank))
    atexit.register(lambda: comm.allreduce(array, async_op=True).wait())


def test_atexit_handlers_may_make_calls(start):
    job = start(2, calling_from_atexit)
    assert job.finish() == ["", ""]
    assert len(list(job.folder.glob("posted-*"))) == 2


def test_a_handler_that_runs_after_tuttis_own_may_too():
    code = """if True:
        import atexit
        atexit.register(lambda: print(comm.allgather(b"a", out, async_op=True).wait(), out))
        import tutti
        comm, out = tutti.Communicator.from_environment(), bytearray(1)"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=LIMIT)
    assert output == "None bytearray(b'a')\n"
