"""The exception that the backend raises. Importing this module imports torch."""

from collections.abc import Sequence

import torch.distributed as dist


class Error(dist.DistBackendError):  # type: ignore[misc]
    """A failure or refusal in one of tutti's process groups.

    Attributes:
        code: The kind, such as "peer_lost", "timeout" or "mismatch".
        ranks: The ranks at fault, as global ranks. Empty if the error blames none.
        group_name: The `group_name` of the process group.
    """

    __module__ = "tutti_torch"

    def __init__(
        self, message: str, code: str = "", ranks: Sequence[int] = (), group_name: str = ""
    ) -> None:
        super().__init__(message)
        self.code = code
        self.ranks = list(ranks)
        self.group_name = group_name
