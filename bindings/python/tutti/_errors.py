"""The exception that tutti raises, and its codes."""

import enum
from collections.abc import Iterable


class ErrorCode(str, enum.Enum):
    """The kind of an error. Each member equals its name, as in `error.code == "peer_lost"`."""

    invalid_argument = "invalid_argument"
    """Refused before anything was sent or written."""
    mismatch = "mismatch"
    """The ranks did not make the same call."""
    peer_lost = "peer_lost"
    """A rank died, or its connection broke."""
    timeout = "timeout"
    """A rank did not arrive in time."""
    aborted = "aborted"
    """Some rank called `abort()`, or was interrupted in a call."""
    system = "system"
    """The operating system refused something."""
    cuda = "cuda"
    """CUDA, or a library on top of it, reported an error."""
    unsupported = "unsupported"
    """A valid request that this build or layout cannot serve."""

    def __str__(self) -> str:
        return self.name


class Error(RuntimeError):
    """A call was refused, or the communicator has failed.

    After any code but `invalid_argument` and `unsupported`, every later call raises the same error.
    """

    code: ErrorCode
    ranks: list[int]
    """The ranks at fault, ascending. Empty when the error blames none."""
    job_ranks: list[int]
    """The ranks at fault by their numbers at connect, with any outside this communicator."""

    def __init__(
        self, code: str, message: str, ranks: Iterable[int] = (), job_ranks: Iterable[int] = ()
    ) -> None:
        super().__init__(message)
        self.code = ErrorCode(code)
        self.ranks = list(ranks)
        self.job_ranks = list(job_ranks)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, str(self)), vars(self)
