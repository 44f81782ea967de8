"""Runs the comparison. The exit status is 1 if a run failed, and 2 for a bad flag."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import __doc__ as purpose
from .plots import plot_all
from .ratios import Json
from .runs import GIB, Matrix, OtherMpi, Run
from .tables import details, summary

VERSION = 1


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+) *(?:([kmg])i?)?b?", text.strip().lower())
    if not match or int(match[1]) == 0:
        raise ValueError(text)
    return int(match[1]) << {None: 0, "k": 10, "m": 20, "g": 30}[match[2]]


def counts(text: str) -> list[int]:
    numbers = sorted({int(word) for word in text.split(",")})
    if not 2 <= numbers[0] <= numbers[-1] <= 128:
        raise argparse.ArgumentTypeError("each must be from 2 to 128")
    return numbers


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/compare", description=purpose)
    add = parser.add_argument
    add("--bench", default="tutti-bench", help="the program")
    add("--out", type=Path, default=Path("comparison"), help="a directory without results")
    add("--ranks", type=counts, help="with commas (default: 2, 4, 8 and the number of GPUs)")
    add("--largest", type=size, default=GIB, help="leave out larger sizes, as in 64M")
    add("--only", type=lambda text: re.split(r"[,\s]+", text.strip()), help="runs, with commas")
    add("--timeout", type=float, default=600, help="for each run, in seconds")
    add("--other-mpi", nargs=2, metavar=("MPIRUN", "BENCH"), help="and a tutti-bench built with it")
    return parser


def describe(bench: str) -> Json:
    machine: Json = json.loads(subprocess.check_output([bench, "--describe"]))
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return machine | {"cpu": model[1] if model else "", "cores": len(os.sched_getaffinity(0))}


def execute(run: Run, timeout: float) -> Json:
    result: Json = {"name": run.name, "ranks": run.ranks, "command": str(run)}
    with tempfile.NamedTemporaryFile("r") as report:
        # timeout(1) sends SIGTERM before SIGKILL, which lets a launcher end its ranks.
        limit = ["timeout", "--foreground", "--verbose", "-k", "5", str(timeout)]
        done = subprocess.run(
            [*limit, *run.command, "--json", report.name],
            env=os.environ | run.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if done.returncode != 0:
            return result | {"error": f"{done.stdout[-4000:]}exit status {done.returncode}"}
        return result | {"report": json.load(report)}


def write_tables_and_plots(results: Json, directory: Path) -> None:
    machine = results["machine"]
    hardware = [f"{machine['cores']} cores of {machine['cpu']}", *machine["gpus"]]
    head = [", ".join(hardware) + "\n", *summary(results)]
    print("\n" + "\n".join(head))
    tail = [line for run in results["runs"] for line in details(run)]
    (directory / "tables.md").write_text("\n".join(["# Comparison\n", *head, "", *tail]))
    plot_all(results, directory)
    print(f"The results, tables and plots are in {directory.resolve()}")


def main() -> int:
    parser = make_parser()
    flags = parser.parse_args()
    try:
        machine = describe(flags.bench)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.error(f"--bench: {error}")
    other_mpi = None
    if flags.other_mpi:
        launcher, bench = flags.other_mpi
        try:
            other_mpi = OtherMpi(launcher, bench, describe(bench)["peers"])
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            parser.error(f"--other-mpi: {error}")
    gpus = len(machine["gpus"])
    ranks = flags.ranks or sorted({2, 4, 8, max(2, gpus)})
    peers, cores = machine["peers"], machine["cores"]
    runs = list(Matrix(flags.bench, peers, ranks, cores, gpus, flags.largest, other_mpi).runs())
    names = dict.fromkeys(run.name for run in runs)
    if unknown := [name for name in flags.only or [] if name not in names]:
        parser.error(f"--only: this machine has no run {unknown[0]!r}, but {', '.join(names)}")
    runs = [run for run in runs if run.name in (flags.only or names)]
    if gpus and not flags.only and not shutil.which("torchrun"):
        print("Without ddp, which needs tutti-torch, torchvision and transformers")
        runs = [run for run in runs if run.name != "ddp"]

    file = flags.out / "results.json"
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        file.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"--out: {error}")
    results: Json = {"version": VERSION, "machine": machine, "runs": []}
    print(f"Peers in this build: {', '.join(peers) or 'none'}. GPUs: {gpus}.")
    try:
        for number, run in enumerate(runs, 1):
            print(f"[{number}/{len(runs)}] {run.name}, {run.ranks} ranks: ", end="", flush=True)
            start = time.monotonic()
            results["runs"].append(result := execute(run, flags.timeout))
            file.write_text(json.dumps(results))
            print(f"{time.monotonic() - start:.0f} s" + (", FAILED" if "error" in result else ""))
    except KeyboardInterrupt:
        print("interrupted")
    write_tables_and_plots(results, flags.out)
    return int(sum("report" in run for run in results["runs"]) < len(runs))


if __name__ == "__main__":
    sys.exit(main())
