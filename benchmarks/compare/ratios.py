"""Ratios of times, from the reports that the benchmarks write."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

Json = dict[str, Any]
LIBRARIES = ("mpi", "oneccl", "gloo", "nccl", "nccl-registered")


@dataclass(order=True)
class Ratio:
    """A ratio of median times, with the lowest and highest ratio of any two batches."""

    value: float
    least: float
    most: float
    where: str = ""  # The size, type, model or collective that gave the ratio.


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


def ratio(baseline: Json | None, subject: Json | None, where: str = "") -> Ratio | None:
    """The speedup of `subject` over `baseline`."""
    if baseline is None or subject is None:
        return None
    return Ratio(
        baseline["time_us"] / subject["time_us"],
        baseline["least_us"] / subject["most_us"],
        baseline["most_us"] / subject["least_us"],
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
