"""Going on after a rank has died: errors, shrink_group, shrink and reconfigure."""

import copy
import os
import pickle
import signal
import socket
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # noqa: F401 (FSDP2 and optimizers import it; this does so once for all forks.)
import torch.distributed as dist
import tutti_torch
from forks import FOREVER, KILLED, die, job, raises, run
from job import data, same
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from trainers import make, sharded_over, train

RECONFIGURE = (hasattr(dist, "_reconfigure"), "this torch has no reconfigure")
SHRINK_ABORT = dist.distributed_c10d.SHRINK_ABORT


def check_members(me, first_ranks, group=None, device=None):
    """The group has exactly these ranks, by their numbers at the start, in this order."""
    found = torch.zeros(len(first_ranks), 7, device=device or me.device)
    dist.all_gather(list(found), data(me.rank, 7, device=found.device), group=group)
    dist.barrier(group)
    same(found, torch.stack([data(rank, 7) for rank in first_ranks]))
    assert (group or dist.group.WORLD).rank() == first_ranks.index(me.rank)


def lose(me, victim, ranks, event="ready"):
    """Kills the victim once `ranks` have all finished their calls."""
    me.meet(event, ranks)
    if me.rank == victim:
        die()


def fail(me, group=None):
    dist.all_reduce(torch.ones(5, device=me.device), group=group)
    dist.barrier(group)


@job(4, statuses={3: KILLED})
def an_error_has_global_ranks_and_its_group(me):
    group = dist.new_group([2, 3])
    lose(me, 3, range(4))
    if me.rank == 2:
        with raises("peer_lost", r"process group +1\s+at fault in the job +rank 3", [3]) as caught:
            fail(me, group)
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert type(error) is tutti_torch.Error and isinstance(error, dist.DistBackendError)
            assert (error.code, error.ranks) == ("peer_lost", [3])
            assert error.group_name == group.group_name
    with raises("peer_lost", ranks=[3]):
        fail(me)
    assert set(tutti_torch.counters().waited) == {0, 1, 2, 3}
    # As with gloo, the failure of the default group does not stop new ones.
    check_members(me, [0, 1, 2], dist.new_group([0, 1, 2]))


@job(5, statuses={0: KILLED, 3: KILLED})
def shrink_group_twice(me):
    lose(me, 0, range(5))
    with raises("peer_lost", ranks=[0]) as caught:
        fail(me)
    dist.shrink_group(caught.value.ranks)
    me.device = torch.device("cpu")  # PyTorch gives the new group only one kind of device.
    check_members(me, [1, 2, 3, 4])
    tail = dist.new_group([2, 3])
    if me.rank > 2:
        check_members(me, [3, 4], tail)
    lose(me, 3, [1, 2, 3, 4], "again")
    with raises("peer_lost", ranks=[2]):
        fail(me, tail if me.rank == 4 else None)
    dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
    check_members(me, [1, 2, 4])


@job(3, starts=False, statuses={2: KILLED})
def shrink_group_before_any_error(me):
    me.start(device_id=me.device if me.device.type == "cuda" else None)
    fail(me)
    lose(me, 2, range(3))
    if me.rank == 0:
        dist.all_reduce(torch.ones(5), async_op=True)
    check_members(me, [0, 1], dist.shrink_group([2], shrink_flags=SHRINK_ABORT))


@job(3)
def shrink_group_drops_a_live_rank(me):
    if me.rank == 1:
        me.wait_for_exit(0, 2)
        return
    dist.shrink_group([1])
    check_members(me, [0, 2], device="cpu")


@job(4, statuses={1: KILLED, 3: KILLED})
def shrink_group_names_further_losses(me):
    lose(me, 1, range(4))
    if me.rank == 3:
        die()
    me.wait_for_exit(1, 3)
    with raises("peer_lost", "also exclude 3", [3]):
        dist.shrink_group([1])
    dist.shrink_group([1, 3])
    check_members(me, [0, 2], device="cpu")


@job(4, statuses={2: KILLED})
def shrink_group_of_a_subgroup(me):
    group = dist.new_group([0, 1, 2])
    pair = dist.new_group([0, 3])
    lose(me, 2, range(4))
    if me.rank < 2:
        with raises("peer_lost", ranks=[2]):
            fail(me, group)
        check_members(me, [0, 1], dist.shrink_group([2], group), "cpu")
    if me.rank in (0, 3):
        check_members(me, [0, 3], pair)


@job(2)
def half_of_the_ranks_cannot_go_on_without_a_stopped_one(me):
    store = me.store()
    if me.rank == 1:
        store.set("pid", str(os.getpid()))
        me.wait_for("ready", 0)
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
    me.tell("ready")
    with raises("timeout", ranks=[1]):
        dist.barrier()
    with raises("peer_lost", "no majority", [1]):
        dist.shrink_group([1])
    os.kill(int(store.get("pid")), signal.SIGCONT)


@job(3, starts=False, statuses={0: KILLED})
def shrink_needs_neither_rank_0_nor_its_store(me):
    tutti_torch._has_gpu = lambda: True  # So that each group has all its communicators.
    ports = me.store("ports")
    if me.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(ports.get("port")))
    me.start(store=store)
    old = dist.group.WORLD
    lose(me, 0, range(3))
    assert tutti_torch.shrink() == [1, 2]
    check_members(me, [1, 2])
    check_members(me, [1, 2], dist.new_group(), "cpu")
    assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1]
    with raises("invalid_argument", "destroyed"):
        old.allreduce([torch.ones(1)])
    # An error that has cost no rank.
    with raises("mismatch"):
        dist.all_reduce(torch.ones(me.rank))
    assert tutti_torch.shrink() == [0, 1]
    check_members(me, [1, 2])


