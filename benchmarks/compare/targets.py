"""tutti's performance targets, and the tables that compare results with them."""

from collections.abc import Iterator
from dataclasses import dataclass

from .ratios import Json, Ratio, mean_of, ratio, size_name, timing
from .runs import KIB, MIB


@dataclass
class Target:
    """A speedup to reach: of `subject` over `baseline`, at the worst size or as a `mean`."""

    case: str
    run: str
    goal: float
    baseline: str = "best"
    subject: str = "tutti"
    min_bytes: int = 0
    max_bytes: int = 1 << 40
    mean: bool = False
    baseline_run: str | None = None  # Set if `baseline` was timed in another run.


LARGE = 256 * MIB
COPY = "against the copy bound"
TARGETS = {
    "host memory": [
        Target("worst size", "host", 1),
        Target("mean", "host", 2, mean=True),
        Target("against the other MPI, worst size", "other-mpi", 1),
        Target("against the other MPI, mean", "other-mpi", 1, mean=True),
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


def rows_of(runs: list[Json], name: str, ranks: int) -> list[Json]:
    chosen = (run for run in runs if (run["name"], run["ranks"]) == (name, ranks))
    return [row for run in chosen for row in run.get("report", {}).get("rows", [])]


def measure(target: Target, runs: list[Json], ranks: int) -> Ratio | None:
    elsewhere = {row["bytes"]: row for row in rows_of(runs, target.baseline_run or "", ranks)}
    by_collective: dict[str, list[Ratio]] = {}
    for row in rows_of(runs, target.run, ranks):
        source = elsewhere.get(row["bytes"]) if target.baseline_run else row
        if source is None or not target.min_bytes <= row["bytes"] <= target.max_bytes:
            continue
        where = row.get("model") or (row["type"] if target.run == "buffers" else "")
        found = ratio(timing(source, target.baseline), timing(row, target.subject))
        if found:
            found.where = where or size_name(row["bytes"])
            by_collective.setdefault(row["collective"], []).append(found)
    if not target.mean:
        return min((each for ratios in by_collective.values() for each in ratios), default=None)
    means = {name: mean_of(ratios) for name, ratios in by_collective.items()}
    for name, mean in means.items():
        mean.where = name if len(means) > 1 else ""
    return min(means.values(), default=None)


def cell(found: Ratio | None, goal: float) -> str:
    if found is None:
        return ""
    value = f"{found.value:.2f}" if found.value >= goal else f"**{found.value:.2f}**"
    return f"{value} ({found.least:.2f}–{found.most:.2f}) {found.where}".strip()


def table(header: list[str], lines: list[list[str]]) -> Iterator[str]:
    for line in (header, ["---"] * len(header), *lines):
        yield "| " + " | ".join(line) + " |"
    yield ""


def summary(results: Json) -> Iterator[str]:
    yield "Speed over the fastest peer's, unless the row names another. Misses are bold.\n"
    named = {target.run for targets in TARGETS.values() for target in targets}
    counts = sorted({run["ranks"] for run in results["runs"] if run["name"] in named})
    lines = []
    for setup, targets in TARGETS.items():
        for target in targets:
            cells = [cell(measure(target, results["runs"], n), target.goal) for n in counts]
            if any(cells):
                lines.append([setup, target.case, f"{target.goal:.2g}", *cells])
    yield from table(["setup", "case", "target", *(f"{n} ranks" for n in counts)], lines)
    for run in results["runs"]:
        if "error" in run:
            yield f"- {run['name']} with {run['ranks']} ranks failed: its output is below."


def details(run: Json) -> Iterator[str]:
    yield f"## {run['name']}, {run['ranks']} ranks\n\n    {run['command']}\n"
    if "error" in run:
        yield from (f"    {line}" for line in [*run["error"].splitlines(), ""])
        return
    report = run["report"]
    yield ", ".join(filter(None, [report["machine"], *report["libraries"]])) + "\n"
    names = ["tutti", *report["rows"][0]["peers"]]

    def time(found: Json | None) -> str:
        if found is None:
            return ""
        tail = f" / {found['most_us']:,.2f}" if report.get("one_by_one") else ""
        return f"{found['time_us']:,.2f}{tail}"

    lines = [
        [row.get("model") or row["collective"], row["type"], size_name(row["bytes"])]
        + [time(timing(row, name)) for name in names]
        + [cell(ratio(timing(row, "best"), timing(row, "tutti")), 1)]
        for row in report["rows"]
    ]
    yield from table(["", "type", "size", *(f"{name}, µs" for name in names), "speedup"], lines)
