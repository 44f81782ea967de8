"""The statistics of a communicator."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Counters:
    """What one rank has done on one communicator."""

    calls: int
    """The number of collectives, sends and receives."""
    bytes: int
    """The total size of those calls, counting the larger of each call's input and output."""
    waited: list[float]
    """For each rank, the seconds that this one has waited for it."""
