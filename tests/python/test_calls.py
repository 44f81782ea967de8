"""Every call's result, against NumPy's."""

import itertools
import json
import mmap
import time
from datetime import timedelta

import ml_dtypes
import numpy as np
import pytest
import tutti
from ranks import all_data, data, fails, on_threads, refused, same

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, np.float32, np.float64, ml_dtypes.bfloat16]
FLOATS += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
COMPLEX = [np.complex64, np.complex128]
# The last is a float that tutti lacks.
OPAQUE = ["S3", "U2", "i2,f8", "M8[s]", np.longdouble, ml_dtypes.float8_e4m3fnuz]
UFUNCS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}


def blank(count, dtype=np.float32):
    return np.full(count, 9).astype(dtype)


def check_reductions(comm, call):
    for dtype, op in itertools.product([*INTEGERS, *FLOATS, np.bool_], UFUNCS | BITWISE):
        if op in BITWISE and dtype in FLOATS:
            continue
        inputs = all_data(comm.size, 37, next(call), dtype)
        wide = inputs.astype(np.float64) if dtype in FLOATS else inputs
        array = inputs[comm.rank].copy()
        comm.allreduce(array, op=op)
        same(array, (UFUNCS | BITWISE)[op].reduce(wide, dtype=wide.dtype).astype(dtype))

    for dtype in [np.float32, np.float64, *COMPLEX]:
        inputs = all_data(comm.size, 1001, next(call), dtype)
        out = blank(1001, dtype)
        comm.allreduce(inputs[comm.rank], out, op="avg")
        np.testing.assert_allclose(out, inputs.mean(0), rtol=1e-6)
        comm.allreduce(inputs[comm.rank], out=out, scale=comm.rank + 0.5)
        same(out, sum(one * (rank + 0.5) for rank, one in enumerate(inputs)))


