import faulthandler
import sys

import pytest

pytest.register_assert_rewrite("ranks")

import ranks  # noqa: E402
import tutti  # noqa: E402


@pytest.fixture(autouse=True)
def watchdog():
    faulthandler.dump_traceback_later(2 * ranks.LIMIT, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def alone(tmp_path):
    """A communicator of one rank."""
    with tutti.Communicator.connect(0, 1, f"file://{tmp_path}") as comm:
        yield comm


@pytest.fixture
def start(tmp_path):
    """`start(size, function)` runs `function()` in a process for each rank, in an empty folder."""
    jobs = []

    def start_job(size, function, *arguments, preludes=None, **variables):
        folder = tmp_path / str(len(jobs))
        jobs.append(ranks.Job(folder, size, function, arguments, preludes, variables))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill()