@job(5, starts=False, statuses={1: KILLED, 3: KILLED})
def shrink_outlasts_a_death_after_the_ranks_have_agreed(me):
    me.start(device_id=me.device if me.device.type == "cuda" else None)
    lose(me, 1, range(5))
    with raises("peer_lost", ranks=[1]):
        fail(me)
    if me.rank == 3:
        with raises("mismatch"):  # It votes, but then does not join the new group.
            dist.shrink_group([0, 1])
        die()
    assert tutti_torch.shrink() == [0, 2, 4]
    check_members(me, [0, 2, 4])


@job(3, statuses={1: KILLED})
def a_barrier_raises_the_error_that_a_hook_has_wrapped(me):
    model = DistributedDataParallel(torch.nn.Linear(3, 3).to(me.device))
    model.register_comm_hook(None, allreduce_hook)
    loss = model(torch.ones(3, device=me.device)).sum()
    dist.barrier()
    lose(me, 1, range(3))
    with raises("peer_lost", ranks=[1]):
        try:
            loss.backward()
        finally:
            dist.barrier()
    assert tutti_torch.shrink() == [0, 2]
    check_members(me, [0, 2])


@job(4, statuses={3: KILLED})
def hsdp_goes_on_with_the_intact_copy(me):
    """Rank 0 waits only for healthy ranks when they leave to shrink, and must still be freed."""
    reference, batches = make(me.device)
    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("copies", "shards"))
    model = sharded_over(mesh)(copy.deepcopy(reference))
    train(model, batches[:2], slice(me.rank, None, 4))
    model.reshard()
    shards = [parameter.to_local().clone() for parameter in model.parameters()]
    dist.barrier()
    lose(me, 3, range(4))
    with raises("peer_lost", ranks=[3]):
        train(model, batches[2:], slice(me.rank, None, 4))
        dist.barrier()
    assert tutti_torch.shrink() == [0, 1, 2]

    pair = dist.new_group([0, 1])
    if me.rank == 2:
        return
    mesh = DeviceMesh.from_group(pair, me.device.type)
    model = sharded_over(mesh)(copy.deepcopy(reference))
    with torch.no_grad():
        for parameter, shard in zip(model.parameters(), shards, strict=True):
            parameter.to_local().copy_(shard)
    loss = train(model, batches[2:], slice(me.rank, None, 2))
    train(reference, batches[:2])
    torch.testing.assert_close(loss, train(reference, batches[2:]))


def reconfigure(me, uuid, ranks, kind=list):
    store = me.store("handles")
    store.set(str(me.rank), dist._get_reconfigure_handle())
    dist._reconfigure(uuid, kind(store.get(str(rank)).decode() for rank in ranks)).wait()


@job(4, starts=False, statuses={1: KILLED}, needs=RECONFIGURE)
def reconfigure_shrinks_and_grows(me):
    if me.rank == 3:
        me.start(rank=0, world_size=1, enable_reconfigure=True)
    else:
        me.start(world_size=3, enable_reconfigure=True)
        with raises("invalid_argument", "until reconfigure"):
            dist.barrier()
        reconfigure(me, 1, [0, 1, 2], set)
        check_members(me, [0, 1, 2])
        lose(me, 1, range(3))
        with raises("peer_lost", ranks=[1]):
            fail(me)
        # A list with the dead rank fails, and may be tried again.
        handles = [me.store("handles").get(str(rank)).decode() for rank in range(3)]
        with raises("timeout"):
            dist._reconfigure(2, handles, timeout=timedelta(seconds=0.3))
        reconfigure(me, 3, [0, 2])
        check_members(me, [0, 2])
    reconfigure(me, 4, [2, 3, 0])
    check_members(me, [2, 3, 0])
    group = dist.new_group([1, 2])
    if me.rank != 2:
        check_members(me, [3, 0], group)

    own = dist._get_reconfigure_handle()
    for uuid, handles, words in [
        (4, [own], "already used"),
        (5, [own, own], "unique"),
        (5, [own, "gloo:1"], "not its handle"),
        (5, [], "not in the list"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            dist._reconfigure(uuid, handles)
    check_members(me, [2, 3, 0])


@job(3, starts=False)
def groups_take_no_further_port(me):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ["TUTTI_PORTS"] = "{0}-{0}".format(probe.getsockname()[1])
    os.environ["TUTTI_TRANSPORT"] = "tcp"
    me.start()
    for _ in range(3):
        check_members(me, [0, 1, 2], dist.new_group(timeout=FOREVER))


@job(3, starts=False, statuses={2: KILLED})
def tutti_beside_a_default_group_of_gloo(me):
    me.start("gloo")
    group = dist.new_group([1, 2], backend="tutti")
    lose(me, 2, range(3))
    if me.rank == 1:
        with raises("peer_lost", ranks=[2]):
            fail(me, group)
    with pytest.raises(ValueError, match="backend is gloo"):
        tutti_torch.shrink()


@job(2)
def a_new_group_has_its_own_timeout(me):
    if me.rank == 0:
        with raises("timeout", ranks=[1]):
            dist.new_group(timeout=timedelta(seconds=0.3))
        me.tell("gave up")
    me.wait_for("gave up", 0)
    check_members(me, [0, 1])


if __name__ == "__main__":
    run(globals())
