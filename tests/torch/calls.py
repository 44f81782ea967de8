"""Every call of torch.distributed, against results computed locally."""

import functools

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
        dist.all_reduce(tensor.to_sparse())
    dist.all_reduce(tensor)
    same(tensor, sum(data(r, 4, 2) for r in range(size)))


if __name__ == "__main__":
    run(globals())
