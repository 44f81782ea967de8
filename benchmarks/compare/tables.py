"""The results of a comparison, as Markdown."""

from collections.abc import Iterator

from .ratios import Json, Ratio, mean_of, ratio, size_name, timing
from .targets import HEADLINES, TARGETS, find_ratios, measure

MAX_SPREAD = 10


def cell(found: Ratio | None, goal: float) -> str:
    if found is None:
        return ""
    value = f"{found.value:.2f}" if found.value >= goal else f"**{found.value:.2f}**"
    return f"{value} ({found.least:.2f}–{found.most:.2f}) {found.where}".strip()


def table(header: list[str], lines: list[list[str]]) -> Iterator[str]:
    if not lines:
        return
    for line in (header, ["---"] * len(header), *lines):
        yield "| " + " | ".join(line) + " |"
    yield ""


def headlines(runs: list[Json], counts: list[int]) -> Iterator[str]:
    lines = []
    for headline in HEADLINES:
        ratios = [
            each
            for ranks in counts
            for found in find_ratios(headline, runs, ranks).values()
            for each in found
        ]
        if ratios:
            span = f"{min(ratios).value:.2f} to {max(ratios).value:.2f}"
            lines.append([headline.case, span, f"{mean_of(ratios).value:.2f}"])
    yield from table(["allreduce", "over all sizes and rank counts", "mean"], lines)


def is_unsteady(report: Json) -> bool:
    timings = (timing(row, who) for row in report["rows"] for who in ("tutti", "best"))
    return any(one and one["most_us"] > MAX_SPREAD * one["least_us"] for one in timings)


def summary(results: Json) -> Iterator[str]:
    yield "Speed over the fastest peer's, unless the row names another. Misses are bold.\n"
    named = {name for targets in TARGETS.values() for one in targets for name in one.runs.split()}
    counts = sorted({run["ranks"] for run in results["runs"] if run["name"] in named})
    yield from headlines(results["runs"], counts)
    lines = []
    for setup, targets in TARGETS.items():
        for target in targets:
            cells = [cell(measure(target, results["runs"], n), target.goal) for n in counts]
            if any(cells):
                lines.append([setup, target.case, f"{target.goal:.3g}", *cells])
    yield from table(["setup", "case", "target", *(f"{n} ranks" for n in counts)], lines)
    for run in results["runs"]:
        if "error" in run:
            yield f"- {run['name']} with {run['ranks']} ranks failed: tables.md has its output."
        elif not run["report"].get("one_by_one") and is_unsteady(run["report"]):
            yield (
                f"- In {run['name']} with {run['ranks']} ranks, one batch took over {MAX_SPREAD} "
                "times as long as another. Were the cores busy, or too few?"
            )


def details(run: Json) -> Iterator[str]:
    yield f"## {run['name']}, {run['ranks']} ranks\n\n    {run['command']}\n"
    if "error" in run:
        yield from (f"    {line}" for line in [*run["error"].splitlines(), ""])
        return
    report = run["report"]
    yield ", ".join(filter(None, [report["machine"], *report["libraries"]])) + "\n"
    if report.get("one_by_one"):
        yield "Times are the median / the 99th percentile.\n"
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
