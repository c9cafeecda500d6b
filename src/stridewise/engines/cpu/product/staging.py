"""Rows of pixels on their way into a product, through a formula and into scratch.

The formula is the step's prologue, or the conversion to the dtype that is multiplied. As a launch of its own it would
write the whole tensor out to memory, and read it back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise.codegen import Address, Fixed, Index, Int, Kernel, Pointer, Type
from stridewise.engines.arrays import TYPES, Array, broadcast_strides
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.epilogue import matrix_strides
from stridewise.engines.cpu.formulas import evaluate, is_heavy
from stridewise.engines.cpu.product import packing
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Fused, Pointwise
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known

_ALIASING_BYTES = 1024  # rows that lie a multiple of this apart meet in a few sets of L1


class Source(NamedTuple):
    start: Address
    sample: Int
    down: Int
    across: Int  # fixed: 1 or 0


class Stage(NamedTuple):
    sources: tuple[Source, ...]
    sample_rows: Int
    channels: Int


@dataclass(frozen=True)
class Staging:
    compute: Type
    types: tuple[Type, ...]  # of the formula's arguments
    formula: Formula
    lanes: int

    def run(self, k: Kernel, a: Stage, first: Index, stop: Index, rows: Pointer, stride: Index) -> None:
        """Rows `first` to `stop`, of which `rows` is the first's place."""
        count = a.sample_rows
        with k.loop(first // count, (stop - 1) // count + 1) as sample:
            top = sample * count
            with k.loop(k.max(first, top), k.min(stop, top + count)) as row:
                starts = [
                    source.start.cast(element) + sample * source.sample + (row - top) * source.down
                    for source, element in zip(a.sources, self.types, strict=True)
                ]
                with k.loop(0, a.channels, self.lanes) as start:
                    column = k.min(start, a.channels - self.lanes)
                    steps = (source.across for source in a.sources)
                    values = [(p + column * step).load(self.lanes, step) for p, step in zip(starts, steps, strict=True)]
                    (result,) = evaluate(k, self.formula, self.compute, values, self.lanes)
                    (rows + (row - first) * stride + column).store(result)


def formula_of(b: Builder, zero: Array | None, dtype: DType) -> tuple[Pointwise, list[Array]] | None:
    """What makes pixels of this dtype from the step's inputs, and which it reads; None if the first will do."""
    op, x = b.problem.op, b.inputs[0]
    if isinstance(op, Fused) and op.prologue:
        return replace(op.prologue, dtypes=(dtype,)), [x, *b.inputs[op.prologue_start :]]
    return None if x.dtype is dtype else packing.conversion(x, zero, dtype)


def row_stride(channels: int, dtype: DType) -> int:
    """In scratch."""
    line = 64 // dtype.size
    whole = math.ceil(channels / line) * line
    return whole + line * (whole * dtype.size % _ALIASING_BYTES == 0)


def _source(array: Array, shape: Sequence[int], channel: int) -> Source | None:
    outer, *strides = broadcast_strides(array, shape)
    found = matrix_strides(array.at(0, (1, *shape[1:]), (0, *strides)), (1, *shape[1:]), channel)
    if found is None or not known(found[1] <= 1):
        return None
    return Source(array.ref, loops.fixed_among(outer, (0,)), loops.fixed_among(found[0], (0,)), Fixed(found[1]))


def bind(b: Builder, op: Pointwise, arrays: Sequence[Array], channel: int) -> tuple[Staging, Stage] | None:
    """If the channels of every array are adjacent, and the rows of one sample evenly spaced."""
    shape, compute = arrays[0].shape, TYPES[op.compute]
    if channel == 0:
        return None
    sources = [source for array in arrays if (source := _source(array, shape, channel))]
    if len(sources) < len(arrays):
        return None
    lanes = loops.fitting_lanes(shape[channel], b.target.lanes(compute) * (1 + is_heavy(op.formula)))
    staging = Staging(compute, tuple(array.type for array in arrays), op.formula, lanes)
    return staging, Stage(tuple(sources), math.prod(shape[1:]) // shape[channel], shape[channel])
