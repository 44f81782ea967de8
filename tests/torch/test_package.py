"""What the installed package declares, against what it was built for."""

import importlib.metadata
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import tutti_torch

LIBRARY = next(Path(tutti_torch.__file__).parent.glob("libtutti.so*"))
HAS_KERNELS = ".nv_fatbin" in subprocess.check_output(["readelf", "-SW", LIBRARY], text=True)


@pytest.fixture
def start_group():
    yield lambda: dist.init_process_group("tutti", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()


def test_it_requires_this_minor_version_of_torch():
    major, minor = torch.__version__.split(".")[:2]
    assert importlib.metadata.requires("tutti-torch") == [f"torch=={major}.{minor}.*"]


def test_it_registers_cuda_only_with_kernels():
    assert dist.Backend.backend_capability["tutti"] == (["cpu", "cuda"] if HAS_KERNELS else ["cpu"])


def test_a_cpu_build_warns_beside_a_gpu(monkeypatch, start_group):
    monkeypatch.setattr(tutti_torch, "_devices", lambda: ["cpu"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="built without CUDA.*CUDA_HOME"):
        start_group()


@pytest.mark.skipif(HAS_KERNELS, reason="this build has CUDA")
def test_a_cpu_build_refuses_other_tensors(start_group):
    start_group()
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    with pytest.raises(dist.DistBackendError, match="built without CUDA"):
        backend.allreduce([torch.ones(3, device="meta")])
