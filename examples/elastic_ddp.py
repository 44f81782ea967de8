"""Trains with DDP, goes on when ranks die, and takes new ranks in, with no checkpoint.

    mpirun --enable-recovery -np 4 python elastic_ddp.py /shared/new-file
    python elastic_ddp.py /shared/new-file --join    # At any time, as often as you like.

The file is the job's store. Unlike a store that rank 0 serves, it outlasts every rank.
"""

import argparse
import gc
import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import tutti_torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

BATCH = 60  # Over all ranks, so the result does not depend on how many there are.


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0
    joined: int = 0  # How many newcomers the job has taken in.


def make_state(device: torch.device) -> State:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1)).to(device)
    return State(model, torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9))


def make_batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(step)).to(device)
    return x, x[:, :4].sum(1, keepdim=True).sin()


def catch_up(state: State) -> None:
    """A failed call may have finished on some ranks, so all copy the rank that is furthest."""
    progress = [(0, 0)] * dist.get_world_size()
    dist.all_gather_object(progress, (state.step, state.joined))
    saved = [state.model.state_dict(), state.optimizer.state_dict()]
    dist.broadcast_object_list(saved, src=progress.index(max(progress)))
    state.model.load_state_dict(saved[0])
    state.optimizer.load_state_dict(saved[1])
    state.step, state.joined = max(progress)


def start_group(store: dist.Store, joined: int, rank: int, size: int) -> None:
    dist.init_process_group(
        "tutti", store=dist.PrefixStore(f"group{joined}", store), rank=rank, world_size=size
    )


def has_newcomer(store: dist.Store, state: State) -> bool:
    is_waiting = torch.tensor(dist.get_rank() == 0 and store.check([f"waiting{state.joined + 1}"]))
    dist.all_reduce(is_waiting)
    return bool(is_waiting)


def take_newcomer_in(store: dist.Store, state: State) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    state.joined += 1
    if rank == 0:
        store.set(f"rank{state.joined}", str(size))
    dist.destroy_process_group()
    start_group(store, state.joined, rank, size + 1)


def join(store: dist.Store, state: State) -> None:
    ticket = store.add("newcomers", 1)
    store.set(f"waiting{ticket}", "")
    rank = int(store.get(f"rank{ticket}"))
    start_group(store, ticket, rank, rank + 1)


def train(store: dist.Store, state: State, device: torch.device, steps: int, pause: float) -> None:
    """Returns after the last step, or once the group has grown."""
    catch_up(state)
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (size,))
    model = DistributedDataParallel(state.model, process_group=mesh.get_group())
    while state.step < steps:
        x, y = make_batch(state.step, device)
        state.optimizer.zero_grad()
        loss = (model(x[rank::size]) - y[rank::size]).square().sum() * size / BATCH
        loss.backward()
        dist.barrier()  # On a GPU, only now are the gradients known to be good.
        state.optimizer.step()
        state.step += 1
        print(f"step {state.step} rank {rank} of {size} pid {os.getpid()}\n", end="", flush=True)
        time.sleep(pause)
        if state.step < steps and has_newcomer(store, state):
            take_newcomer_in(store, state)
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a new file that all ranks can reach")
    parser.add_argument("--join", action="store_true", help="join the running job")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds after each step")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    state = make_state(device)
    store = dist.FileStore(arguments.store, -1)
    if arguments.join:
        join(store, state)
    else:
        rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        start_group(store, 0, rank, size)

    gc.freeze()  # Or each collection below would walk through all of PyTorch's objects.
    while True:
        try:
            train(store, state, device, arguments.steps, arguments.pause)
            if state.step == arguments.steps:
                break
        except tutti_torch.Error as error:
            if error.code != "peer_lost":
                raise
            tutti_torch.shrink()
        gc.collect()  # The old DDP's hooks stay on the parameters until it is collected.
    gc.unfreeze()

    x, y = make_batch(0, device)
    print(f"final loss {(state.model(x) - y).square().mean().item():.6f}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
