"""Times the Python package against mpi4py, on NumPy arrays of float32.

    mpirun -np 2 python benchmarks/python_calls.py [CALL ...]

The contenders take turns in the same processes, and each one's result is checked. A time is the
median over the rounds of the slowest rank's mean. mpi4py's is that of its fastest form.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import mpi4py
import numpy as np
import numpy.typing as npt
import tutti

mpi4py.rc.thread_level = "single"  # MPI then takes no locks.
from mpi4py import MPI  # noqa: E402

Floats = npt.NDArray[np.float32]
Calls = Sequence[Callable[[], object]]
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
bind = functools.partial


@dataclasses.dataclass
class Case:
    """The calls of one step, for each contender, and what `out` must then hold."""

    array: Floats
    out: Floats
    expected: Floats
    tutti: Calls
    mpi: Callable[[Any, Any], Calls]  # From the two buffers, as mpi4py takes them.
    persistent: Callable[[], Sequence[MPI.Prequest]]
    operations: int = 1  # How many one step counts as.


def data(rank: int, count: int) -> Floats:
    """Whole numbers, whose sums are exact."""
    return ((np.arange(count) * 7 + rank * 13) % 251).astype(np.float32)


def total(count: int) -> Floats:
    return functools.reduce(np.add, (data(rank, count) for rank in range(SIZE)))


def allreduce(comm: tutti.Communicator, count: int) -> Case:
    array, out = np.empty(count, np.float32), np.empty(count, np.float32)
    return Case(
        array,
        out,
        total(count),
        [bind(comm.allreduce, array, out)],
        lambda array, out: [bind(WORLD.Allreduce, array, out)],
        lambda: [WORLD.Allreduce_init(array, out)],
    )


def allreduce_in_place(comm: tutti.Communicator, count: int) -> Case:
    array = np.empty(count, np.float32)
    return Case(
        array,
        array,
        total(count),
        [bind(comm.allreduce, array)],
        lambda _, out: [bind(WORLD.Allreduce, MPI.IN_PLACE, out)],
        lambda: [WORLD.Allreduce_init(MPI.IN_PLACE, array)],
    )


def broadcast(comm: tutti.Communicator, count: int) -> Case:
    """The root moves on with each call, so that none can run ahead."""
    array = np.empty(count, np.float32)
    return Case(
        array,
        array,
        data(0, count),
        [bind(comm.broadcast, array, root) for root in range(SIZE)],
        lambda _, out: [bind(WORLD.Bcast, out, root) for root in range(SIZE)],
        lambda: [WORLD.Bcast_init(array, root) for root in range(SIZE)],
        SIZE,
    )


def allgather(comm: tutti.Communicator, count: int) -> Case:
    part = max(count // SIZE, 1)
    array, out = np.empty(part, np.float32), np.empty(part * SIZE, np.float32)
    return Case(
        array,
        out,
        np.concatenate([data(rank, part) for rank in range(SIZE)]),
        [bind(comm.allgather, array, out)],
        lambda array, out: [bind(WORLD.Allgather, array, out)],
        lambda: [WORLD.Allgather_init(array, out)],
    )


def reduce_scatter(comm: tutti.Communicator, count: int) -> Case:
    part = max(count // SIZE, 1)
    array, out = np.empty(part * SIZE, np.float32), np.empty(part, np.float32)
    return Case(
        array,
        out,
        total(part * SIZE).reshape(SIZE, part)[RANK],
        [bind(comm.reduce_scatter, array, out)],
        lambda array, out: [bind(WORLD.Reduce_scatter_block, array, out)],
        lambda: [WORLD.Reduce_scatter_block_init(array, out)],
    )


def alltoall(comm: tutti.Communicator, count: int) -> Case:
    part = max(count // SIZE, 1)
    array, out = np.empty(part * SIZE, np.float32), np.empty(part * SIZE, np.float32)
    return Case(
        array,
        out,
        np.concatenate([data(rank, part * SIZE).reshape(SIZE, part)[RANK] for rank in range(SIZE)]),
        [bind(comm.alltoall, array, out)],
        lambda array, out: [bind(WORLD.Alltoall, array, out)],
        lambda: [WORLD.Alltoall_init(array, out)],
    )


def send(comm: tutti.Communicator, count: int) -> Case:
    """A message goes once round the ranks, and back to rank 0."""
    array, out = np.empty(count, np.float32), np.empty(count, np.float32)
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    order = 1 if RANK == 0 else -1
    return Case(
        array,
        out,
        data(before, count),
        [bind(comm.send, array, after), bind(comm.recv, out, before)][::order],
        lambda array, out: [bind(WORLD.Send, array, after), bind(WORLD.Recv, out, before)][::order],
        lambda: [WORLD.Send_init(array, after), WORLD.Recv_init(out, before)][::order],
        SIZE,
    )


CASES = {
    case.__name__: case
    for case in (
        allreduce,
        allreduce_in_place,
        broadcast,
        allgather,
        reduce_scatter,
        alltoall,
        send,
    )
}


def described(array: Floats) -> Any:
    """The array in the form that leaves mpi4py the least to work out."""
    return [MPI.buffer(array), MPI.FLOAT]


def seconds_per_step(calls: Calls, steps: int) -> float:
    sequence = list(itertools.chain.from_iterable(itertools.repeat(calls, steps)))
    WORLD.Barrier()
    start = time.perf_counter()
    for call in sequence:
        call()
    return float(WORLD.allreduce((time.perf_counter() - start) / steps, MPI.MAX))


def measure(case: Case, rounds: int, seconds: float) -> dict[str, float]:
    """Each contender's microseconds for one operation."""
    contenders = {
        "tutti": case.tutti,
        "arrays": case.mpi(case.array, case.out),
        "buffers": case.mpi(described(case.array), described(case.out)),
    }
    try:
        requests = case.persistent()
        contenders["persistent"] = [call for one in requests for call in (one.Start, one.Wait)]
    except NotImplementedError:  # Persistent collectives came with MPI 4.
        requests = []

    steps = {}
    for name, calls in contenders.items():
        case.out[:] = -1
        case.array[:] = data(RANK, case.array.size)
        seconds_per_step(calls, 1)
        if not np.array_equal(case.out, case.expected):
            raise SystemExit(f"{name} gave a wrong result on rank {RANK}")
        steps[name] = max(1, int(seconds / min(seconds_per_step(calls, 2) for _ in range(3))))

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, calls in contenders.items():
            times[name].append(seconds_per_step(calls, steps[name]))
    for request in requests:
        request.Free()
    return {name: statistics.median(each) / case.operations * 1e6 for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("calls", nargs="*", metavar="CALL", help=", ".join(CASES))
    parser.add_argument(
        "--bytes", nargs="+", type=int, default=[8**n for n in range(1, 9)] + [2**26]
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.01, help="for one contender's turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.calls) - set(CASES):
        parser.error(f"unknown calls: {', '.join(unknown)}")
    if SIZE < 2:
        parser.error("start at least 2 ranks, with mpirun")

    report = print if RANK == 0 else lambda _: None
    report(f"{SIZE} ranks, mpi4py {mpi4py.__version__} on {MPI.get_vendor()}, microseconds")
    report(f"{'call':<20}{'bytes':>10}{'tutti':>11}{'mpi4py':>11}{'ratio':>7}  fastest form")
    with tutti.Communicator.from_environment() as comm:
        for call, size in itertools.product(arguments.calls or CASES, arguments.bytes):
            times = measure(CASES[call](comm, size // 4), arguments.rounds, arguments.seconds)
            own = times.pop("tutti")
            form = min(times, key=times.__getitem__)
            peer = times[form]
            report(f"{call:<20}{size:>10}{own:>11.2f}{peer:>11.2f}{peer / own:>7.2f}  {form}")


if __name__ == "__main__":
    main()
