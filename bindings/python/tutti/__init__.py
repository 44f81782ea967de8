"""Collective communication for arrays in host or GPU memory.

    with tutti.Communicator.from_environment() as comm:
        comm.allreduce(array, op="avg")

An array is any C-contiguous object with DLPack or the buffer protocol.
"""

from typing import Final

from tutti._config import Config
from tutti._counters import Counters
from tutti._errors import Error, ErrorCode
from tutti._native import (  # type: ignore[import-not-found, unused-ignore]  # Its stub is built.
    Communicator,
    RegisteredMemory,
    Work,
)

__all__ = [
    "ANY_SOURCE",
    "Communicator",
    "Config",
    "Counters",
    "Error",
    "ErrorCode",
    "RegisteredMemory",
    "Work",
]

ANY_SOURCE: Final = -1
"""As the peer of a receive into host memory: whoever sends first."""

# Tracebacks and pickles then show the public names.
for _class in (Config, Counters, Error, ErrorCode):
    _class.__module__ = __name__
