"""Compressed gradients for DistributedDataParallel.

model.register_comm_hook(CompressionState("int8"), compression_hook)
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from tutti_torch.groups import _backend_of
from tutti_torch.ops import _format, _reduce_op

__all__ = ["CompressionState", "compression_hook"]

_BLOCK = 32  # The elements that share a scale.


@dataclass
class CompressionState:
    """The settings of `compression_hook` for one model, and what it has yet to send.

    Attributes:
        compression: What gradients become on slow links.
        group: The model's process group. None is the default one.
        error_feedback: Adds what rounding has lost to the next step's gradients, so that small ones
            are late and not lost. It takes 4 bytes for each parameter.
    """

    compression: Literal["bf16", "int8"]
    group: dist.ProcessGroup | None = None
    error_feedback: bool = True
    # By bucket: the identities of its parameters, and the error.
    _errors: dict[int, tuple[list[int], Tensor]] = field(
        default_factory=dict, init=False, repr=False
    )

    def __post_init__(self) -> None:
        if self.compression not in ("bf16", "int8"):
            raise ValueError(f"tutti: compression is {self.compression!r}; give bf16 or int8")

    def _error_of(self, bucket: dist.GradBucket) -> Tensor:
        """In whole blocks. It starts anew when DDP rebuilds its buckets, after the first step."""
        parameters = [id(parameter) for parameter in bucket.parameters()]
        known = self._errors.get(bucket.index())
        if known is None or known[0] != parameters:
            count = _whole_blocks(bucket.buffer().numel())
            known = parameters, bucket.buffer().new_zeros(count, dtype=torch.float32)
            self._errors[bucket.index()] = known
        return known[1]


def _whole_blocks(count: int) -> int:
    return -(-count // _BLOCK) * _BLOCK


def _rounded(values: Tensor, compression: str) -> Tensor:
    """Rounds float32 blocks as the library does, which can then send them without loss."""
    if compression == "bf16":
        return values.bfloat16().float()
    blocks = values.view(-1, _BLOCK)
    largest = blocks.abs().nan_to_num_(0, 0).amax(1, keepdim=True).view(torch.int32)
    # The least power of two that is at least a 126th of the largest magnitude.
    scales = ((((largest + 0x3FFFF) >> 23) - 6).clamp_(min=1) << 23).view(torch.float32)
    return (blocks / scales).round_().mul_(scales).view(-1)


def compression_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """Averages a bucket of gradients over the ranks, compressed on slow links."""
    backend, gradients = _backend_of(state.group), bucket.buffer()
    average, compression = _reduce_op("avg"), _format(state.compression)
    if not state.error_feedback:
        work = backend._compressed_allreduce(gradients, average, compression, True)
        return work.get_future().then(lambda done: done.value()[0])

    # The two roundings of an allreduce, as two calls, so that each one's error can be seen. An
    # error that is not finite is dropped: the result shows it, and the next step must not.
    count, rank, ranks = gradients.numel(), backend.rank(), backend.size()
    padded = state._error_of(bucket)
    error = padded[:count].add_(gradients)
    limit = torch.finfo(gradients.dtype).max  # Rounding must not make a finite gradient infinite.
    rounded = _rounded(padded, state.compression)[:count].clamp_(-limit, limit)
    gradients.copy_(torch.where(gradients.isinf(), gradients, rounded))
    error.sub_(gradients).nan_to_num_(0, 0, 0)

    each = _whole_blocks(-(-count // ranks))
    counts = [max(0, min(each, count - owner * each)) for owner in range(ranks)]
    own = slice(rank * each, rank * each + counts[rank])
    shard = gradients.new_empty(counts[rank])
    backend._compressed_reduce_scatter(gradients, shard, counts, average, compression, True)
    work = backend._compressed_allgather(shard, gradients, counts, compression, True)

    def keep_second_error(done: Any) -> Tensor:
        done.wait()
        if shard.is_cuda:
            shard.record_stream(torch.cuda.current_stream(shard.device))
        # Only the owner knows it, and its next gradients count for one in `ranks`.
        error[own].add_(shard.sub_(gradients[own]).nan_to_num_(0, 0, 0), alpha=ranks)
        return gradients

    return work.get_future().then(keep_second_error)
