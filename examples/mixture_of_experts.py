"""A mixture-of-experts layer with one expert on each rank, forward and backward.

    torchrun --nproc-per-node 3 examples/mixture_of_experts.py

No count ever reaches the host, so the layer compiles to one graph. On a GPU, both passes are
replayed from one CUDA graph. Each step routes differently, and is checked against one process.
"""

import os

import torch
import torch.distributed as dist
from torch.nn import functional
from tutti_torch import ops

TOKENS, WIDTH, HIDDEN, STEPS = 64, 48, 96, 5


def expert(x, up, down):
    return functional.gelu(x @ up) @ down


def layer(x, router, up, down):
    """Each token goes to its best expert. `up` and `down` are this rank's."""
    ranks = router.shape[1]
    gate, choice = (x @ router).softmax(1).max(1)
    order = choice.argsort(stable=True)
    counts = (choice[:, None] == torch.arange(ranks, device=x.device)).sum(0)
    # One expert may get every token.
    arrived, arrived_counts = ops.alltoallv_dynamic(x[order], counts, ranks * TOKENS)
    returned, _ = ops.alltoallv_dynamic(expert(arrived, up, down), arrived_counts, TOKENS)
    return gate[:, None] * returned[order.argsort()]


def in_one_process(inputs, router, ups, downs):
    """All ranks' outputs, and the gradients of their total loss."""
    leaves = [t.clone().requires_grad_() for t in (inputs, ups, downs)]
    x = leaves[0].flatten(0, 1)
    gate, choice = (x @ router).softmax(1).max(1)
    out = gate[:, None] * expert(x, *leaves[1:])[choice, torch.arange(len(x))]
    return out.view_as(inputs), *torch.autograd.grad(out.square().sum(), leaves)


def captured(step):
    """Returns a function that replays `step`, and returns its results."""
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        step()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def main():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("tutti")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    router = torch.randn(WIDTH, ranks)
    ups, downs = torch.randn(ranks, WIDTH, HIDDEN) / 7, torch.randn(ranks, HIDDEN, WIDTH) / 10

    own_router = router.to(device)
    leaves = [torch.zeros(TOKENS, WIDTH), ups[rank], downs[rank]]
    x, up, down = leaves = [t.to(device, copy=True).requires_grad_() for t in leaves]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def step():
        out = compiled(x, own_router, up, down)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    run = captured(step) if device.type == "cuda" else step
    for number in range(STEPS):
        # Ever more tokens lean to expert 0.
        inputs = torch.randn(ranks, TOKENS, WIDTH) + number / 10 * router[:, 0]
        x.detach().copy_(inputs[rank])
        for got, whole in zip(run(), in_one_process(inputs, router, ups, downs), strict=True):
            torch.testing.assert_close(got.cpu(), whole[rank], rtol=1e-3, atol=1e-3)
        if rank == 0:
            loads = (inputs @ router).argmax(2).flatten().bincount(minlength=ranks).tolist()
            print(f"step {number}: the experts get {loads} tokens, and all results match")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
