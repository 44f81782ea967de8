import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Beside a GPU, PyTorch's PowerSGD hook fails on CPU tensors, and its suite wants a GPU a rank.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_calls(torchrun, device):
    assert torchrun(3, "calls.py", device).count(" passed") == 18


def test_trainers(torchrun, device):
    variables = NO_GPU if device == "cpu" else {}
    assert torchrun(4, "trainers.py", device, **variables).count(" passed") == 8


def test_failures(torchrun, device):
    assert torchrun(3, "failures.py", device).count(" passed") == 9


def test_operators(torchrun, device):
    assert torchrun(3, "operators.py", device, TUTTI_TRANSPORT="tcp").count(" passed") == 7


def test_the_mixture_of_experts_matches_one_process(torchrun):
    assert torchrun(3, "../../examples/mixture_of_experts.py").count("all results match") == 5


def test_the_fsdp_benchmark_finds_each_layers_three_collectives(torchrun):
    flags = ["--registered", "--width=16", "--tokens=2", "--steps=1"]
    assert "24 collectives" in torchrun(3, "../../benchmarks/fsdp.py", *flags)


def test_exits(forks):
    assert forks("exits.py", "cpu").count(" passed") == 6


def test_messages(forks):
    assert forks("messages.py", "cpu").count(" passed") == 6


@pytest.mark.parametrize(("script", "jobs"), [("observing.py", 8), ("recovery.py", 15)])
def test_jobs(forks, device, script, jobs):
    output = forks(script, device)
    assert output.count(" passed") + output.count(" skipped: this torch has no") == jobs


def test_no_rank_makes_a_context_on_another_gpu(torchrun):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    assert " passed" in torchrun(2, "contexts.py", "cuda")


def test_a_failure_during_replays_is_raised(torchrun):
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    assert " passed" in torchrun(2, "replays.py", "cuda", TUTTI_ROUTE="peer")


def test_import_loads_no_extension():
    code = "import sys, torch; print(torch.distributed.Backend.TUTTI, *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert words[0] == "tutti" and "tutti_torch._native" not in words


def test_the_backend_registers_without_autoload():
    code = (
        "import tutti_torch, torch.distributed as d;"
        "d.init_process_group('tutti', store=d.HashStore(), rank=0, world_size=1)"
    )
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", code], env=variables, timeout=120, check=True)


def test_the_nccl_backend_trains_on_libtutti_nccl(torchrun):
    library = os.environ.get("LIBTUTTI_NCCL")
    if not torch.cuda.is_available() or not library:
        pytest.skip("it needs a GPU, and the path of libtutti-nccl.so in LIBTUTTI_NCCL")
    names = [f"check_{name}" for name in ("ddp", "fsdp", "hsdp", "tensor_parallel", "pipeline")]
    alias = Path(library).with_name("tutti-nccl") / "libnccl.so.2"
    output = torchrun(4, "trainers.py", "cuda", "nccl", *names, LD_PRELOAD=str(alias))
    assert output.count(" passed") == 5


def test_a_quick_part_of_pytorchs_suite():
    names = ["all_gather_coalesced_simple", "send_recv_any_source", "DistributedDataParallelCPU"]
    names += ["sparse_all_reduce_sum", "all_to_all_single_unequal_split"]
    suite = Path(__file__).with_name("suite.py")
    tests = [f"{suite}::TestBackend::test_{name}" for name in names]
    command, variables = [sys.executable, "-m", "pytest", *tests], os.environ | NO_GPU
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert "5 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("route", ["auto", "peer", "pinned", "staged", "nccl"])
def test_a_compiled_decode_step(torchrun, route):
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    assert " passed" in torchrun(2, "decoding.py", "cuda", TUTTI_ROUTE=route)
