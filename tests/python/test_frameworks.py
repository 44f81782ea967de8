"""Arrays of JAX and PyTorch on the host, and other copies of the library in the process."""

import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tutti
from ranks import all_data, data, fails, needs, on_threads, refused, same


def jax_arrays():
    import jax
    import jax.numpy as jnp

    def body(comm):
        for dtype in (np.float32, np.int32, np.bool_, np.complex64, ml_dtypes.bfloat16):
            inputs, out = all_data(3, 35, dtype=dtype), np.zeros(35, dtype)
            array = jnp.asarray(inputs[comm.rank])
            # The array is still being computed, and is dropped before the call is done.
            comm.allreduce(jnp.flip(jnp.flip(array)), out, async_op=True).wait()
            same(out, inputs.sum(0, dtype))
            comm.broadcast(array if comm.rank == 1 else out, 1)
            assert comm.rank == 1 or np.array_equal(out, inputs[1])
            with refused("^array is a JAX array, which is immutable"):
                comm.allreduce(array)
            with refused("^out is a JAX array"):
                comm.allreduce(out, array)
            with refused("^array is read-only"):
                comm.allreduce(np.asarray(array))
            same(np.asarray(array), inputs[comm.rank])

        mesh = jax.sharding.Mesh(jax.devices(), "x")
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        with refused("would not share its memory.*unsharded"):
            comm.allreduce(jax.device_put(data(0, 4), sharding), data(0, 4))
        with refused("^array "):
            jax.jit(lambda tracer: comm.allreduce(tracer, data(0, 4)))(data(0, 4))

    on_threads(3, body)


@needs("jax")
def test_jax_arrays_are_inputs_only(start):
    start(1, jax_arrays, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").finish()


def without_memory(tensor):
    """As FSDP leaves a parameter, and as a DTensor is."""
    tensor.untyped_storage().resize_(0)
    return tensor


def check_tensors(comm, torch):
    for name in "bool uint8 int64 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64".split():
        dtype = getattr(ml_dtypes, name, name)
        values = data(comm.rank, 12, dtype=dtype)
        tensor = torch.from_numpy(values.view(np.uint8)).view(getattr(torch, name))
        comm.allreduce(tensor[2:].view(2, 5) if comm.rank == 0 else values[2:])
        same(values[2:], (data(0, 12, dtype=dtype) + data(1, 12, dtype=dtype))[2:])
    comm.allreduce(torch.empty(0))
    for tensor, words in [
        (torch.ones(2, 3).T, "strided or transposed"),
        (torch.ones(1).expand(3), "strided or transposed"),
        (torch.ones(3, requires_grad=True), "detach"),
        (torch.ones(3, dtype=torch.complex64).conj(), "conjugate"),
        (torch.tensor([1j]).conj().imag, "negated lazily"),
        (without_memory(torch.ones(9)), "has no memory of its own"),
        (without_memory(torch.ones(9)[4:]), "has no memory of its own"),
        (torch.ones(3).to_sparse(), "would not share its memory"),
        (torch.ones(3, device="meta"), "would not share its memory"),
    ]:
        with refused(words):
            comm.allreduce(tensor)
    shared = torch.from_dlpack(comm.allocate(400_000)).view(torch.float32).fill_(comm.rank + 1)
    comm.allreduce(shared)
    assert shared.eq(3).all()


def both_packages():
    import torch
    import torch.distributed as dist

    comm = tutti.Communicator.from_environment()
    rank = comm.rank
    dist.init_process_group("tutti", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    tensors = [torch.from_numpy(data(rank, 1001, call)) for call in range(2)]
    work = dist.all_reduce(tensors[0], async_op=True)
    comm.allreduce(tensors[1])
    work.wait()
    for call, tensor in enumerate(tensors):
        same(tensor.numpy(), all_data(2, 1001, call).sum(0))
    check_tensors(comm, torch)

    # Each has its own errors, and fails alone.
    with fails("mismatch"):
        comm.allreduce(torch.ones(rank + 1))
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="disagree"):
        dist.all_reduce(torch.ones(rank + 1))
    dist.destroy_process_group()


@needs("tutti_torch")
def test_it_works_beside_the_pytorch_backend_in_either_order(start):
    first = ["import tutti", "import tutti_torch; tutti_torch._extension()"]
    start(2, both_packages, preludes=first).finish()


def test_no_other_copy_of_the_library_can_take_its_place():
    extension = Path(tutti._native.__file__)
    symbols = subprocess.check_output(["nm", "--dynamic", "--demangle", extension], text=True)
    assert "PyInit__native" in symbols and "tutti::" not in symbols
    assert "libtutti" not in subprocess.check_output(["readelf", "-d", extension], text=True)
