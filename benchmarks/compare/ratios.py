"""Ratios of times, from the reports that the benchmarks write."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

Json = dict[str, Any]
LIBRARIES = ("mpi", "gloo", "nccl")


@dataclass(order=True)
class Ratio:
    """Of the medians, and the least and the most that any two batches give."""

    value: float
    least: float
    most: float
    where: str = ""


def timing(row: Json, who: str) -> Json | None:
    """`who` is "tutti", "best" for the fastest other library, or a name from --compare."""
    found: Json | None
    if who == "tutti":
        found = row["in_place"] or row["out_of_place"]
    elif who == "best":
        peers = filter(None, (row["peers"].get(name) for name in LIBRARIES))
        found = min(peers, key=lambda peer: peer["time_us"], default=None)
    else:
        found = row["peers"].get(who)
    return found


def ratio(over: Json | None, under: Json | None, where: str = "") -> Ratio | None:
    if over is None or under is None:
        return None
    return Ratio(
        over["time_us"] / under["time_us"],
        over["least_us"] / under["most_us"],
        over["most_us"] / under["least_us"],
        where,
    )


def mean_of(ratios: list[Ratio]) -> Ratio:
    return Ratio(
        geometric_mean(each.value for each in ratios),
        geometric_mean(each.least for each in ratios),
        geometric_mean(each.most for each in ratios),
    )


def size_name(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"
