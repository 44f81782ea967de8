"""The fused norm, dynamic counts and compression, against NumPy's results."""

import ml_dtypes
import numpy as np
import pytest
from ranks import all_data, fails, on_threads, refused, same


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_norm(dtype):
    inputs = all_data(3, 5 * 77, 0, dtype).reshape(3, 5, 77)
    random = np.random.default_rng(1)
    before, weight = random.normal(size=(5, 77)).astype(dtype), random.normal(size=77).astype(dtype)
    after = before + inputs.sum(0, dtype)
    wide = after.astype(np.float64)
    exact = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 0.5) * weight.astype(np.float64)

    def body(comm):
        for in_place in (False, True):
            array, residual = inputs[comm.rank].copy(), before.copy()
            out = array if in_place else np.empty_like(array)
            comm.allreduce_rms_norm(array, residual, weight, out, 0.5, async_op=in_place).wait()
            same(residual, after)
            limit = 2 * float(ml_dtypes.finfo(dtype).eps)
            np.testing.assert_allclose(out.astype(np.float64), exact, rtol=limit, atol=1e-7)
        with refused("epsilon must be a number"):
            comm.allreduce_rms_norm(array, residual, weight, out, "small")
        with refused("one type"):
            comm.allreduce_rms_norm(array, residual, weight.astype(np.float64), out, 0.5)

    on_threads(3, body)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, "S3"])
def test_dynamic_counts(dtype):
    counts = all_data(3, 3, 1, np.int64)
    inputs = all_data(3, 13, 2, np.int64).astype(dtype)
    parts = [np.split(array, np.cumsum(row)) for array, row in zip(inputs, counts, strict=True)]

    def body(comm):
        rank, received = comm.rank, np.empty(3, np.int64)
        out = np.full(14, 9).astype(dtype)
        comm.alltoallv_dynamic(inputs[rank], out, counts[rank], received)
        same(received, counts[:, rank])
        spare = np.full(14 - received.sum(), 9).astype(dtype)
        same(out, np.concatenate([*(sent[rank] for sent in parts), spare]))
        with refused("in_counts is i32"):
            comm.alltoallv_dynamic(inputs[rank], out, counts[rank].astype(np.int32), received)
        with fails("mismatch", "rank 2 would send 15 elements, but its in has 13", [2]):
            comm.barrier()
            comm.alltoallv_dynamic(inputs[rank], out, np.full(3, 5 if rank == 2 else 1), received)

    on_threads(3, body)


def test_compression():
    inputs = np.random.default_rng(2).normal(size=(3, 6000)).astype(np.float32)
    rounded = inputs.astype(ml_dtypes.bfloat16).astype(np.float32)
    total = rounded[0] + rounded[1] + rounded[2]

    def body(comm):
        own, out, counts = inputs[comm.rank], np.empty(6000, np.float32), [2000] * 3
        comm.allreduce(own, out, compression="bf16")
        same(out, total.astype(ml_dtypes.bfloat16).astype(np.float32))
        comm.allreduce(own, out, op="avg", compression="int8")
        assert 1e-4 < np.abs(out - inputs.mean(0)).max() < np.abs(inputs).max() / 62
        comm.reduce_scatter(own, out[:2000], compression="bf16")
        comm.reduce_scatterv(own, out[2000:4000], counts, compression="bf16")
        same(out[:4000], np.tile(total.reshape(3, -1)[comm.rank], 2))
        comm.allgather(own[:2000], out, compression="bf16")
        same(out, rounded[:, :2000])
        comm.allgatherv(own[4000:], out, counts, compression="bf16")
        same(out, rounded[:, 4000:])
        out[:] = own
        comm.broadcast(out, 1, compression="bf16")
        same(out, rounded[1])

        out.flags.writeable = False
        with refused("read-only"):
            comm.broadcast(out, 1, compression="bf16")
        with refused("give one of none, bf16, int8"):
            comm.allreduce(own.copy(), compression="int4")
        with fails("mismatch", "compression", [0]):
            comm.barrier()
            comm.allreduce(own.copy(), compression="int8" if comm.rank == 0 else "none")

    on_threads(3, body, transport="tcp")
