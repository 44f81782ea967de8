"""tutti's performance targets and headlines, and the ratios that results give for them."""

from dataclasses import dataclass

from .ratios import Json, Ratio, mean_of, ratio, size_name, timing
from .runs import KIB, MIB


@dataclass
class Target:
    """A speedup to reach: of `subject` over `baseline`, at the worst size or as a `mean`."""

    case: str
    runs: str  # With spaces. Each size counts in the run where the subject does worst.
    goal: float
    baseline: str = "best"
    subject: str = "tutti"
    min_bytes: int = 0
    max_bytes: int = 1 << 40
    mean: bool = False
    baseline_run: str | None = None  # Set if `baseline` was timed in another run.
    collective: str | None = None  # Set if the runs have others, which do not count.


LARGE = 256 * MIB
COPY = "against the copy bound"
IN_PLACE = "host other-mpi oneccl"
OUT_OF_PLACE = "host-out-of-place other-mpi-out-of-place oneccl-out-of-place"
TARGETS = {
    "host memory": [
        Target("worst size", IN_PLACE, 1),
        Target("mean", IN_PLACE, 2, mean=True),
        Target("out of place, worst size", OUT_OF_PLACE, 1),
        Target("out of place, mean", OUT_OF_PLACE, 2, mean=True),
        Target("a batch of 64 buffers", "host-others", 1, collective="allreduce_batch"),
    ],
    "host memory, registered": [Target("from 256 KiB", "host-registered", 3, min_bytes=256 * KIB)],
    "TCP": [Target("worst size", "tcp", 1), Target("from 25 MiB", "tcp", 1.5, min_bytes=25 * MIB)],
    "TCP, one thread a rank": [Target("worst size", "tcp-one-thread", 1)],
    "GPU threads in graphs": [
        Target(
            "up to 1 MiB, against NCCL with any memory", "graphs", 1.2, "best", "ordinary", 0, MIB
        ),
        Target("above 1 MiB", "graphs", 1.25, "nccl", "ordinary", MIB + 1),
        Target("above 1 MiB, registered", "graphs", 1.25, min_bytes=MIB + 1),
    ],
    "without peer access": [
        Target("worst size", "pinned", 1),
        Target("at 1 KiB", "pinned", 1.8, max_bytes=KIB),
        Target("mean", "pinned", 1.5, mean=True),
    ],
    "GPU threads, registered": [
        Target("worst size", "threads", 1.5),
        Target(COPY, "threads", 0.9, "copy", min_bytes=LARGE),
    ],
    "GPU threads": [
        Target("up to 1 MiB", "threads", 1.5, "nccl", subject="ordinary", max_bytes=MIB),
        Target("above 1 MiB", "threads", 1, "nccl", subject="ordinary", min_bytes=MIB + 1),
        Target("above 1 MiB, 16 blocks per rank", "few-blocks", 1),
        Target("a batch of 64 buffers", "gpu-others", 1, collective="allreduce_batch"),
        Target("misaligned, against aligned", "misaligned", 0.8, "tutti", baseline_run="aligned"),
    ],
    "a graph against call by call": [
        Target("staged", "staged-graphs", 1, "tutti", baseline_run="staged-threads"),
        Target(
            "shared GPU", "shared-gpu-graphs", 1, "ordinary", "ordinary", baseline_run="shared-gpu"
        ),
    ],
    "the nccl route": [Target("from 1 MiB, against NCCL", "nccl-route", 0.97, min_bytes=MIB)],
    "calls for models": [
        Target("fused norm, against NCCL and a norm kernel", "norm-4096 norm-8192", 1.3),
        Target("dynamic counts, against NCCL and a synchronisation", "dynamic", 2),
        Target("int8 without peer access, against exact", "int8", 1.6, "plain"),
    ],
    "a process on each GPU": [Target("worst size", "processes", 1)],
    "shared GPU, registered": [
        Target("worst size", "shared-gpu", 10),
        Target(COPY, "shared-gpu", 0.9, "copy", min_bytes=LARGE),
    ],
    "shared GPU": [
        Target("worst size", "shared-gpu", 1, subject="ordinary"),
        Target("at 25 MiB", "shared-gpu", 5, "best", "ordinary", 25 * MIB, 25 * MIB),
    ],
    "staged over TCP": [
        Target("from 25 MiB", "staged", 1.5, min_bytes=25 * MIB),
        Target("against tutti on host memory", "staged", 1 / 1.15, "tutti", baseline_run="tcp"),
    ],
    "local buffers": [Target(f"{COPY}, worst type", "buffers", 0.95, "copy", min_bytes=LARGE)],
    "DDP step": [Target("against no_sync, worst model", "ddp", 1 / 1.3, "no_sync")],
    "other collectives, host": [Target("lowest mean", "host-others", 1, mean=True)],
    "other collectives, GPU": [Target("lowest mean", "gpu-others", 1, mean=True)],
}


# Each has the same kind of memory on both sides.
HEADLINES = [
    Target("processes, host memory, in place", IN_PLACE, 1),
    Target("processes, host memory, out of place", OUT_OF_PLACE, 1),
    Target("processes, TCP", "tcp", 1),
    Target("processes, TCP, one thread a rank", "tcp-one-thread", 1),
    Target("GPU threads", "threads", 1, "nccl", "ordinary"),
    Target("GPU threads, registered", "threads", 1),
    Target("GPU threads in graphs", "graphs", 1, "nccl", "ordinary"),
    Target("GPU threads in graphs, registered", "graphs", 1),
    Target("GPU threads in graphs, without peer access", "pinned", 1),
    Target("a process on each GPU", "processes", 1),
    Target("processes on one GPU", "shared-gpu", 1, subject="ordinary"),
    Target("processes, GPU memory, TCP", "staged", 1),
    Target("DDP step", "ddp", 1),
]


def rows_of(runs: list[Json], name: str | None, ranks: int) -> list[Json]:
    chosen = (run for run in runs if (run["name"], run["ranks"]) == (name, ranks))
    return [row for run in chosen for row in run.get("report", {}).get("rows", [])]


def label(row: Json, rows: list[Json]) -> str:
    """What tells `row` from its run's other rows of the same collective."""
    if model := row.get("model"):
        return str(model)
    if any(other.get("type") != row.get("type") for other in rows):
        return str(row["type"])
    return size_name(row["bytes"])


def find_ratios(target: Target, runs: list[Json], ranks: int) -> dict[str, list[Ratio]]:
    """For each collective, a ratio for each size, type or model."""
    elsewhere = rows_of(runs, target.baseline_run, ranks)
    worst: dict[str, dict[str, Ratio]] = {}
    for name in target.runs.split():
        rows = rows_of(runs, name, ranks)
        sources = {label(row, rows): row for row in elsewhere}
        for row in rows:
            where = label(row, rows)
            source = sources.get(where) if target.baseline_run else row
            if source is None or not target.min_bytes <= row["bytes"] <= target.max_bytes:
                continue
            found = ratio(timing(source, target.baseline), timing(row, target.subject), where)
            if found and target.collective in (None, row["collective"]):
                known = worst.setdefault(row["collective"], {})
                known[where] = min(found, known.get(where, found))
    return {collective: list(known.values()) for collective, known in worst.items()}


def measure(target: Target, runs: list[Json], ranks: int) -> Ratio | None:
    by_collective = find_ratios(target, runs, ranks)
    if not target.mean:
        return min((each for ratios in by_collective.values() for each in ratios), default=None)
    means = {name: mean_of(ratios) for name, ratios in by_collective.items()}
    for name, mean in means.items():
        mean.where = name if len(means) > 1 else ""
    return min(means.values(), default=None)
