import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def forks(tmp_path):
    """Runs a script of jobs, each of which has its own watchdog, and returns its output."""

    def run(script, device):
        result = subprocess.run(
            ["timeout", "-k5", "600", sys.executable, Path(__file__).parent / script, device],
            cwd=tmp_path,
            # The usual check for a GPU would leave CUDA unusable in the forks.
            env=os.environ | QUIET | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run


@pytest.fixture
def torchrun(tmp_path):
    """Runs a script beside the tests, from an empty folder, and returns its output."""

    def run(ranks, script, *arguments, status=0, **variables):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        result = subprocess.run(
            ["timeout", "-k5", "400", *launcher, Path(__file__).parent / script, *arguments],
            cwd=tmp_path,
            env=os.environ | QUIET | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    return run
