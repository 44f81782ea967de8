"""Makes `init_process_group("tutti")` work. `import torch` loads this package by itself."""

from __future__ import annotations

import atexit
import functools
import importlib
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

__all__: list[str] = []


@functools.cache
def _extension() -> ModuleType:
    import torch

    built_for = Path(__file__).with_name("torch_version.txt").read_text().strip()
    if torch.__version__.split(".")[:2] != built_for.split(".")[:2]:
        raise ImportError(
            f"tutti-torch was built for torch {built_for}, but this is torch {torch.__version__}. "
            "Install it again, with pip's --force-reinstall --no-deps --no-cache-dir."
        )
    extension = importlib.import_module("tutti_torch._native")
    # After an uncaught exception, the other ranks may never finish this one's calls.
    atexit.register(lambda: extension.close_all(hasattr(sys, "last_value")))
    return extension


def _devices() -> list[str]:
    """The types of device that the library in this package was built for."""
    return Path(__file__).with_name("devices.txt").read_text().split()


def _connect(group: Any, _options: Any) -> Any:
    import torch

    if "cuda" not in _devices() and torch.cuda.is_available():
        warnings.warn(
            "tutti-torch was built without CUDA, so it takes only CPU tensors. Set CUDA_HOME to "
            "the CUDA Toolkit, and install it again with pip's --force-reinstall --no-deps "
            "--no-cache-dir.",
            stacklevel=1,
        )
    return _extension().connect(
        group.store, group.group_rank, group.group_size, group.timeout, group.global_ranks_in_group
    )


def _register() -> None:
    """Runs inside `import torch`. An exception would break that, so the extension loads later."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("tutti", _connect, extended_api=True, devices=_devices())
