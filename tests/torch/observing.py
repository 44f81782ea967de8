"""What a program can see of its calls: counters, the profiler, the flight recorder and hooks."""

import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti_torch
from forks import job, raises, run
from torch._C import _distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

HOOKS = (hasattr(c10d, "FlightRecorderHook"), "this torch has no hooks for other backends")


def finish(me):
    if me.device.type == "cuda":
        torch.cuda.synchronize()
    dist.group.WORLD._wait_for_pending_works()


@job(3)
def counters_find_the_straggler(me):
    group = dist.new_group([0, 2])
    if me.rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            tutti_torch.counters(group)
        return
    assert tutti_torch.counters(group) == tutti_torch.Counters(0, 0, {0: 0, 2: 0})
    if me.rank == 2:
        me.wait_for("calling", 0)
        time.sleep(0.5)
    work = dist.all_reduce(torch.ones(11), group=group, async_op=True)
    me.tell("calling")
    work.wait()
    (dist.recv if me.rank else dist.send)(torch.ones(3, dtype=torch.int16), 2 - me.rank, group)
    counters = tutti_torch.counters(group)
    assert (counters.calls, counters.bytes) == (2, 50)
    assert me.rank == 2 or (counters.waited[2] > 0.1 and counters.waited[0] == 0)
    assert tutti_torch.counters().calls == 0


@job(2)
def the_profiler_has_sizes(me):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(123, device=me.device))
        (dist.recv if me.rank else dist.send)(torch.ones(4, 5), 1 - me.rank)
    # The GPU's timeline repeats each name, without shapes.
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CPU]
    found = {e.name: e.input_shapes for e in events if e.name.startswith("tutti:")}
    assert found == {"tutti:all_reduce": [[123]], ["tutti:send", "tutti:recv"][me.rank]: [[4, 5]]}


@job(2, needs=HOOKS)
def the_flight_recorder_tells_finished_calls_from_open_ones(me):
    def states():
        trace = c10d._dump_fr_trace(includeStackTraces=False, backend="tutti")
        return [entry["state"] for entry in pickle.loads(trace)["entries"]]

    dist.all_reduce(torch.ones(2, device=me.device))
    finish(me)
    if me.rank == 1:
        me.wait_for("dumped", 0)
    work = dist.all_reduce(torch.ones(2), async_op=True)
    assert me.rank == 1 or states() == ["completed", "scheduled"]
    me.tell("dumped")
    work.wait()
    assert states() == ["completed", "completed"]


@job(2)
def results_durations_and_completion_hooks(me):
    seen = []
    dist.group.WORLD._register_on_completion_hook(seen.append)
    works = [dist.all_reduce(torch.ones(5, device=me.device), async_op=True) for _ in range(2)]
    finish(me)
    assert [(info.op_type, info.seq) for info in seen] == [
        (c10d.OpType.ALLREDUCE, sequence) for sequence in (1, 2)
    ]
    for work, info in zip(works, seen, strict=True):
        assert work.get_future_result().wait() == c10d.WorkResult.SUCCESS.value
        duration = info.active_duration.total_seconds() * 1000
        assert duration == pytest.approx(work._get_duration(), abs=0.01)

    me.meet("checked")
    with raises("mismatch"):
        work = dist.all_reduce(torch.ones(5 + me.rank), async_op=True)
        assert work.get_future_result().wait() == c10d.WorkResult.COMM_ERROR.value
        work.wait()
    assert work.is_completed() and not work.is_success()
    assert len(seen) == 2


@job(2, starts=False)
def fsdp_is_zero_copy_with_buffers_from_the_group(me):
    trace = me.folder / f"trace{me.rank}.json"
    os.environ["TUTTI_TRACE"] = str(trace)
    me.start()
    model = torch.nn.Linear(1024, 1024, device=me.device)
    fully_shard(model, mesh=init_device_mesh(me.device.type, (2,)))
    model.set_allocate_memory_from_process_group_for_comm(True)
    model(torch.ones(1, 1024, device=me.device)).sum().backward()
    dist.barrier()
    dist.destroy_process_group()
    assert trace.read_text().count("zero-copy") >= 2  # The allgather and the reduce-scatter.


@job(2)
def options_are_kept(me):
    group = dist.new_group([0, 1], timeout=timedelta(seconds=77))
    options = group._get_backend(me.device).options
    assert (options.group_name, options.global_ranks_in_group) == (group.group_name, [0, 1])
    assert options._timeout == timedelta(seconds=77)
    options._timeout = timedelta(seconds=0.3)
    if me.rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert work.get_future_result().wait() == c10d.WorkResult.TIMEOUT.value
    me.meet("done")


@job(2, needs=HOOKS)
def ephemeral_timeouts_and_abort_hooks(me):
    backend = dist.group.WORLD._get_backend(me.device)
    backend.set_timeout(timedelta(seconds=50))
    backend._add_ephemeral_timeout(timedelta(seconds=7))
    for seconds in (57, 50):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert work.timeout == timedelta(seconds=seconds)
        work.wait()

    seen = []
    for number in (1, 2):
        backend.register_abort_hook(number, lambda number=number: seen.append(number))
    backend.unregister_abort_hook(1)
    me.meet("registered")
    for _ in range(2):
        with raises("mismatch"):
            dist.all_reduce(torch.ones(1 + me.rank))
    assert seen == [2]


@job(3, starts=False)
def separate_jobs_merge(me):
    me.start(store=me.store(f"job{me.rank // 2}"), rank=me.rank % 2, world_size=2 - me.rank // 2)
    merged = dist.group.WORLD.merge_remote_group(me.store("merged"), 3, group_name="merged")
    merged.allreduce([total := torch.tensor([2.0**me.rank])]).wait()
    assert total.item() == 7
    merged.shutdown()


if __name__ == "__main__":
    run(globals())
