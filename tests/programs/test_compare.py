"""benchmarks/compare, with the tutti-bench that is on PATH."""

import json
import os
import subprocess
import sys

import pytest
from compare import plots, runs, tables, targets


def compare(directory, *flags):
    return subprocess.run(
        [sys.executable, "-m", "compare", *flags],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_writes_results_tables_and_plots_and_keeps_them(tmp_path):
    flags = ["--ranks", "3", "--largest", "1 KiB", "--only", "host, tcp", "--out", "my results"]
    done = compare(tmp_path, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[2/2] tcp, 3 ranks" in done.stdout and "| TCP |" in done.stdout
    out = tmp_path / "my results"
    text = (out / "results.json").read_text()
    assert [row["bytes"] for row in json.loads(text)["runs"][0]["report"]["rows"]] == [8, 64, 512]
    assert "-np 3 tutti-bench allreduce" in (out / "tables.md").read_text()
    assert (out / "3-ranks.png").read_bytes().startswith(b"\x89PNG")

    again = compare(tmp_path, *flags)
    assert again.returncode == 2 and "another folder with --out" in again.stderr
    assert (out / "results.json").read_text() == text


def test_a_failed_run_is_reported_and_the_others_go_on(tmp_path):
    flags = ["--ranks", "2", "--largest", "8", "--only", "other-mpi,tcp"]
    done = compare(tmp_path, *flags, "--other-mpi", "no-such-mpirun", "tutti-bench")
    assert done.returncode == 1 and "other-mpi with 2 ranks failed" in done.stdout
    tables = (tmp_path / "comparison" / "tables.md").read_text()
    assert "no-such-mpirun" in tables and "| TCP |" in tables


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--only", "hots"], "no run 'hots'"),
        (["--ranks", "1"], "from 2"),
        (["--largest", "big"], "big"),
        (["--timeout", "-1"], "above zero"),
        (["--only", "oneccl"], "need a GPU, or --other-mpi"),
        (["--bench", "./none"], "--bench"),
        (["--other-mpi", "mpirun", "./none"], "--other-mpi"),
    ],
)
def test_refuses_bad_flags(tmp_path, flags, words):
    done = compare(tmp_path, *flags)
    assert done.returncode == 2 and words in done.stderr
    assert not list(tmp_path.iterdir())


def test_lists_runs_with_flags_as_people_type_them(tmp_path):
    done = compare(tmp_path, "--list", "--ranks", "3 2", "--largest", "1.5K", "--only", "tcp")
    lines = done.stdout.splitlines()
    assert len(lines) == 2 and not list(tmp_path.iterdir())
    assert lines[1].startswith("tcp: ") and "-np 3" in lines[1] and "--sizes 32,1024" in lines[1]


def test_every_target_has_runs_and_the_gpu_runs_have_valid_flags():
    other = runs.OtherMpi("mpirun", "other-bench", ["mpi", "oneccl"])
    peers = ["mpi", "gloo", "nccl", "nccl-registered"]
    every = list(runs.Matrix("tutti-bench", peers, [2], 2, 2, runs.GIB, other).runs())
    for target in sum(targets.TARGETS.values(), targets.HEADLINES):
        wanted = {*target.runs.split(), target.baseline_run} - {None}
        assert wanted <= {run.name for run in every}
    on_gpus = [run for run in every if "cuda" in run.command and run.command[0] == "tutti-bench"]
    assert len(on_gpus) > 10
    for run in on_gpus:
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TUTTI_INTERFACE": "lo"}
        done = subprocess.run(run.command, env=variables, capture_output=True, timeout=60)
        assert done.returncode == 1, (run, done.stderr)  # A bad flag would give 2.


def timing(time):
    return {"time_us": time, "least_us": time / 2, "most_us": time * 2}


def row(size, ours, kind="f32", **peers):
    peers = {name: timing(time) for name, time in peers.items()}
    what = {"collective": "allreduce", "type": kind, "bytes": size}
    return what | {"in_place": timing(ours), "peers": peers}


def summary_of(**rows):
    results = [{"name": name, "ranks": 2, "report": {"rows": its}} for name, its in rows.items()]
    return list(tables.summary({"runs": results}))


def test_ratios_are_over_the_fastest_library_at_each_size():
    lines = summary_of(host=[row(8, 1, mpi=32, gloo=100, copy=0.1), row(2048, 10, mpi=40, gloo=5)])
    assert "| host memory | worst size | 1 | **0.50** (0.12–2.00) 2 KiB |" in lines
    assert "| host memory | mean | 2 | 4.00 (1.00–16.00) |" in lines


def test_unsteady_times_get_a_warning():
    steady, unsteady = row(8, 1, mpi=2), row(8, 1, mpi=2)
    unsteady["peers"]["mpi"]["most_us"] = 500
    warnings = [line for line in summary_of(host=[steady], tcp=[unsteady]) if "busy" in line]
    assert len(warnings) == 1 and "In tcp with 2 ranks" in warnings[0]


def test_the_host_plot_has_the_peers_of_other_runs():
    reports = {name: {"registered": False, "name": name} for name in ("host", "oneccl", "tcp")}
    for name, expected in (("host", {"host", "oneccl"}), ("tcp", {"tcp"})):
        curves = plots.curves_of({"name": name, "report": reports[name]}, reports)
        assert {report["name"] for report, *_ in curves} == expected


def test_a_faster_peer_in_another_run_counts_by_that_runs_ratio():
    lines = summary_of(
        host=[row(8, 1, mpi=9), row(2048, 10, mpi=40)],
        oneccl=[row(8, 2, oneccl=2), row(2048, 1, oneccl=30)],
    )
    assert "| processes, host memory, in place | 1.00 to 4.00 | 2.00 |" in lines


def test_a_baseline_in_another_run_is_matched_by_type():
    lines = summary_of(
        aligned=[row(8, 3, "bf16"), row(8, 10, "f32")],
        misaligned=[row(8, 4, "bf16"), row(8, 10, "f32")],
    )
    assert any(
        line.endswith("against aligned | 0.8 | **0.75** (0.19–3.00) bf16 |") for line in lines
    )
