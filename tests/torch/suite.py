"""PyTorch's own suite for backends: BACKEND=tutti WORLD_SIZE=3 pytest tests/torch/suite.py."""

import functools
import multiprocessing
import os
import tempfile

import torch.distributed as dist
from torch.testing._internal.common_distributed import DistTestCases

os.environ.setdefault("BACKEND", "tutti")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.setdefault("TEMP_DIR", tempfile.mkdtemp())
for feature in ("cuda", "ddp", "gpu", "plugin", "subgroup"):
    DistTestCases.backend_feature[feature].add(dist.Backend.TUTTI)

from torch.testing._internal.distributed import distributed_test as theirs  # noqa: E402

# Importing takes longer than most tests, so the ranks are forks of one process that has done it.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([theirs.__name__])


def run_rank(variables, target, *args, **kwargs):
    os.environ.update(variables)  # Each test has its own.
    target(*args, **kwargs)


def make_process(target, **rest):
    return context.Process(target=functools.partial(run_rank, dict(os.environ), target), **rest)


class TestBackend(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(make_process)
