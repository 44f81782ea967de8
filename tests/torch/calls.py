"""Every call of torch.distributed, against results computed locally."""

import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist
from job import data, delay, run, same

Op = dist.ReduceOp


def check_reductions(device, rank, size):
    arithmetic = {
        Op.SUM: torch.add,
        Op.PRODUCT: torch.mul,
        Op.MIN: torch.minimum,
        Op.MAX: torch.maximum,
    }
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    cases = [(t, op, combine) for t in floats for op, combine in arithmetic.items()]
    for dtype in [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]:
        cases += [(dtype, op, combine) for op, combine in (arithmetic | bitwise).items()]
    cases.append((torch.complex64, Op.SUM, torch.add))
    for call, (dtype, op, combine) in enumerate(cases):
        inputs = [data(r, 1009, call=call, dtype=dtype) for r in range(size)]
        tensor = inputs[rank].to(device, copy=True)
        dist.all_reduce(tensor, op)
        same(tensor, functools.reduce(combine, inputs))

    inputs = [data(r, size, 7) for r in range(size)]
    own = torch.empty(1, 7, device=device)
    dist.reduce_scatter_tensor(own, inputs[rank].to(device), Op.AVG)
    same(own[0], sum(inputs)[rank] / size)
    dist.reduce_scatter_tensor(own, inputs[rank].to(device), dist._make_nccl_premul_sum(rank / 2))
    same(own[0], sum(r / 2 * x for r, x in enumerate(inputs))[rank])
    tensor = inputs[rank].to(device, copy=True)
    dist.reduce(tensor, 1)
    same(tensor, sum(inputs) if rank == 1 else inputs[rank])


def check_strided_tensors(device, rank, size):
    inputs = [data(r, 6, 10) for r in range(size)]
    for is_async in (False, True):
        # Each rank has another layout.
        whole = torch.full((12, 20), -1.0, device=device)
        view = [whole[::2, ::2], whole[:10, :6].t(), whole.view(-1)[7:67].view(6, 10)][rank % 3]
        delay(device)
        view.copy_(inputs[rank])
        work = dist.all_reduce(view, async_op=is_async)
        if is_async:
            work.wait()
        same(view, sum(inputs))
        assert (whole == -1).sum() == 180
        dist.broadcast(view.copy_(inputs[rank]), 1)
        same(view, inputs[1])


