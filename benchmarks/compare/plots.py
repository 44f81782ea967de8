"""Time and bus bandwidth by size."""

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


def plot(runs: list[Json], path: Path) -> None:
    """A column for each run."""
    figure = Figure(figsize=(4.2 * len(runs), 6), layout="constrained")
    for run, column in zip(runs, figure.subplots(2, len(runs), squeeze=False).T, strict=True):
        report = run["report"]
        lines = {"tutti": ("tutti", "C0")} | PEERS
        if report["registered"]:
            lines = {"ordinary": lines["tutti"]} | lines | {"tutti": ("tutti, registered", "C9")}
        for axes, key in zip(column, ("time_us", "busbw_gb_s"), strict=True):
            for who, (label, color) in lines.items():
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
    runs = [run for run in results["runs"] if run["name"] in TITLES and "report" in run]
    for ranks in {run["ranks"] for run in runs}:
        plot([run for run in runs if run["ranks"] == ranks], directory / f"{ranks}-ranks.png")
