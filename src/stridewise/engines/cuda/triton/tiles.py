"""The part of a tensor that one program works on: a block whose two axes each run over some of its dimensions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stridewise.engines.arrays import Array, broadcast_strides, ceil_div
from stridewise.engines.cuda.triton import maths
from stridewise.engines.cuda.triton.language import Kernel, Var, all_of
from stridewise.ir.ops import Pointwise
from stridewise.ir.types import DType, Shape

TILE = 1024  # elements: four warps, and for each thread one 16-byte vector of halves
# The widest tile whose rows all read one vector. Triton gives a load of one element for each thread, or more, a layout
# of its own, and then converts it through shared memory.
SHARED_ROW = 64


def block_for(extent: int, limit: int) -> int:
    """The power of two that covers `extent`, up to `limit`."""
    return min(1 << (extent - 1).bit_length(), limit)


@dataclass(frozen=True)
class Span:
    """Dimensions of `shape`, outermost first, counted through as one and cut into blocks along an axis."""

    shape: Shape
    dims: tuple[int, ...]
    axis: int
    block: int

    @property
    def extent(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)

    @property
    def blocks(self) -> int:
        return ceil_div(self.extent, self.block)

    def place(self, k: Kernel, number: Any, limit: Var | int | None = None) -> Placed:
        """Block `number`. With no `limit` for the mask, it is one of `blocks`."""
        flat = number * self.block + k.lanes(self.block, self.axis)
        if limit is None and self.extent % self.block:
            limit = self.extent
        return Placed(self, flat, None if limit is None else flat < limit)


@dataclass(frozen=True)
class Placed:
    """One block of a span."""

    span: Span
    flat: Var
    mask: Var | None

    def offset(self, strides: Sequence[int]) -> Any:
        """The sum of coordinate × stride. Neighbours that the strides run through evenly need no division."""
        shape, dims = self.span.shape, [dim for dim in self.span.dims if self.span.shape[dim] > 1]
        total: Any = 0
        inner = 1
        while dims:
            dim = dims.pop()
            size, stride = shape[dim], strides[dim]
            while dims and strides[dims[-1]] == stride * size:
                size *= shape[dims.pop()]
            if stride:
                position = self.flat // inner
                total = total + (position % size if dims else position) * stride
            inner *= size
        return total


@dataclass(frozen=True)
class Tile:
    """Blocks of two spans. `elsewhere` replaces the coordinates of some dimensions, and holds only where `valid`."""

    k: Kernel
    parts: tuple[Placed, Placed]
    elsewhere: Mapping[int, Any] = field(default_factory=dict)
    valid: Var | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = sorted((part.span for part in self.parts), key=lambda span: span.axis)
        return rows.block, columns.block

    @property
    def mask(self) -> Var | None:
        return all_of(*(part.mask for part in self.parts), self.valid)

    def coordinate(self, dim: int) -> Var:
        (part,) = (part for part in self.parts if dim in part.span.dims)
        found = part.offset([int(other == dim) for other in range(len(part.span.shape))])
        return found if isinstance(found, Var) else self.k.full(0, self.k.index)

    def moved(self, elsewhere: Mapping[int, Any], valid: Var | None = None) -> Tile:
        return replace(self, elsewhere={**self.elsewhere, **elsewhere}, valid=all_of(self.valid, valid))

    def _locate(self, array: Array) -> tuple[Any, Var | None]:
        """An array that is broadcast along an axis is read once for the whole axis, and needs no mask along it."""
        strides = broadcast_strides(array, self.parts[0].span.shape)
        moved = [position * strides[dim] for dim, position in self.elsewhere.items() if strides[dim]]
        offsets = [part.offset([0 if d in self.elsewhere else s for d, s in enumerate(strides)]) for part in self.parts]
        used = (part.mask for part, offset in zip(self.parts, offsets, strict=True) if isinstance(offset, Var))
        return sum([*moved, *offsets]), self.mask if moved else all_of(*used)

    def load(self, array: Array, compute: DType, shift: Any = 0) -> Var:
        """The array's elements, or those `shift` further on in memory; outside the mask, anything."""
        offset, mask = self._locate(array)
        return maths.widened(self.k.load(array, offset + shift, mask), array.dtype, compute)

    def load_padded(self, array: Array, compute: DType) -> Var:
        """The array's elements; outside the mask, zeros."""
        return maths.widened(self.k.load(array, self._locate(array)[0], self.mask), array.dtype, compute)

    def store(self, array: Array, value: Var, compute: DType) -> None:
        offset, mask = self._locate(array)
        self.k.store(array, offset, maths.narrowed(value, compute, array.dtype), mask)

    def evaluate(self, op: Pointwise, inputs: Sequence[Array | Var]) -> list[Var]:
        """A formula of arrays, and of values that are already of its type."""
        values = [x if isinstance(x, Var) else self.load(x, op.compute) for x in inputs]
        return maths.evaluate(self.k, op.formula, op.compute, values)

    def apply(self, op: Pointwise, inputs: Sequence[Array | Var], outputs: Sequence[Array]) -> None:
        for output, value in zip(outputs, self.evaluate(op, inputs), strict=True):
            self.store(output, value, op.compute)


def cover(k: Kernel, shape: Shape, rows: Sequence[int], columns: Sequence[int], width: int = TILE) -> tuple[Tile, int]:
    """This program's tile of `shape`, at most `width` columns wide, and the number of programs."""
    extent = math.prod(shape[dim] for dim in columns)
    divisor = min(extent & -extent, width)
    across = Span(shape, tuple(columns), 1, divisor if rows and divisor >= 32 else block_for(extent, width))
    down = Span(shape, tuple(rows), 0, block_for(math.prod(shape[dim] for dim in rows), TILE // across.block))
    if down.extent == 1:
        return Tile(k, (down.place(k, 0), across.place(k, k.program, k.bound(extent)))), across.blocks
    first = down.place(k, k.program // across.blocks, k.bound(down.extent))
    return Tile(k, (first, across.place(k, k.program % across.blocks))), down.blocks * across.blocks


def cover_channels(k: Kernel, shape: Shape, channels_inner: bool) -> tuple[Tile, int]:
    """`cover` for [batch, channels, *space], with the columns along whichever lies densely in memory."""
    space = range(2, len(shape))
    return cover(k, shape, (0, *space), (1,), SHARED_ROW) if channels_inner else cover(k, shape, (0, 1), space, 256)
