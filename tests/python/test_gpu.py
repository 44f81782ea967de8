"""CuPy's arrays. The ranks are processes, on a GPU each or sharing one."""

import importlib.util
import shutil
import subprocess
import weakref

import numpy as np
import pytest
import tutti
from ranks import all_data, data, fails, refused, same
from test_signals import interrupted

HAS_GPU = shutil.which("nvidia-smi") and subprocess.call(["nvidia-smi", "-L"]) == 0
pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="there is no GPU"),
    pytest.mark.skipif(HAS_GPU and not importlib.util.find_spec("cupy"), reason="needs CuPy"),
]
COUNT = 100_003
SPIN = """extern "C" __global__ void spin() {
  for (const long long start = clock64(); clock64() - start < 50000000;) {}
}"""


def connect():
    import cupy

    comm = tutti.Communicator.from_environment()
    device = comm.rank % cupy.cuda.runtime.getDeviceCount()
    cupy.cuda.Device(device).use()
    comm.prepare([device])
    return cupy, comm, device


def late(cupy, values):
    """An array that the current stream fills only after a while."""
    source, array = cupy.asarray(values), cupy.zeros(values.shape, values.dtype)
    cupy.RawKernel(SPIN, "spin")((1,), (1,), ())
    array += source
    return array


def cupy_calls():
    cupy, comm, device = connect()
    rank, size = comm.rank, comm.size
    producer, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for call, stream in enumerate([None, 0, producer, other, other.ptr]):
        for dtype in (np.float32, np.float16, np.int64, np.complex64):
            with producer:
                array = late(cupy, data(rank, COUNT, call, dtype))
                comm.allreduce(array, stream=stream).wait()
            same(array.get(), all_data(size, COUNT, call, dtype).sum(0, dtype))

    inputs = all_data(size, size * 7).reshape(size, size, 7)
    out = cupy.zeros((size, 7), np.float32)
    comm.alltoall(late(cupy, inputs[rank]), out, async_op=True).wait()
    same(out.get(), inputs[:, rank])
    before = (rank - 1) % size
    comm.exchange([(late(cupy, inputs[rank]), (rank + 1) % size)], [(out, before)])
    same(out.get(), inputs[before])
    replicas = [late(cupy, inputs[rank]) for _ in range(2)]
    comm.allreduce_multi(replicas, streams=[producer, other]).wait()
    same(replicas[1].get(), 2 * inputs.sum(0))

    counts = list(range(size))  # Rank 0 has no data.
    out = cupy.zeros(sum(counts), np.float32) if rank == 1 else None
    comm.gatherv(cupy.asarray(data(rank, rank)), out, counts, 1)
    if rank == 1:
        same(out.get(), np.concatenate([data(r, r) for r in range(size)]))

    # The pool must not hand out the dropped input again before the call has read it.
    array, out = late(cupy, data(rank, COUNT)), cupy.zeros(COUNT, np.float32)
    alive = weakref.ref(array)
    comm.allreduce(array, out, stream=other)
    del array
    cupy.full(COUNT, -1, np.float32)
    other.synchronize()
    comm.barrier()
    assert alive() is None
    same(out.get(), all_data(size, COUNT).sum(0))

    memory = comm.allocate(4 * COUNT, device)
    assert memory.device == device
    with pytest.raises(BufferError):
        memoryview(memory)
    shared = cupy.from_dlpack(memory).view(np.float32)
    del memory
    shared[:] = cupy.asarray(data(rank, COUNT))
    comm.allreduce(shared)
    same(shared.get(), all_data(size, COUNT).sum(0))

    with refused("strided"):
        comm.allreduce(out[::2])
    with refused("on the host"):
        comm.allreduce(out, np.zeros(COUNT, np.float32))
    comm.close()


def test_cupy_arrays_on_streams(start):
    start(3, cupy_calls).finish()


def interrupting():
    cupy, world, _ = connect()
    for wait in (tutti.Communicator.allreduce, lambda comm, array: comm.recv(array, 1)):
        comm, array = world.split(0), cupy.zeros(COUNT)
        comm.allreduce(array)
        if comm.rank == 0:
            with interrupted():
                wait(comm, array)
        else:
            with fails("aborted", ranks=[0]):
                comm.recv(bytearray(1), 0, tag=9)


def test_ctrl_c_ends_a_call_on_the_gpu(start):
    start(2, interrupting).finish()
