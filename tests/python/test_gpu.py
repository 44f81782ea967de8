"""Arrays of CuPy, PyTorch and JAX. The ranks are processes, on a GPU each or sharing one."""

import weakref

import numpy as np
import pytest
import tutti
from ranks import GPUS, LIMIT, all_data, data, fails, needs, refused, same
from test_signals import interrupted

pytestmark = pytest.mark.skipif(not GPUS, reason="there is no GPU")
COUNT = 100_003
SPIN = """extern "C" __global__ void spin() {
  for (const long long start = clock64(); clock64() - start < 50000000;) {}
}"""


def connect(timeout=LIMIT / 2):
    """A call that hangs thus says whom it waits for, before the test is given up."""
    import cupy

    comm = tutti.Communicator.from_environment(tutti.Config(timeout=timeout))
    device = comm.rank % cupy.cuda.runtime.getDeviceCount()
    cupy.cuda.Device(device).use()
    comm.prepare([device])
    return cupy, comm, device


def late(cupy, values):
    """An array that the current stream fills only after a while."""
    source, array = cupy.asarray(values), cupy.zeros(values.shape, values.dtype)
    cupy.RawKernel(SPIN, "spin")((1,), (1,), ())
    cupy.copyto(array, source)  # Unlike arithmetic, this compiles nothing.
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
    zeros = [cupy.zeros(COUNT, np.float32) for _ in range(3)]
    other.synchronize()
    del zeros
    comm.barrier()
    assert alive() is None
    same(out.get(), all_data(size, COUNT).sum(0))

    memory = comm.allocate(4 * COUNT, device)
    assert memory.device == device
    with pytest.raises(BufferError):
        memoryview(memory)
    shared = cupy.from_dlpack(memory).view(np.float32)
    del memory
    cupy.copyto(shared, cupy.asarray(data(rank, COUNT)))
    comm.allreduce(shared)
    same(shared.get(), all_data(size, COUNT).sum(0))

    with refused("strided"):
        comm.allreduce(out[::2])
    with refused("on the host"):
        comm.allreduce(out, np.zeros(COUNT, np.float32))
    comm.close()


@needs("cupy")
def test_cupy_arrays_on_streams(start):
    start(3, cupy_calls).finish()


def interrupting():
    cupy, world, _ = connect(timeout=2 * LIMIT)
    for wait in (tutti.Communicator.allreduce, lambda comm, array: comm.recv(array, 1)):
        comm, array = world.split(0), cupy.zeros(COUNT)
        comm.allreduce(array)
        world.barrier()  # Or the abort might fail that call too.
        if comm.rank == 0:
            with interrupted():
                wait(comm, array)
        else:
            with fails("aborted", ranks=[0]):
                comm.recv(bytearray(1), 0, tag=9)


@needs("cupy")
def test_ctrl_c_ends_a_call_on_the_gpu(start):
    start(2, interrupting).finish()


def torch_tensors():
    import torch

    comm = tutti.Communicator.from_environment(tutti.Config(timeout=LIMIT / 2))
    device = comm.rank % torch.cuda.device_count()
    torch.cuda.set_device(device)
    comm.prepare([device])

    def source(call):
        return torch.from_numpy(data(comm.rank, COUNT, call)).to("cuda", torch.bfloat16)

    def check(tensor, call):
        same(tensor.float().cpu().numpy(), all_data(comm.size, COUNT, call).sum(0))

    producer, other = torch.cuda.Stream(), torch.cuda.Stream()
    for call, stream in enumerate([None, torch.cuda.default_stream(), producer, other]):
        with torch.cuda.stream(producer):
            values = source(call)
            torch.cuda._sleep(50_000_000)
            tensor = values.clone()
            comm.allreduce(tensor, stream=stream).wait()
        check(tensor, call)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.allreduce(tensor, stream=torch.cuda.current_stream())
    for call in (4, 5):
        tensor.copy_(source(call))
        graph.replay()
        check(tensor, call)
    del graph

    shared = torch.from_dlpack(comm.allocate(2 * COUNT, device)).view(torch.bfloat16)
    comm.allreduce(shared.copy_(source(6)))
    check(shared, 6)
    pinned = source(7).cpu().pin_memory()
    comm.allreduce(pinned)
    check(pinned, 7)
    comm.close()


@needs("torch")
def test_torch_tensors_on_streams_and_in_a_graph(start):
    start(2, torch_tensors).finish()


def replicas_on_two_gpus():
    import torch

    tensors = [torch.from_numpy(data(gpu, COUNT)).cuda(gpu) for gpu in range(2)]
    tutti.Communicator.from_environment().allreduce_multi(tensors)
    assert torch.cuda.current_device() == 0
    for tensor in tensors:
        same(tensor.cpu().numpy(), all_data(2, COUNT).sum(0))


@needs("torch")
@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_an_array_need_not_be_on_the_current_gpu(start):
    start(1, replicas_on_two_gpus).finish()


def jax_inputs():
    import jax

    cupy, comm, device = connect()
    for call, stream in enumerate([None, 0, cupy.cuda.Stream(non_blocking=True)]):
        array = jax.device_put(data(comm.rank, COUNT, call), jax.devices("gpu")[device])
        out = cupy.zeros(COUNT, np.float32)
        comm.allreduce(2 * array, out, stream=stream).wait()
        same(out.get(), 2 * all_data(comm.size, COUNT, call).sum(0))
    with refused("^array is a JAX array, which is immutable"):
        comm.allreduce(array)
    comm.close()


@needs("cupy")
@needs("jax_plugins")
def test_jax_arrays_as_inputs(start):
    start(2, jax_inputs, XLA_PYTHON_CLIENT_PREALLOCATE="false").finish()