def check_lists_and_uneven_parts(device, rank, size):
    def on(tensors):
        return [tensor.to(device, copy=True) for tensor in tensors]

    for rows in ([3] * size, list(range(size))):
        parts = [data(r, rows[r], 5) for r in range(size)]
        found = on(torch.zeros_like(part) for part in parts)
        dist.all_gather(found, parts[rank].to(device))
        same(found, parts)
        dist.reduce_scatter(found[rank], on((rank + 1) * part for part in parts))
        same(found[rank], parts[rank] * (size * (size + 1) // 2))

    parts = [data(r, 11) for r in range(size)]
    found = on(torch.zeros(size, 11))
    dist.gather(parts[rank].to(device), found if rank == 1 else None, 1)
    same(found, parts if rank == 1 else list(torch.zeros(size, 11)))
    dist.scatter(found[0], on(parts) if rank == 1 else None, 1)
    same(found[0], parts[rank])

    for rows in (lambda a, b: 2, lambda a, b: (a + 2 * b) % 3):
        sent = [data(rank, rows(rank, r), 3, call=r) for r in range(size)]
        expected = [data(r, rows(r, rank), 3, call=rank) for r in range(size)]
        found = on(torch.zeros_like(part) for part in expected)
        dist.all_to_all(found, on(sent))
        same(found, expected)
        flat = torch.zeros_like(torch.cat(found))
        splits = [[len(x) for x in side] for side in (expected, sent)] if rows(0, 0) == 0 else []
        dist.all_to_all_single(flat, torch.cat(on(sent)), *splits)
        same(flat, torch.cat(expected))


def check_objects(device, rank, size):
    found = [None] * size
    dist.all_gather_object(found, {"rank": "x" * rank})
    assert found == [{"rank": "x" * r} for r in range(size)]
    dist.broadcast_object_list(found := [rank, str(rank)], 1)
    assert found == [1, "1"]


def check_sends_and_receives(device, rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    found = torch.zeros(2, 1_000_003, device=device)
    sent = data(rank, 2, 1_000_003, device=device)
    batch = [dist.P2POp(dist.isend, row, after) for row in sent]
    batch += [dist.P2POp(dist.irecv, row, before) for row in found]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(found, data(before, 2, 1_000_003))

    if rank == 0:
        senders = {dist.recv(tensor := torch.zeros(1), tag=5) for _ in range(size - 1)}
        assert senders == set(range(1, size)) and tensor.item() in senders
    else:
        dist.send(torch.tensor([float(rank)]), 0, tag=5)


def check_futures_and_dropped_work(device, rank, size):
    inputs = [data(r, 100_003) for r in range(size)]
    for _ in range(20):
        dist.all_reduce(inputs[rank].to(device, copy=True), async_op=True)
        canary = torch.full((100_003,), 7.0, device=device)
    tensor = torch.zeros(100_003, device=device)
    source = inputs[rank].to(device)
    delay(device)
    tensor.copy_(source)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(tensor, async_op=True).get_future()
    same(future.then(again).wait(), size * sum(inputs))
    assert (canary == 7).all()

    tensors = [x.to(device, copy=True) for x in (inputs[rank][:5], inputs[rank])]
    with dist._coalescing_manager(device=device, async_ops=True) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor)
    batch.wait()
    same(tensors, [sum(inputs)[:5], sum(inputs)])


def check_the_backward_pass_overlaps_a_call(device, rank, size):
    """Rank 0 computes a later gradient before the other ranks have joined its allreduce."""
    host = dist.new_group()
    for others_are_late in (False, True):  # The first round loads the kernels.
        bucket = data(rank, 100_003, device=device)
        weight = torch.ones(5, device=device, requires_grad=True)
        hidden = weight * 2
        works = []

        def reduce(_, bucket=bucket, works=works):
            works.append(dist.all_reduce(bucket, async_op=True))

        def release(gradient):
            same(gradient.cpu(), torch.full((5,), 6.0))
            dist.barrier(host)

        hidden.register_hook(reduce)
        if others_are_late and rank == 0:
            weight.register_hook(release)
        elif others_are_late:
            dist.barrier(host)
        (hidden * 3).sum().backward()
        works[0].wait()
        same(bucket, sum(data(r, 100_003) for r in range(size)))
        same(weight.grad, torch.full((5,), 6.0))


def check_async_calls_run_in_order_and_a_barrier_completes_them(device, rank, size):
    """Strided tensors and lists go through copies, which must keep their place in the order."""
    for call in range(20):
        inputs = [data(r, 64, 33, call=call) for r in range(size)]
        strided = torch.zeros(33, 64, device=device).t().copy_(inputs[rank])
        gathered = [torch.zeros(64, 33, device=device) for _ in range(size)]
        own = torch.zeros(64, 33, device=device)
        time.sleep(0.002 * (call % size == rank))
        dist.all_reduce(strided, async_op=True)
        dist.all_reduce(strided, async_op=True)
        dist.all_gather(gathered, strided, async_op=True)
        dist.reduce_scatter(own, gathered, async_op=True)
        dist.barrier()
        same(gathered, [size * sum(inputs)] * size)
        same(own, size * size * sum(inputs))


def check_a_callback_keeps_its_place_among_later_calls(device, rank, size):
    """Rank 0 makes its second call before the first is done, and the others after the callback."""
    first, nested, second = (data(rank, 5 + call, call=call, device=device) for call in range(3))
    host = dist.new_group()
    if rank > 0 and device.type == "cpu":
        dist.barrier(host)
    future = dist.all_reduce(first, async_op=True).get_future()
    future = future.then(lambda _: dist.all_reduce(nested, async_op=True).get_future().wait())
    if rank > 0:
        future.wait()
    work = dist.all_reduce(second, async_op=True)
    if rank == 0 and device.type == "cpu":
        dist.barrier(host)
    work.wait()
    future.wait()
    expected = [sum(data(r, 5 + call, call=call) for r in range(size)) for call in range(3)]
    same([first, nested, second], expected)


def check_sparse_tensors(device, rank, size):
    for sparse_dims in (1, 2):
        dense = [data(r, 7, 3) * (data(r, 7, 1, call=1) < 2 * r) for r in range(size)]
        half = dense[rank].to_sparse(sparse_dims)  # Rank 0 has no entry.
        indices, values = half.indices().repeat(1, 2), torch.cat([half.values()] * 2)
        tensor = torch.sparse_coo_tensor(indices, values, (7, 3), check_invariants=True).to(device)
        work = dist.all_reduce(tensor, async_op=True)
        assert work.get_future().wait()[0].is_coalesced()
        same(tensor.to_dense(), 2 * sum(dense))
    with pytest.raises(ValueError, match="differs in shape"):
        dist.all_reduce(torch.ones(3 + rank, device=device).to_sparse())


def check_misaligned_tensors_and_types_that_tutti_lacks(device, rank, size):
    misaligned = torch.frombuffer(bytearray(4 * 9 + 1), dtype=torch.float32, offset=1)
    dist.all_reduce(misaligned.copy_(data(rank, 9)))
    same(misaligned, sum(data(r, 9) for r in range(size)))
    parts = [data(r, 9, dtype=torch.float8_e4m3fnuz, device=device) for r in range(size)]
    dist.all_gather(found := [torch.empty_like(part) for part in parts], parts[rank])
    same([part.float() for part in found], [data(r, 9) for r in range(size)])


def check_equal_splits_given_by_one_rank(device, rank, size):
    splits = [2] * size if rank == 1 else None
    dist.all_to_all_single(found := torch.zeros(2 * size), data(rank, 2 * size), splits, splits)
    same(found, torch.cat([data(r, size, 2)[rank] for r in range(size)]))


def check_gathers(device, rank, size):
    parts = torch.stack([data(r, 5, 2) for r in range(size)])
    found = torch.zeros(size, 5, 2, device=device)
    work = dist.all_gather(list(found), parts[rank].to(device), async_op=True)
    # As with gloo on the host, and as with NCCL on a GPU.
    same(work.get_future().wait(), list(parts) if device.type == "cpu" else [parts])
    if hasattr(dist, "gather_single"):
        dist.gather_single(parts[rank].to(device), found.zero_() if rank == 1 else None, 1)
        same(found, parts)


def check_an_open_receive_blocks_nothing(device, rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    found, total = torch.zeros(9, device=device), data(rank, 9, device=device)
    # The first message of a pair of GPUs blocks until both have come.
    ring = [dist.P2POp(dist.isend, total, after), dist.P2POp(dist.irecv, found, before)]
    works = dist.batch_isend_irecv(ring)
    assert len(works) == (1 if torch.cuda.is_available() else 2)
    for work in works:
        work.wait()
    work = dist.irecv(found, 1) if rank == 0 else None
    dist.all_reduce(total)
    dist.barrier()
    if rank == 1:
        dist.send(total, 0)
    if rank == 0:
        work.wait()
        same(found, sum(data(r, 9) for r in range(size)))


def check_host_calls_in_a_thread_beside_device_calls(device, rank, size):
    """As in an asynchronous checkpoint. Without a GPU, the thread has the group to itself."""
    on_host = [data(rank, 9, call=call) for call in range(30)]
    on_device = [tensor.to(device, copy=True) for tensor in on_host if device.type == "cuda"]
    saver = threading.Thread(target=lambda: [dist.all_reduce(tensor) for tensor in on_host])
    saver.start()
    for tensor in on_device:
        time.sleep(0.001 * rank)
        dist.all_reduce(tensor)
    saver.join()
    expected = [sum(data(r, 9, call=call) for r in range(size)) for call in range(30)]
    same(on_host + on_device, expected + expected[: len(on_device)])


def check_allocated_tensors(device, rank, size):
    backend = dist.group.WORLD._get_backend(device)
    assert backend.supports_tensor_alloc(device)
    kept, addresses = [], set()
    for call in range(12):
        tensor = backend.allocate_tensor(100_003 + call, dtype=torch.float32, device=device)
        addresses.add(tensor.data_ptr())
        dist.all_reduce(tensor.copy_(data(rank, len(tensor), call=call)))
        same(tensor, sum(data(r, len(tensor), call=call) for r in range(size)))
        if call == rank:  # No rank may take this block again, or it would be a mismatch.
            kept.append(tensor)
        del tensor
    assert len(addresses) <= size + 2
    same(kept[0], sum(data(r, 100_003 + rank, call=rank) for r in range(size)))


def check_subgroups(device, rank, size):
    members = [0, size - 1]
    groups = [dist.new_group(members)]
    if device.type == "cuda":
        groups.append(dist.split_group(split_ranks=[members]))
    for group in groups if rank in members else []:
        dist.all_reduce(tensor := data(rank, 9, device=device), group=group)
        same(tensor, data(0, 9) + data(size - 1, 9))
        dist.destroy_process_group(group)


def check_rejected_calls_leave_the_group_usable(device, rank, size):
    tensor = data(rank, 4, 2, device=device)
    with pytest.raises(dist.DistBackendError, match="f32 does not have"):
        dist.all_reduce(tensor.t(), Op.BAND)
    with pytest.raises(ValueError, match="share memory"):
        dist.all_reduce(tensor[:1].expand(3, 2))
    with pytest.raises(ValueError, match="make it dense"):
        dist.group.WORLD._get_backend(device).broadcast([tensor.to_sparse()])
    with pytest.raises(dist.DistBackendError, match="once for each of"):
        dist.all_gather_into_tensor(torch.zeros(5, device=device), tensor, async_op=True)
    with pytest.raises(dist.DistBackendError, match="overlap"):
        both = torch.zeros(size + 1, device=device)
        dist.all_to_all_single(both[1:], both[:-1], async_op=True).wait()
    dist.all_reduce(tensor)
    same(tensor, sum(data(r, 4, 2) for r in range(size)))


if __name__ == "__main__":
    run(globals())
