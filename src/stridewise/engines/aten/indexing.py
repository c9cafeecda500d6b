"""What gathering and scattering mean, in torch's own operations."""

from collections.abc import Sequence

import torch

from stridewise.engines.aten.reference import Tensors, reference
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.errors import IndexRangeError
from stridewise.ir.ops import Gather, Scatter
from stridewise.ir.ops.reduce import neutral
from stridewise.ir.ops.scans import RunningSum

Tensor = torch.Tensor


def _positions(table: Sequence[int], indices: Tensors, wraps: bool, rank: int) -> tuple[Tensor, ...]:
    """Indices for the table's own dimensions and the next `rank`. A GPU checks them itself, as in eager."""
    positions = []
    for index, size in zip(indices, table, strict=False):
        if index.is_cpu and index.numel() and not -size * wraps <= index.min() <= index.max() < size:
            raise IndexRangeError(f"index out of range in self: an index lies outside a table of {size} entries")
        checked = index if wraps or index.is_cpu else index.masked_fill(index < 0, size)
        positions.append(checked.long().reshape(index.shape[:rank]))
    for dim, size in enumerate(table[len(indices) :][:rank]):
        positions.append(torch.arange(size, device=indices[0].device).view(size, *[1] * (rank - dim - 1)))
    return tuple(positions)


def _varying_rank(indices: Tensors) -> int:
    """The dimensions after these are copied as whole rows."""
    return max((dim + 1 for index in indices for dim, size in enumerate(index.shape) if size != 1), default=0)


@reference.register
def _gather(op: Gather, table: Tensor, *indices: Tensor) -> Tensors:
    return [table[_positions(table.shape, indices, op.wraps, _varying_rank(indices))]]


@reference.register
def _scatter(op: Scatter, y: Tensor, *indices: Tensor) -> Tensors:
    wide = y.to(torch.promote_types(y.dtype, torch.float32)) if y.is_floating_point() else y
    positions = [x.expand(y.shape) for x in _positions(op.shape, indices, op.wraps, y.ndim)]
    if op.how == "sum":
        return [wide.new_zeros(op.shape).index_put_(tuple(positions), wide, accumulate=True).to(y.dtype)]
    table = wide.new_full(op.shape, neutral(op.how, FROM_TORCH[wide.dtype]))
    places = torch.arange(table.numel(), device=y.device).view(op.shape)[tuple(positions)]
    table.view(-1).scatter_reduce_(0, places.flatten(), wide.flatten(), op.how if op.how == "prod" else f"a{op.how}")
    return [table.to(y.dtype)]


@reference.register
def _running_sum(op: RunningSum, x: Tensor) -> Tensors:
    return [x.cumsum(op.dim, dtype=x.dtype)]
