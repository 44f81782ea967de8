"""Each kind of parallelism ends with the loss and parameters of one process."""

import copy

import torch
from job import run
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS = 4


def make(device):
    torch.manual_seed(1)
    # The last layer has fewer rows than there are ranks, so some shards are empty.
    layers = [nn.Linear(13, 24), nn.Tanh(), nn.Linear(24, 13), nn.Tanh(), nn.Linear(13, 1)]
    batches = [(torch.randn(24, 13), torch.randn(24, 1)) for _ in range(STEPS)]
    model = nn.Sequential(*layers).to(device, torch.float64)
    return model, [[part.to(device, torch.float64) for part in batch] for batch in batches]


def train(model, batches, part=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[part]), y[part]).backward()
        optimizer.step()
    return nn.functional.mse_loss(model(batches[0][0]), batches[0][1])


def compare(device, parallelize, part=slice(None)):
    reference, batches = make(device)
    model = parallelize(copy.deepcopy(reference))
    torch.testing.assert_close(train(model, batches, part), train(reference, batches))
    found = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(found, list(reference.parameters()))


def sharded_over(mesh, allocates=False):
    def shard(model):
        for layer in model[::2]:
            fully_shard(layer, mesh=mesh)
            layer.set_allocate_memory_from_process_group_for_comm(allocates)
        return fully_shard(model, mesh=mesh)

    return shard


def check_ddp(device, rank, size):
    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)

    compare(device, wrap, slice(rank, None, size))


def check_ddp_with_sparse_gradients(device, rank, size):
    torch.manual_seed(1)
    reference = nn.Embedding(9, 4, sparse=True, device=device)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
    words = torch.randint(9, (size, 3)).to(device)
    model(words[rank]).square().sum().backward()
    (reference(words).square().sum() / size).backward()
    found = model.module.weight.grad
    torch.testing.assert_close(found.to_dense(), reference.weight.grad.to_dense())


def check_ddp_with_a_hook_that_calls_from_callbacks(device, rank, size):
    """PowerSGD with several buckets. It is exact here, as no gradient has a rank above 2."""

    def wrap(model):
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
        state = PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook)
        return model

    reference, batches = make(device)
    model = wrap(copy.deepcopy(reference))
    batches = [[part[:2] for part in batch] for batch in batches]
    loss = train(model, batches, slice(rank % 2, None, 2))
    torch.testing.assert_close(loss, train(reference, batches), rtol=1e-4, atol=1e-6)


def check_fsdp(device, rank, size):
    compare(device, sharded_over(init_device_mesh(device.type, (size,))), slice(rank, None, size))


def check_fsdp_with_buffers_from_the_group(device, rank, size):
    mesh = init_device_mesh(device.type, (size,))
    compare(device, sharded_over(mesh, allocates=True), slice(rank, None, size))


def check_hsdp(device, rank, size):
    mesh = init_device_mesh(device.type, (2, size // 2), mesh_dim_names=("copies", "shards"))
    compare(device, sharded_over(mesh), slice(rank, None, size))


def check_tensor_parallel(device, rank, size):
    mesh = init_device_mesh(device.type, (size,))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    compare(device, lambda model: parallelize_module(model, mesh, plan))


def check_pipeline(device, rank, size):
    reference, batches = make(device)
    own = slice(rank, rank + 1 if rank < size - 1 else None)
    model = copy.deepcopy(reference)[own]
    stage = PipelineStage(model, rank, size, device)
    schedule = Schedule1F1B(stage, 6, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD([{"params": list(model.parameters())}], lr=0.1, momentum=0.5)
    for x, y in batches:
        optimizer.zero_grad()
        schedule.step(*[x][: rank == 0], target=y if rank == size - 1 else None)
        optimizer.step()
    train(reference, batches)
    torch.testing.assert_close(list(model.parameters()), list(reference[own].parameters()))


if __name__ == "__main__":
    run(globals())
