"""CuPy and JAX on libtutti-nccl, preloaded as docs/nccl.md says."""

import os
import pickle
import socket
from pathlib import Path

import numpy as np
import pytest
from ranks import GPUS, LIMIT, all_data, await_post, data, needs, post, same

LIBRARY = os.environ.get("LIBTUTTI_NCCL")
pytestmark = pytest.mark.skipif(
    not GPUS or not LIBRARY, reason="needs a GPU, and libtutti-nccl.so's path in LIBTUTTI_NCCL"
)
SIZE, COUNT = 2, 1001


def run_preloaded(start, function, *arguments, **variables):
    alias = Path(LIBRARY).with_name("tutti-nccl") / "libnccl.so.2"
    variables |= {"LD_PRELOAD": str(alias), "TUTTI_LOG": "info", "TUTTI_TIMEOUT": f"{LIMIT // 2}s"}
    outputs = start(SIZE, function, *arguments, **variables).finish()
    assert "tutti[0]" in "".join(outputs), "the calls went to another NCCL"


def cupy_calls():
    import cupy
    from cupy.cuda import nccl

    rank = int(os.environ["TUTTI_RANK"])
    cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
    if rank == 0:
        Path("id").write_bytes(pickle.dumps(nccl.get_unique_id()))
        post("id")
    await_post("id")
    comm = nccl.NcclCommunicator(SIZE, pickle.loads(Path("id").read_bytes()), rank)

    array, out = cupy.asarray(data(rank, COUNT)), cupy.zeros(COUNT, np.float32)
    comm.allReduce(array.data.ptr, out.data.ptr, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    same(out.get(), all_data(SIZE, COUNT).sum(0))
    nccl.groupStart()
    comm.send(array.data.ptr, COUNT, nccl.NCCL_FLOAT32, 1 - rank, 0)
    comm.recv(out.data.ptr, COUNT, nccl.NCCL_FLOAT32, 1 - rank, 0)
    nccl.groupEnd()
    same(out.get(), data(1 - rank, COUNT))
    comm.check_async_error()
    comm.destroy()


@needs("cupy")
def test_cupy(start):
    run_preloaded(start, cupy_calls)


def jax_calls(address):
    import jax

    rank = int(os.environ["TUTTI_RANK"])
    jax.distributed.initialize(address, SIZE, rank, [rank % GPUS], coordinator_bind_address=address)
    mesh, split = jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    def calls(own):
        swapped = jax.lax.ppermute(own, "x", [(0, 1), (1, 0)])
        return jax.lax.psum(own, "x"), jax.lax.all_gather(own, "x"), swapped

    sharding = jax.sharding.NamedSharding(mesh, split)
    for call in range(2):
        inputs = all_data(SIZE, COUNT, call)
        results = calls(jax.make_array_from_process_local_data(sharding, inputs[rank]))
        for found, expected in zip(results, [inputs.sum(0), inputs, inputs[1 - rank]], strict=True):
            same(np.asarray(found.addressable_data(0)), expected)
    jax.distributed.shutdown()


@needs("jax_plugins")
def test_jax(start):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    run_preloaded(start, jax_calls, address, XLA_PYTHON_CLIENT_PREALLOCATE="false")
