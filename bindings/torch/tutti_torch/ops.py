"""The calls that torch.distributed lacks, as operators that torch.compile can trace.

Each is ordered on the current stream, like a collective without `async_op`. `group` is a process
group on tutti, and None is the default one.
"""

import contextlib
import functools
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import _resolve_process_group

from tutti_torch import _extension
from tutti_torch.errors import Error
from tutti_torch.groups import _backend_of

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_rms_norm",
    "alltoallv_dynamic",
    "broadcast",
    "reduce_scatter",
]

Compression = Literal["none", "bf16", "int8"]
Op = Literal["sum", "avg"]
Group: TypeAlias = dist.ProcessGroup | None


def allreduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, group: Group = None
) -> Tensor:
    """Adds the ranks' sum of `x` to `residual` in place, and returns the RMS norm of that.

    Rows lie along the last dimension. It is for inference, and has no gradient.
    """
    return torch.ops.tutti.allreduce_rms_norm(x, residual, weight, epsilon, _name_of(group))


def alltoallv_dynamic(
    x: Tensor, counts: Tensor, capacity: int, group: Group = None
) -> tuple[Tensor, Tensor]:
    """Sends the first `counts[0]` rows of `x` to rank 0, the next `counts[1]` to rank 1, and so on.

    `counts` is an int64 tensor on the device of `x`, and is never read by the host. The gradient
    goes back the same way.

    Returns:
        `capacity` rows, of which those that came are first, in rank order, and the rest are zero;
        and how many came from each rank.
    """
    out, out_counts = torch.ops.tutti.alltoallv_dynamic(x, counts, capacity, _name_of(group))
    return out, out_counts


def allreduce(x: Tensor, compression: Compression, op: Op = "sum", group: Group = None) -> None:
    """Reduces `x` over all ranks in place, compressed on slow links."""
    torch.ops.tutti.allreduce(x, compression, op, _name_of(group))


def reduce_scatter(
    x: Tensor, compression: Compression, op: Op = "sum", group: Group = None
) -> Tensor:
    """Reduces `x`, compressed on slow links, and returns this rank's share of the rows."""
    return torch.ops.tutti.reduce_scatter(x, compression, op, _name_of(group))


def allgather(x: Tensor, compression: Compression, group: Group = None) -> Tensor:
    """Returns the rows of every rank's `x` in rank order, compressed on slow links."""
    return torch.ops.tutti.allgather(x, compression, _name_of(group))


def broadcast(x: Tensor, compression: Compression, root: int, group: Group = None) -> None:
    """Copies `x` from the group's rank `root`, compressed on slow links and so on the root."""
    torch.ops.tutti.broadcast(x, compression, root, _name_of(group))


# An operator cannot take a process group, so it takes the group's name.
def _name_of(group: Group) -> str:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("tutti: there is no process group, or this rank is not a member of it")
    name: str = group.group_name
    return name


class _RefusalError(ValueError):
    """A bad argument that the library has not seen."""


def _backend(name: str) -> Any:
    return _backend_of(_resolve_process_group(name))


def _choose(argument: str, word: str, choices: dict[str, Any]) -> Any:
    if word not in choices:
        raise _RefusalError(f"tutti: {argument} is {word!r}; give one of {', '.join(choices)}")
    return choices[word]


def _format(compression: str) -> Any:
    return _choose("compression", compression, _extension().Compression.__members__)


def _reduce_op(op: str) -> Any:
    return dist.ReduceOp(_choose("op", op, {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG}))


def _rows_of(x: Tensor) -> Any:
    if x.dim() == 0:
        raise _RefusalError("tutti: the tensor has no dimension, and so no rows")
    return x.shape[0]


# Each `_*_output` makes an operator's result from the shapes alone, as tracing needs.


def _no_output(*_arguments: Any) -> None:
    return None


def _norm_output(x: Tensor, residual: Tensor, weight: Tensor, _epsilon: float, _: str) -> Tensor:
    if residual.shape != x.shape or weight.shape != x.shape[-1:]:
        raise _RefusalError(
            f"tutti: x is {list(x.shape)}, so residual must be the same and weight one row, but "
            f"they are {list(residual.shape)} and {list(weight.shape)}"
        )
    return x.new_empty(x.shape)


