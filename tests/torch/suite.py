"""PyTorch's own suite for backends: BACKEND=tutti WORLD_SIZE=3 pytest tests/torch/suite.py.

For tutti, it also runs the tests that the suite keeps for gloo, MPI or NCCL by name.
"""

import functools
import multiprocessing
import os
import re
import tempfile

import torch
import torch.distributed as dist
from torch.testing._internal import common_utils
from torch.testing._internal.common_distributed import DistTestCases

os.environ.setdefault("BACKEND", "tutti")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.setdefault("TEMP_DIR", tempfile.mkdtemp())
for feature in ("cuda", "ddp", "gpu", "plugin", "subgroup"):
    DistTestCases.backend_feature[feature].add(dist.Backend.TUTTI)

OTHERS = "gloo|mpi|nccl" if torch.cuda.is_available() else "gloo|mpi"
BY_NAME = re.compile(rf"only ({OTHERS})\b|^({OTHERS}) (batch )?send|one of .*'({OTHERS})'", re.I)


def unless_by_name(skip):
    def decorator(*arguments):
        return (lambda test: test) if BY_NAME.search(arguments[-1]) else skip(*arguments)

    return decorator


if os.environ["BACKEND"] == "tutti":
    for name in ("skip_but_pass_in_sandcastle", "skip_but_pass_in_sandcastle_if"):
        setattr(common_utils, name, unless_by_name(getattr(common_utils, name)))

from torch.testing._internal.distributed import distributed_test as theirs  # noqa: E402

# Importing takes longer than most tests, so the ranks are forks of one process that has done it.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([__name__])
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
)


def run_rank(variables, target, *args, **kwargs):
    os.environ.update(variables)  # Each test has its own.
    target(*args, **kwargs)


def make_process(target, **rest):
    return context.Process(target=functools.partial(run_rank, dict(os.environ), target), **rest)


class TestBackend(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(make_process)
