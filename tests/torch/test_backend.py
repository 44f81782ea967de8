import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_calls(torchrun, device):
    assert torchrun(3, "calls.py", device).count(" passed") == 9


def test_trainers(torchrun, device):
    assert torchrun(4, "trainers.py", device).count(" passed") == 5


def test_failures(torchrun, device):
    assert torchrun(3, "failures.py", device).count(" passed") == 6


def test_a_failure_during_replays_is_raised(torchrun):
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    assert " passed" in torchrun(2, "replays.py", "cuda", TUTTI_ROUTE="peer")


def test_import_loads_no_extension():
    code = "import sys, torch; print(torch.distributed.Backend.TUTTI, *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert words[0] == "tutti" and "tutti_torch._native" not in words


def test_the_nccl_backend_trains_on_libtutti_nccl(torchrun):
    library = os.environ.get("LIBTUTTI_NCCL")
    if not torch.cuda.is_available() or not library:
        pytest.skip("it needs a GPU, and the path of libtutti-nccl.so in LIBTUTTI_NCCL")
    output = torchrun(4, "trainers.py", "cuda", "nccl", LD_PRELOAD=library)
    assert output.count(" passed") == 5


def test_a_quick_part_of_pytorchs_suite():
    names = ["all_gather_coalesced_simple", "send_recv_any_source", "DistributedDataParallelCPU"]
    suite = Path(__file__).with_name("suite.py")
    tests = [f"{suite}::TestBackend::test_{name}" for name in names]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], capture_output=True, text=True, timeout=600
    )
    assert "3 passed" in result.stdout, result.stdout
