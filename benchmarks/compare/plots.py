"""Time and bus bandwidth by size."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from .ratios import Json, size_name, timing

TITLES = {
    "host": "Processes, host memory",
    "tcp": "Processes, TCP",
    "threads": "Threads, GPU memory",
    "graphs": "Threads, GPU memory, in graphs",
    "processes": "A process on each GPU",
    "shared-gpu": "Processes on one GPU",
}
PEERS = {
    "mpi": ("MPI", "C1"),
    "gloo": ("Gloo", "C3"),
    "nccl": ("NCCL", "C2"),
    "nccl-registered": ("NCCL, registered", "C4"),
}
# Timed in runs of their own, and drawn with "host": the peer, label and colour of each.
ELSEWHERE = {"other-mpi": ("mpi", "second MPI", "C5"), "oneccl": ("oneccl", "oneCCL", "C6")}


def curves_of(run: Json, reports: dict[str, Json]) -> Iterator[tuple[Json, str, str, str]]:
    """The report, contender, label and colour of each curve."""
    lines = {"tutti": ("tutti", "C0")} | PEERS
    if run["report"]["registered"]:
        lines = {"ordinary": lines["tutti"]} | lines | {"tutti": ("tutti, registered", "C9")}
    for who, (label, color) in lines.items():
        yield run["report"], who, label, color
    for name, (who, label, color) in ELSEWHERE.items():
        if run["name"] == "host" and name in reports:
            yield reports[name], who, label, color


def plot(all_runs: list[Json], path: Path) -> None:
    """A column for each run that has a title."""
    reports = {run["name"]: run["report"] for run in all_runs}
    runs = [run for run in all_runs if run["name"] in TITLES]
    figure = Figure(figsize=(4.2 * len(runs), 6), layout="constrained")
    for run, column in zip(runs, figure.subplots(2, len(runs), squeeze=False).T, strict=True):
        for axes, key in zip(column, ("time_us", "busbw_gb_s"), strict=True):
            for report, who, label, color in curves_of(run, reports):
                points = {r["bytes"]: t[key] for r in report["rows"] if (t := timing(r, who))}
                if points:
                    axes.plot(list(points), list(points.values()), ".-", label=label, color=color)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: size_name(int(size)))
            axes.xaxis.get_major_locator().set_params(numticks=5)
            axes.grid(alpha=0.3)
        column[0].set(title=f"{TITLES[run['name']]}, {run['ranks']} ranks", yscale="log")
        column[0].set_ylabel("allreduce time, µs")
        column[1].legend()
        column[1].set(ylabel="bus bandwidth, GB/s", ylim=0)
    figure.savefig(path, dpi=80)


def plot_all(results: Json, directory: Path) -> None:
    runs = [run for run in results["runs"] if "report" in run]
    for ranks in {run["ranks"] for run in runs if run["name"] in TITLES}:
        plot([run for run in runs if run["ranks"] == ranks], directory / f"{ranks}-ranks.png")
