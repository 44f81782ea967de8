"""Runs the ranks of a test, as threads or as processes, and gives them data."""

import concurrent.futures
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tutti

LIMIT = 90  # Seconds for any one wait.
CHECKOUT = Path(__file__).parents[2]
GPUS = len(re.findall(r"^GPU \d", subprocess.getoutput("nvidia-smi -L"), re.MULTILINE))


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def on_threads(size, body, **settings):
    """Runs `body(comm)` on a thread for each rank. They can only meet if the GIL is released."""
    config = tutti.Config(**{"timeout": LIMIT / 3} | settings)
    invitation = tutti.Communicator.invite(config)

    def run(rank):
        with tutti.Communicator.connect(rank, size, invitation, config) as comm:
            return body(comm)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    # One rank's own failure explains the others' loss of it.
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, tutti.Error))
    return [future.result() for future in futures]


class Job:
    def __init__(self, folder, size, function, arguments, preludes, variables):
        """`preludes` has a line of code for each rank to run first."""
        folder.mkdir()
        self.folder = folder
        code = f"import {function.__module__} as test; test.{function.__name__}(*{arguments!r})"
        paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "OPENBLAS_NUM_THREADS": "1",
            "TUTTI_SIZE": str(size),
            "TUTTI_RENDEZVOUS": f"file://{folder}",
        }
        self.processes = []
        for rank, prelude in enumerate(preludes or [""] * size):
            with open(folder / f"output-{rank}", "w") as output:
                process = subprocess.Popen(
                    [sys.executable, "-u", "-X", "dev", "-c", f"{prelude}\n{code}"],
                    cwd=folder,
                    env=environment | {"TUTTI_RANK": str(rank)} | variables,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            self.processes.append(process)

    def output(self, rank):
        return (self.folder / f"output-{rank}").read_text()

    def outputs(self):
        return [self.output(rank) for rank in range(len(self.processes))]

    def finish(self, *statuses):
        """Checks the exit statuses, which are 0 unless given, and returns the outputs."""
        expected = list(statuses or [0] * len(self.processes))
        deadline = time.monotonic() + LIMIT
        while (found := [process.poll() for process in self.processes]) != expected:
            may_yet = all(
                one in (None, status) for one, status in zip(found, expected, strict=True)
            )
            if is_late := time.monotonic() > deadline:
                self.kill(signal.SIGABRT)  # Each rank then prints where it is.
            assert may_yet and not is_late, "\n".join([str(found), *self.outputs()])
            time.sleep(0.01)
        return self.outputs()

    def kill(self, number=signal.SIGKILL):
        for process in self.processes:
            process.send_signal(number)
        for process in self.processes:
            process.wait()


def wait_until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def post(name):
    """Tells the other processes of the job something, without tutti."""
    Path(f"posted-{name}").touch()


def await_post(name):
    wait_until(Path(f"posted-{name}").exists)


def data(rank, count, call=0, dtype=np.float32):
    """Whole numbers from 0 to 4, whose sums over a few ranks are exact in every type."""
    random = np.random.default_rng([rank, call])
    values = random.integers(0, 5, count)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.integers(0, 5, count)
    return values.astype(dtype)


def all_data(size, count, call=0, dtype=np.float32):
    return np.stack([data(rank, count, call, dtype) for rank in range(size)])


def same(found, expected):
    assert found.dtype == expected.dtype
    assert np.array_equal(found.ravel(), expected.ravel()), f"{found} is not {expected}"


@contextlib.contextmanager
def fails(code, match=None, ranks=None):
    with pytest.raises(tutti.Error, match=match) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert ranks is None or caught.value.ranks == ranks, caught.value


def refused(match):
    return fails("invalid_argument", match)