def check_reducing_calls(comm, call, count, dtype, **keywords):
    rank, size, root = comm.rank, comm.size, comm.size - 1
    inputs = all_data(size, size * count, next(call), dtype)
    total = inputs.sum(0, dtype)

    out = blank(size * count, dtype)
    comm.allreduce(inputs[rank].reshape(size, count), out, **keywords).wait()
    same(out, total)

    out = blank(size * count, dtype)
    comm.reduce(inputs[rank], out if rank == root else None, root, **keywords).wait()
    same(out, total if rank == root else blank(size * count, dtype))

    out = blank(count, dtype)
    comm.reduce_scatter(inputs[rank], out, **keywords).wait()
    same(out, total.reshape(size, count)[rank])

    bounds = np.array([0, *(size * count * r * r // size**2 for r in range(1, size + 1))])
    out = blank(bounds[rank + 1] - bounds[rank], dtype)
    comm.reduce_scatterv(inputs[rank], out, np.diff(bounds), **keywords).wait()
    same(out, total[bounds[rank] : bounds[rank + 1]])

    whole = inputs[rank].copy()
    comm.allreduce_batch(np.split(whole, bounds[1:-1]), **keywords).wait()
    same(whole, total)

    replicas = [inputs[rank] * (index + 1) for index in range(rank + 1)]
    comm.allreduce_multi(replicas, **keywords).wait()
    for replica in replicas:
        same(replica, sum(one * ((r + 1) * (r + 2) // 2) for r, one in enumerate(inputs)))


def check_moving_calls(comm, call, count, dtype, **keywords):
    rank, size, root = comm.rank, comm.size, comm.size // 2
    inputs = all_data(size, size * count, next(call), dtype).reshape(size, size, count)

    def check(method, array, expected, *arguments):
        out = None if expected is None else blank(expected.shape, dtype)
        method(array, out, *arguments, **keywords).wait()
        if out is not None:
            same(out, expected)

    array = inputs[rank].copy()
    comm.broadcast(array, root, **keywords).wait()
    same(array, inputs[root])
    check(comm.allgather, inputs[rank], inputs)
    check(comm.gather, inputs[rank], inputs if rank == root else None, root)
    check(comm.scatter, inputs[rank] if rank == root else None, inputs[root, rank], root)
    check(comm.alltoall, inputs[rank], inputs[:, rank])
    array = inputs[rank].copy()
    comm.alltoall(array, **keywords).wait()
    same(array, inputs[:, rank])
    whole = blank(inputs.shape, dtype)
    whole[rank] = inputs[rank]
    comm.allgather(whole[rank], whole, **keywords).wait()
    same(whole, inputs)

    counts = [count * r // size for r in range(size)]
    parts = [inputs[r, 0, : counts[r]] for r in range(size)]
    joined = np.concatenate(parts)
    check(comm.allgatherv, parts[rank], joined, counts)
    check(comm.gatherv, parts[rank], joined if rank == root else None, iter(counts), root)
    check(comm.scatterv, joined if rank == root else None, parts[rank], tuple(counts), root)
    sent = [[inputs[a, b, : (a + 2 * b) % 4] for b in range(size)] for a in range(size)]
    received = [row[rank] for row in sent]
    lengths = [map(len, pieces) for pieces in (sent[rank], received)]
    check(comm.alltoallv, np.concatenate(sent[rank]), np.concatenate(received), *lengths)

    replicas = [inputs[rank, 0].copy(), inputs[rank, -1].copy()]
    comm.broadcast_multi(replicas, root, 1, **keywords).wait()
    for replica in replicas:
        same(replica, inputs[root, -1])

    outs = blank((size, count), dtype)
    sends = [(inputs[rank, peer], peer, 10 * rank + peer) for peer in range(size)]
    receives = [(outs[peer], peer, 10 * peer + rank) for peer in range(size)]
    comm.exchange(sends, receives, **keywords).wait()
    same(outs, inputs[:, rank])
    comm.barrier(**keywords).wait()


def check_messages(comm):
    if comm.rank > 0:
        works = [comm.send(data(comm.rank, 70001, t), 0, tag=t, async_op=True) for t in (1, 2)]
        comm.send(data(comm.rank, 5), peer=0)
        for work in works:
            work.wait()
        return
    out, senders = blank(70001), []
    for peer in range(1, comm.size):
        assert comm.recv(out, peer, tag=2).source() == peer
        same(out, data(peer, 70001, 2))
        assert comm.exchange([], [(out[:5], peer)]).source() == peer
        same(out[:5], data(peer, 5))
    for index in range(1, comm.size):
        senders.append(comm.recv(out, tutti.ANY_SOURCE, tag=1, async_op=index % 2 == 0).source())
        same(out, data(senders[-1], 70001, 1))
    assert sorted(senders) == list(range(1, comm.size))


def check_groups(comm):
    with comm.split(comm.rank % 2, key=-comm.rank) as half:
        members = list(range(comm.rank % 2, comm.size, 2))[::-1]
        assert (half.parent_ranks(), half.rank) == (members, members.index(comm.rank))
        out = blank((half.size, 3))
        half.allgather(data(comm.rank, 3), out)
        same(out, all_data(comm.size, 3)[members])
    members = sorted({0, comm.size - 1}, reverse=True)
    if comm.rank in members:
        pair = comm.subgroup(members)
        array = data(comm.rank, 3)
        pair.broadcast(array, 0)
        same(array, data(comm.size - 1, 3))


def check_read_only_pages(comm):
    """A write would crash, even one of the same bytes."""
    for count in (3, 300_001):
        data(comm.rank, count).tofile(name := f"input-{comm.rank}-{count}")
        with open(name, "rb") as file:
            array = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.float32)
        out = blank(count)
        comm.allreduce(array, out)
        same(out, all_data(comm.size, count).sum(0))
        for root in range(comm.size):
            comm.broadcast(array if comm.rank == root else out, root)
            assert comm.rank == root or np.array_equal(out, data(root, count))
            for index in (0, 1):
                replicas = [blank(count), blank(count)]
                if comm.rank == root:
                    replicas[index] = array
                comm.broadcast_multi(replicas, root, index)
                same(np.stack(replicas), np.stack([data(root, count)] * 2))


def all_calls():
    with tutti.Communicator.from_environment() as comm:
        call = itertools.count()
        check_reductions(comm, call)
        for count, async_op in itertools.product([0, 1, 7, 50_021], [False, True]):
            for dtype in (np.float32, np.complex128):
                check_reducing_calls(comm, call, count, dtype, async_op=async_op)
                check_moving_calls(comm, call, count, dtype, async_op=async_op)
        for dtype in [np.bool_, ml_dtypes.bfloat16, *OPAQUE]:
            check_moving_calls(comm, call, 5, dtype, timeout=timedelta(minutes=1))
        check_messages(comm)
        check_groups(comm)
        check_read_only_pages(comm)


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (3, "shm"), (3, "tcp")])
def test_all_calls(start, size, transport):
    start(size, all_calls, TUTTI_TRANSPORT=transport).finish()


def test_counters_show_calls_bytes_and_the_straggler():
    def body(comm):
        if comm.rank == 1:
            time.sleep(0.3)
        comm.allreduce(data(comm.rank, 25))
        return comm.counters()

    counters = on_threads(3, body)[0]
    assert (counters.calls, counters.bytes, len(counters.waited)) == (1, 100, 3)
    assert 0.01 < counters.waited[1] < 30 and counters.waited[0] == 0


def test_the_config_reaches_the_library(tmp_path):
    def body(comm):
        comm.allreduce(data(comm.rank, 5))

    settings = dict(transport="tcp", route="network", algorithm="ring", interface="lo", tls=True)
    on_threads(3, body, secret="s", silence=timedelta(seconds=9), trace=tmp_path / "t", **settings)
    events = json.loads((tmp_path / "t").read_text())
    taken = [event["args"] for event in events if event.get("name") == "dispatch"]
    assert {(one["route"], one["algorithm"]) for one in taken} == {("network", "ring")}
    assert "hidden" not in repr(tutti.Config(secret="hidden"))


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("timeout", 0, "timeout is 0 seconds"),
        ("timeout", "10s", "timeout must be seconds or a timedelta, not str"),
        ("silence", float("nan"), "silence is nan"),
        ("reproducible", "no", "reproducible must be True or False"),
        ("tls", 1, "tls must be True or False"),
        ("transport", "pigeon", "pigeon"),
        ("route", "scenic", "scenic"),
        ("algorithm", "guess", "guess"),
        ("log", "loud", "loud"),
        ("ports", "some", "some"),
        ("interface", 0, "interface must be a string"),
        ("secret", "a\0b", "secret holds a null character"),
        ("trace", 3, "trace is not a path"),
        ("tuning", "no-such-\udcff", "no-such-"),
        ("max_blocks", -1, "max_blocks"),
        ("max_scratch_bytes", 5, "max_scratch_bytes"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, field, value, words):
    with refused(words):
        tutti.Communicator.connect(0, 1, f"file://{tmp_path}", tutti.Config(**{field: value}))


def test_bad_arguments_are_named(alone):
    array = data(0, 4)
    for words, call in {
        'op is "mean"; give one of sum, avg': lambda: alone.allreduce(array, op="mean"),
        "op must be a string": lambda: alone.allreduce(array, op=np.add),
        "f32 does not have": lambda: alone.allreduce(array, op="bit_or"),
        "scale must be a number": lambda: alone.allreduce(array, scale="2"),
        "async_op must be True or False": lambda: alone.barrier(async_op="no"),
        "timeout is -1": lambda: alone.barrier(timeout=-1),
        "root must be an integer, not float": lambda: alone.broadcast(array, 0.0),
        "root is out of range": lambda: alone.broadcast(array, 2**32),
        "root is 1": lambda: alone.reduce(array, None, 1),
        "peer is out of range": lambda: alone.send(array, 2**64),
        "tag is negative": lambda: alone.recv(array, 0, tag=-1),
        "out must be an array .* not None": lambda: alone.gather(array, None, 0),
        "counts cannot be iterated": lambda: alone.allgatherv(array, array, 4),
        r"a count is out of range \(-4\)": lambda: alone.allgatherv(array, array, [-4]),
        "counts has 2 entries": lambda: alone.allgatherv(array, array, [2, 2]),
        r"sends\[0\] must be \(array, peer\)": lambda: alone.exchange([array], []),
        r"arrays\[1\] must be an array": lambda: alone.allreduce_batch([array, 3]),
        "1 arrays, but 2 streams": lambda: alone.allreduce_multi([array], streams=[1, 2]),
        "overlap": lambda: alone.allreduce(array[:3], array[1:]),
        "nbytes is out of range": lambda: alone.allocate(-1),
        "an entry of ranks must be": lambda: alone.subgroup("0"),
        "callback must be callable": lambda: alone.barrier().then(None),
        "config must be a tutti.Config": lambda: tutti.Communicator.from_environment({}),
        "rendezvous must be a string": lambda: tutti.Communicator.connect(0, 1, None),
    }.items():
        with refused(words):
            call()
    alone.barrier(timeout=float("inf"))
    same(array, data(0, 4))


def test_a_call_that_one_rank_had_refused_does_not_pair_with_its_next():
    def body(comm):
        with fails("mismatch"):
            if comm.rank == 1:
                with refused("strided"):
                    comm.allreduce(data(1, 8)[::2])
            comm.allreduce(data(comm.rank, 4, call=comm.rank))

    on_threads(3, body)


def test_ranks_go_on_after_all_were_refused():
    def body(comm):
        with refused("3 elements, which is not a multiple of the 2 ranks"):
            comm.alltoall(np.zeros(3, np.complex64))
        # One is refused by the package, and the other by the library.
        with refused("op is"):
            comm.allreduce(data(0, 4), op=["mean", "bit_or"][comm.rank])
        array = data(comm.rank, 4)
        comm.allreduce(array)
        same(array, all_data(2, 4).sum(0))

    on_threads(2, body)
