"""The settings of a communicator."""

import dataclasses
import os

from tutti._types import Duration


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Settings to connect with. A field left None takes its TUTTI_ variable, or else the default.

    Times are seconds or a `timedelta`. docs/settings.md lists the values.
    """

    timeout: Duration | None = None
    """The longest wait for another rank."""
    silence: Duration | None = None
    """How long a host or link may drop all packets before it counts as lost."""
    reproducible: bool | None = None
    """Whether every route gives the same bits."""
    transport: str | None = None
    route: str | None = None
    algorithm: str | None = None
    interface: str | None = None
    """Network interfaces, with commas."""
    ports: str | None = None
    """Where to listen, as in "50000-50100"."""
    secret: str | None = dataclasses.field(default=None, repr=False)
    tls: bool | None = None
    log: str | None = None
    trace: str | os.PathLike[str] | None = None
    """A file for a trace of all calls."""
    tuning: str | os.PathLike[str] | None = None
    """The file of a tuning table."""
    max_blocks: int | None = None
    """The most thread blocks that one of tutti's kernels may use."""
    max_scratch_bytes: int | None = None
    """The most device memory that the communicator may take on one GPU."""
