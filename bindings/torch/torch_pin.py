"""Gives scikit-build-core the wheel's dependency: the minor version of torch it is built for."""

import subprocess
import sys
from typing import Any


def dynamic_metadata(field: str, settings: Any = None, project: Any = None) -> list[str]:
    # -E ignores the environment variables through which pip's build isolation hides torch.
    code = "from importlib.metadata import version; print(version('torch'))"
    found = subprocess.run([sys.executable, "-E", "-c", code], capture_output=True, text=True)
    if found.returncode != 0:
        return ["torch"]  # An sdist needs no torch, and for a wheel CMakeLists.txt says what to do.
    major, minor = found.stdout.split(".")[:2]
    return [f"torch=={major}.{minor}.*"]
