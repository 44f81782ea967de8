"""Runs the comparison. The exit status is 1 if a run failed, and 2 for a bad flag."""

import argparse
import json
import math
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
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmg])i?)?b?", text.strip().lower())
    shifts = {None: 0, "k": 10, "m": 20, "g": 30}
    if not match or (number := int(float(match[1]) * (1 << shifts[match[2]]))) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no size, such as 4096, 64K or 1.5G")
    return number


def words(text: str) -> list[str]:
    return re.split(r"[,\s]+", text.strip())


def counts(text: str) -> list[int]:
    if not all(word.isdecimal() and 2 <= int(word) <= 128 for word in words(text)):
        raise argparse.ArgumentTypeError("give whole numbers from 2 to 128, as in 2,4")
    return sorted({int(word) for word in words(text)})


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give seconds above zero, as in 600")
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/compare", description=purpose)
    add = parser.add_argument
    add("--bench", default="tutti-bench", help="the tutti-bench to run, if not the one just built")
    add("--out", type=Path, default=Path("comparison"), help="a new folder (default: comparison)")
    add("--ranks", type=counts, help="rank counts (default: 2,4,8 and the number of GPUs)")
    add("--largest", type=size, default=GIB, help="no run goes above this size, as in 64M")
    add("--only", type=words, metavar="RUNS", help="only these runs, as in host,tcp")
    add("--list", action="store_true", help="instead, print each run's name and command")
    add("--timeout", type=seconds, default=600, help="seconds for each run (default: 600)")
    add(
        "--other-mpi",
        nargs=2,
        metavar=("MPIRUN", "BENCH"),
        help="also time a second MPI: its launcher, and a tutti-bench that was built with it",
    )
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
        parser.error(
            f"--only: this machine has no run {unknown[0]!r}, but {', '.join(names)}. "
            "The others need a GPU, or --other-mpi"
        )
    runs = [run for run in runs if run.name in (flags.only or names)]
    if gpus and not flags.only and not shutil.which("torchrun"):
        print("Without ddp, which needs tutti-torch, torchvision and transformers")
        runs = [run for run in runs if run.name != "ddp"]
    if flags.list:
        print("\n".join(f"{run.name}: {run}" for run in runs))
        return 0

    file = flags.out / "results.json"
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        file.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"{error}. Give another folder with --out")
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
