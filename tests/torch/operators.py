"""tutti_torch.ops and tutti_torch.ddp, against results computed locally. Each rank is a host."""

import pytest
import torch
import torch.distributed as dist
import tutti_torch
from job import data, delay, run, same
from tutti_torch import ops
from tutti_torch.ddp import CompressionState, compression_hook


def noise(rank, *shape, call=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * call + rank))


def traced(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def check_norm(device, rank, size):
    def layer(x, residual, weight):
        return ops.allreduce_rms_norm(2 * x, residual, weight, 1e-5) + 1

    cases = [(layer, torch.float16), (layer, torch.float32), (traced(layer), torch.bfloat16)]
    for call, (function, dtype) in enumerate(cases):
        inputs = [data(r, 3, 5, 77, call=call, dtype=dtype) for r in range(size)]
        before, weight = noise(0, 3, 77, 5).to(dtype).transpose(1, 2), noise(1, 77).to(dtype)
        residual = before.to(device, copy=True)
        delay(device)
        out = function(inputs[rank].to(device), residual, weight.to(device))
        after = before + 2 * sum(inputs)
        same(residual, after)
        exact = torch.nn.functional.rms_norm(after.double(), [77], weight.double(), 1e-5)
        limit = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(out.cpu().double(), exact + 1, rtol=limit, atol=limit)

    with pytest.raises(ValueError, match="weight one row"):
        ops.allreduce_rms_norm(residual, residual.clone(), residual, 1e-5)


def check_dynamic_counts_and_their_gradient(device, rank, size):
    def route(x, counts):
        out, received = ops.alltoallv_dynamic(x.sin(), counts, 4 * size + 1)
        return out * (rank + 1), received

    for call, function in enumerate([route, traced(route)] * 2):
        counts = [data(r, size, call=call, dtype=torch.int64) for r in range(size)]
        inputs = [noise(r, 4 * size + r, 2, 3, call=call).requires_grad_() for r in range(size)]
        sent = [x.sin()[: n.sum()].split(n.tolist()) for x, n in zip(inputs, counts, strict=True)]
        outs = [torch.cat([parts[r] for parts in sent]) * (r + 1) for r in range(size)]
        gradients = [noise(r, 4 * size + 1, 2, 3, call=9) for r in range(size)]
        sum((y * g[: len(y)]).sum() for y, g in zip(outs, gradients, strict=True)).backward()

        x = inputs[rank].detach().to(device).requires_grad_()
        delay(device)
        out, received = function(x, counts[rank].to(device))
        out.backward(gradients[rank].to(device))
        same(received, torch.stack(counts)[:, rank])
        torch.testing.assert_close(out[: len(outs[rank])].cpu(), outs[rank])
        assert not out[len(outs[rank]) :].any()
        torch.testing.assert_close(x.grad.cpu(), inputs[rank].grad)

    group = dist.new_group()
    x, counts = torch.ones(size, 7, device=device), torch.ones(size, device=device).long()
    with pytest.raises(tutti_torch.Error, match=f"rank 1 would receive {size} .* room for 2"):
        ops.alltoallv_dynamic(x, counts, 2 if rank == 1 else size, group)
        dist.barrier(group)
    dist.destroy_process_group(group)


def check_compressed_calls(device, rank, size):
    def calls(x):
        total, copy = x.clone(), x.clone()
        ops.allreduce(total, "bf16")
        ops.broadcast(copy, "bf16", 1)
        return total, copy, ops.reduce_scatter(x, "bf16", "avg"), ops.allgather(x, "bf16")

    inputs = [noise(r, 2 * size, 1001) for r in range(size)]
    rounded = [x.bfloat16().float() for x in inputs]
    for function in (calls, traced(calls)):
        total, copy, share, gathered = function(inputs[rank].to(device))
        same(total, sum(rounded).bfloat16().float())
        same(copy, rounded[1])
        same(share, (sum(rounded) / size).chunk(size)[rank])
        same(gathered, torch.cat(rounded))
    with pytest.raises(ValueError, match="compression is 'int4'"):
        ops.allreduce(total, "int4")


def check_compiled_calls_keep_their_order_and_are_all_made(device, rank, size):
    """Inductor would sort the first two by their capacities, and any backend drop the others."""

    def calls(x, counts, first, second):
        a, _ = ops.alltoallv_dynamic(x, counts, first)
        b, _ = ops.alltoallv_dynamic(x @ x, counts, second)
        gathered, copy = ops.allgather(x, "bf16"), x @ x.T
        ops.broadcast(copy, "bf16", 0)
        return [a.T @ a, b.T @ b] + ([gathered] if rank == 0 else [copy])

    x, counts = data(rank, size, size, device=device), torch.ones(size, device=device).long()
    arguments = (x, counts, *((1000, 10) if rank == 1 else (10, 1000)))
    expected = calls(*arguments)
    # Products and tutti's calls need no generated code, and so no compiler.
    same(torch.compile(calls, fullgraph=True)(*arguments), expected)


def check_a_refused_call_does_not_pair_with_the_next(device, rank, size):
    group = dist.new_group()
    x = torch.ones(4, device=device)
    if rank == 1:
        with pytest.raises(ValueError, match="int4"):
            ops.allreduce(x, "int4", group=group)
    with pytest.raises(tutti_torch.Error, match="refused"):
        ops.allreduce(x, "int8", group=group)
        dist.barrier(group)
    dist.destroy_process_group(group)


def check_error_feedback_keeps_extremes_to_themselves(device, rank, size):
    for dtype, compression in [(torch.float16, "int8"), (torch.float32, "bf16")]:
        model = torch.nn.Linear(9001, 1, bias=False, device=device, dtype=dtype)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped.register_comm_hook(CompressionState(compression), compression_hook)
        for extreme in (torch.finfo(dtype).max, torch.inf, 1):
            x = torch.ones(9001, device=device, dtype=dtype)
            x[0 if extreme == torch.inf else 77] = extreme
            wrapped.zero_grad()
            wrapped(x).backward()
            got = model.weight.grad[0].cpu()
            assert got[1:].isfinite().all() and got[0].isinf() == (extreme == torch.inf)
            same(got[1:32], torch.ones(31, dtype=dtype))


def check_error_feedback_loses_no_gradient(device, rank, size):
    """The gradient is constant, and most of it is far below the rounding step."""
    steps, count = 41, 9001
    gradients = [noise(r, count) / 1000 + 0.002 for r in range(size)]
    for gradient in gradients:
        gradient[::16] = 1.001
    exact = sum(gradients) / size

    def drift(compression, error_feedback):
        model = torch.nn.Linear(count, 1, bias=False, device=device)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        state = CompressionState(compression, error_feedback=error_feedback)
        wrapped.register_comm_hook(state, compression_hook)
        total = torch.zeros(count)
        for step in range(steps + 1):
            x = gradients[rank].to(device, copy=True)
            if step == 5 and rank == 1:
                x[77] = torch.inf
            wrapped.zero_grad()
            wrapped(x).backward()
            got = model.weight.grad[0].cpu()
            assert got.isfinite().all() == (step != 5)
            total += 0 if step == 5 else got
        copies = [None] * size
        dist.all_gather_object(copies, total)
        assert all(torch.equal(copy, total) for copy in copies)
        return (total - steps * exact).abs().mean().item()

    # In all, error feedback is behind by about one rounding, however many steps there were.
    assert drift("int8", True) < 0.01 < 0.05 < drift("int8", False)
    assert drift("bf16", True) < drift("bf16", False) / 5


if __name__ == "__main__":
    run(globals())