def _dynamic_output(x: Tensor, counts: Tensor, capacity: int, _: str) -> tuple[Tensor, Tensor]:
    _rows_of(x)
    if isinstance(capacity, int) and capacity < 0:
        raise _RefusalError(f"tutti: capacity is {capacity}")
    return x.new_zeros((capacity, *x.shape[1:])), counts.new_empty(counts.shape)


def _scattered_output(x: Tensor, _compression: str, _op: str, group: str) -> Tensor:
    ranks = _resolve_process_group(group).size()
    if _rows_of(x) % ranks != 0:
        raise _RefusalError(f"tutti: x has {x.shape[0]} rows, which {ranks} ranks cannot share")
    return x.new_empty((x.shape[0] // ranks, *x.shape[1:]))


def _gathered_output(x: Tensor, _compression: str, group: str) -> Tensor:
    return x.new_empty((_rows_of(x) * _resolve_process_group(group).size(), *x.shape[1:]))


def _allreduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, group: str
) -> Tensor:
    out = _norm_output(x, residual, weight, epsilon, group)
    _backend(group)._allreduce_rms_norm(x, residual, weight, out, epsilon).wait()
    return out


def _alltoallv_dynamic(
    x: Tensor, counts: Tensor, capacity: int, group: str
) -> tuple[Tensor, Tensor]:
    out, out_counts = _dynamic_output(x, counts, capacity, group)
    _backend(group)._alltoallv_dynamic(x, out, counts, out_counts).wait()
    return out, out_counts


def _allreduce(x: Tensor, compression: str, op: str, group: str) -> None:
    _backend(group)._compressed_allreduce(x, _reduce_op(op), _format(compression), False).wait()


def _reduce_scatter(x: Tensor, compression: str, op: str, group: str) -> Tensor:
    out = _scattered_output(x, compression, op, group)
    call = _backend(group)._compressed_reduce_scatter
    call(x, out, [], _reduce_op(op), _format(compression), False).wait()
    return out


def _allgather(x: Tensor, compression: str, group: str) -> Tensor:
    out = _gathered_output(x, compression, group)
    _backend(group)._compressed_allgather(x, out, [], _format(compression), False).wait()
    return out


def _broadcast(x: Tensor, compression: str, root: int, group: str) -> None:
    _backend(group)._compressed_broadcast(x, root, _format(compression)).wait()


def _save_for_dynamic(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rows, ctx.group = inputs[0].shape[0], inputs[3]
    ctx.save_for_backward(output[1])


def _dynamic_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
    (received,) = ctx.saved_tensors
    back, _ = torch.ops.tutti.alltoallv_dynamic(gradient, received, ctx.rows, ctx.group)
    return back, None, None, None


def _numbered(function: Any) -> Any:
    """A refused call takes a number too, or this rank's next would pair with the others' last."""

    @functools.wraps(function)
    def call(x: Tensor, *arguments: Any) -> Any:
        try:
            return function(x, *arguments)
        except _RefusalError as refusal:
            with contextlib.suppress(Error):  # The library refuses, and numbers, this root.
                _broadcast(x.new_empty(0), "none", -1, arguments[-1])
            raise ValueError(*refusal.args) from None

    return call


def _keeping_order(output: Any) -> Any:
    """Turns off, once a call is traced, the pass in which Inductor sorts calls by their sizes.

    An effect does not hold it back from calls in place, or in torch 2.11 from any.
    """

    @functools.wraps(output)
    def trace(*arguments: Any) -> Any:
        from torch._inductor import config

        config.reorder_for_peak_memory = False
        return output(*arguments)

    return trace


def _define(function: Any, output: Any, *mutated: str) -> Any:
    name = function.__name__.lstrip("_")
    operator = torch.library.custom_op("tutti::" + name, _numbered(function), mutates_args=mutated)
    operator.register_fake(_keeping_order(output))
    # The other ranks take part, so a compiler may neither drop a call nor move it past another.
    torch.fx.node.has_side_effect(getattr(torch.ops.tutti, name).default)
    operator.register_effect(EffectType.ORDERED)
    return operator


_define(_allreduce_rms_norm, _norm_output, "residual")
_define(_allreduce, _no_output, "x")
_define(_reduce_scatter, _scattered_output)
_define(_allgather, _gathered_output)
_define(_broadcast, _no_output, "x")
_define(_alltoallv_dynamic, _dynamic_output).register_autograd(
    _dynamic_backward, setup_context=_save_for_dynamic
)
