"""examples/elastic_ddp.py under mpirun: rank 0 is killed, and a replacement joins."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "elastic_ddp.py"
STEPS = 40


def loss_of_one_process():
    example, device = runpy.run_path(str(EXAMPLE)), torch.device("cpu")
    state = example["make_state"](device)
    for step in range(STEPS):
        x, y = example["make_batch"](step, device)
        state.optimizer.zero_grad()
        (state.model(x) - y).square().mean().backward()
        state.optimizer.step()
    x, y = example["make_batch"](0, device)
    return (state.model(x) - y).square().mean().item()


def test_it_survives_a_death_and_takes_a_replacement(tmp_path):
    version = subprocess.check_output(["mpirun", "--version"], text=True)
    if "Open MPI) 4" not in version and "OpenRTE) 4" not in version:
        pytest.skip("it needs Open MPI 4's --enable-recovery")
    log, store = tmp_path / "log", tmp_path / "store"
    trainer = [sys.executable, EXAMPLE, store, f"--steps={STEPS}", "--pause=0.05"]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--enable-recovery", "-np", "3"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]
    deadline = time.monotonic() + 240

    def wait_until(find):
        while not (found := find()):
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)
        return found

    def pids_in(size):
        return dict(re.findall(rf"rank (\d) of {size} pid (\d+)", log.read_text()))

    with contextlib.ExitStack() as stack:

        def start(command):
            process = subprocess.Popen(
                ["timeout", "-k5", "240", *command],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=stack.enter_context(log.open("a")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        job = start([*mpirun, *trainer])
        wait_until(lambda: len(pids_in(3)) == 3)
        first = pids_in(3)
        os.kill(int(first["0"]), signal.SIGKILL)
        wait_until(lambda: len(pids_in(2)) == 2)
        assert pids_in(2) == {"0": first["1"], "1": first["2"]}

        # Hold the job, or it would be over before the replacement has imported torch. Its rank 0
        # might be stopped with the store locked.
        os.kill(int(first["2"]), signal.SIGSTOP)
        try:
            replacement = start([*trainer, "--join"])
            wait_until(lambda: b"waiting1" in store.read_bytes())
        finally:
            os.kill(int(first["2"]), signal.SIGCONT)
        assert replacement.wait() == 0, log.read_text()
        job.wait()

    last = pids_in(3)
    assert [last["0"], last["1"]] == [first["1"], first["2"]] and last["2"] not in first.values()
    losses = [float(loss) for loss in re.findall(r"final loss (\S+)", log.read_text())]
    assert losses == [pytest.approx(loss_of_one_process(), rel=1e-3)] * 3, log.read_text()
