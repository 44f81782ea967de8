"""What tutti's process groups can do beyond torch.distributed."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from tutti_torch import _find_backend, _prepared
from tutti_torch.errors import Error


@dataclass(frozen=True)
class Counters:
    """What this rank has done in one process group.

    Attributes:
        calls: The number of collectives, sends and receives that reached the library.
        bytes: Their total size, counting the larger of each call's input and output.
        waited: For each member by its global rank, the seconds that this rank has waited for it.
    """

    calls: int
    bytes: int
    waited: dict[int, float]


def _backend_of(group: Any) -> Any:
    if not dist.is_initialized():
        raise ValueError("tutti: there is no process group; call init_process_group first")
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("tutti: this rank is not a member of the process group")
    backend = _find_backend(group)
    if backend is None:
        raise ValueError(f"tutti: the process group's backend is {dist.get_backend(group)}")
    return backend


def counters(group: dist.ProcessGroup | None = None) -> Counters:
    """Returns this rank's counters for `group`, or for the default one, also after a failure."""
    calls, size, ranks, waited = _backend_of(group)._counters()
    seconds = (time.total_seconds() for time in waited)
    return Counters(calls, size, dict(zip(ranks, seconds, strict=True)))


def _shrink_backend(old: Any, device: Any) -> tuple[Any, list[int]]:
    """Also sets up the GPU, since init_process_group could not get over a death during that."""
    backend, survivors = old._shrink_to_survivors()
    try:
        if device is not None:
            backend.eager_connect_single_device(device)
    except Error as error:
        if error.code != "peer_lost":
            raise
        backend, kept = _shrink_backend(backend, device)
        survivors = [survivors[rank] for rank in kept]
    return backend, survivors


def shrink() -> list[int]:
    """Replaces the default group with one of the surviving ranks, and destroys all other groups.

    Every survivor calls it, usually after an `Error`. The ranks agree on who is left, and need
    neither rank 0 nor the store for that. Further ranks may die meanwhile.

    Returns:
        For each new rank, its old global rank.

    Raises:
        Error: This rank was left out, or the ranks that called are no majority of those that are
            not proven dead.
    """
    old = _backend_of(None)
    name, device = dist.get_backend(), dist.group.WORLD.bound_device_id
    store = dist.group.WORLD.get_group_store()
    backend, survivors = _shrink_backend(old, device)
    dist.destroy_process_group()
    _prepared.append(backend)
    try:
        dist.init_process_group(
            name,
            store=store,
            rank=backend.rank(),
            world_size=backend.size(),
            timeout=backend.options._timeout,
            device_id=device,
        )
    finally:
        _prepared.clear()
    return survivors
