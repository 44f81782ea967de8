"""Makes `init_process_group("tutti")` work. `import torch` loads this package by itself."""

from __future__ import annotations

import atexit
import functools
import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

__all__ = ["Counters", "Error", "counters", "shrink"]

# The backend that `shrink` has made, for its call of init_process_group.
_prepared: list[Any] = []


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
    atexit.register(extension.close_all)
    return extension


def _devices() -> list[str]:
    """The types of device that the library in this package was built for."""
    return Path(__file__).with_name("devices.txt").read_text().split()


def _has_gpu() -> bool:
    import torch

    # Unlike is_available(), counting leaves CUDA uninitialised, and so usable after a fork.
    return "cuda" in _devices() and bool(torch.cuda.device_count() > 0)


def _find_backend(group: Any) -> Any:
    """Returns tutti's backend in a process group, or None."""
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, _extension().Backend):
            return backend
    return None


def _create(group: Any, _options: Any) -> Any:
    import torch
    import torch.distributed as dist

    if _prepared:
        return _prepared.pop()
    if "cuda" not in _devices() and torch.cuda.is_available():
        warnings.warn(
            "tutti-torch was built without CUDA, so it takes only CPU tensors. Set CUDA_HOME to "
            "the CUDA Toolkit, and install it again with pip's --force-reinstall --no-deps "
            "--no-cache-dir.",
            stacklevel=1,
        )
    is_default = not dist.is_initialized()
    ranks = group.global_ranks_in_group
    backend = _extension().make_backend(
        group.store,
        group.group_rank,
        group.group_size,
        group.timeout,
        group.group_id,
        getattr(group, "group_desc", ""),
        ranks,
        is_default,
        _has_gpu(),
    )
    default = _find_backend(dist.group.WORLD) if ranks and not is_default else None
    if default is not None:
        backend._join(default)
    elif not getattr(group, "enable_reconfigure", False):
        backend._connect()
    return backend


def _register() -> None:
    """Runs inside `import torch`. An exception would break that, so the extension loads later."""
    import torch.distributed as dist

    if dist.is_available() and "TUTTI" not in dist.Backend._plugins:
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=_devices())


# These come last. Importing torch from here makes it call `_register`, which must exist by then.
import torch.distributed  # noqa: E402

if torch.distributed.is_available():
    from tutti_torch.errors import Error
    from tutti_torch.groups import Counters, counters, shrink

    _register()  # TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps torch from doing it.
