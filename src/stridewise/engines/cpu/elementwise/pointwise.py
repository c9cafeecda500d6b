"""Pointwise chains over any strides, and so also copies, casts and transposes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, Array, Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.formulas import evaluate, is_heavy
from stridewise.engines.registry import register
from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.ops import Pointwise
from stridewise.ir.types import DType
from stridewise.layout import Layout
from stridewise.layout.symbolic import is_open, known, typical, when_large

# A plain copy of a narrow type moves its bits, and converts nothing.
_BITS = {DType.bfloat16: DType.int16, DType.float16: DType.int16, DType.int8: DType.int8, DType.uint8: DType.int8}
_UNIT_ELEMENTS = 128


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """A square of vectors whose side is a power of two, by swapping ever larger off-diagonal blocks."""
    rows, side, block = list(vectors), len(vectors), 1
    while block < side:
        for i in (i for i in range(side) if not i & block):
            upper, lower = rows[i], rows[i + block]
            rows[i] = upper.shuffle((side + j - block if j & block else j for j in range(side)), lower)
            rows[i + block] = upper.shuffle((side + j if j & block else j + block for j in range(side)), lower)
        block *= 2
    return rows


def _span(k: Kernel, part: Value, block: Value, extent: Index, step: int) -> tuple[Value, Value]:
    """A block too short for one step starts early instead; both writers of the overlap write the same."""
    return k.min(part * block, extent - step), k.min((part + 1) * block, extent)


class MapArguments(NamedTuple):
    nest: loops.Nest
    rows: Axis
    columns: Axis
    row_block: Int
    row_blocks: Int
    column_block: Int
    column_blocks: Int
    units: Int
    per_item: Int


@dataclass(frozen=True)
class Map:
    """A unit of work is a block of rows and columns, taken `height` by `lanes` at a time.

    Vectors lie along the columns, which the first result has innermost. With `height` > 1, inputs that are contiguous
    along the rows are transposed in registers: by squares or, if `narrow`, by interleaving all the few columns.
    """

    compute: Type
    lanes: int
    height: int
    narrow: bool
    types: tuple[Type, ...]  # of the inputs, then of the results
    formula: Formula

    def emit(self, k: Kernel) -> None:
        a = k.read(MapArguments)
        per_item = a.per_item
        down, across = list(a.rows.strides), list(a.columns.strides)
        with k.loop(k.item * per_item, k.min((k.item + 1) * per_item, a.units)) as unit:
            outer, row_part, column_part = k.unravel(unit, [a.row_blocks, a.column_blocks])
            origins = loops.outer_pointers(k, a.nest, self.types, outer)
            first_row, row_stop = _span(k, row_part, a.row_block, a.rows.size, self.height)
            first_column, column_stop = _span(k, column_part, a.column_block, a.columns.size, self.lanes)
            with k.loop(first_row, row_stop, self.height) as row:
                starts = loops.moved(origins, down, k.min(row, row_stop - self.height))
                if self.narrow:
                    self._interleave(k, starts, down, across)
                    return
                with k.loop(first_column, column_stop, self.lanes) as column:
                    self._square(k, loops.moved(starts, across, k.min(column, column_stop - self.lanes)), down, across)

    def _square(self, k: Kernel, pointers: Sequence[Pointer], down: Sequence[Index], across: Sequence[Index]) -> None:
        arity = self.formula.arity
        squares = {
            i: transposed([(pointers[i] + across[i] * j).load(self.height) for j in range(self.lanes)])
            for i in range(arity)
            if self.height > 1 and isinstance(across[i], Value) and isinstance(down[i], int) and down[i]
        }
        for line in range(self.height):
            at = loops.moved(pointers, down, line)
            values = [squares[i][line] if i in squares else at[i].load(self.lanes, across[i]) for i in range(arity)]
            for index, result in enumerate(evaluate(k, self.formula, self.compute, values, self.lanes), arity):
                at[index].store(result, across[index])

    def _interleave(
        self, k: Kernel, pointers: Sequence[Pointer], down: Sequence[Index], across: Sequence[Index]
    ) -> None:
        arity, columns = self.formula.arity, []
        for column in range(self.lanes):
            values = [(pointers[i] + across[i] * column).load(self.height, down[i]) for i in range(arity)]
            columns.append(evaluate(k, self.formula, self.compute, values, self.height))
        for pointer, result in zip(pointers[arity:], zip(*columns, strict=True), strict=True):
            pointer.store(k.interleave(result))


def _pairs(axes: Sequence[Axis], columns: Axis, arity: int) -> Axis | None:
    """The axis along which the results lie in pairs, if vectors of pairs can be parted and interleaved again."""
    if not axes or not known(columns.size == 2) or max(map(when_large, axes[-1].strides)) > 2 or axes[-1].size < 8:
        return None
    return axes[-1] if set(zip(axes[-1].strides[arity:], columns.strides[arity:], strict=True)) == {(2, 1)} else None


def _rows(axes: Sequence[Axis], columns: Axis) -> Axis | None:
    """The innermost axis that makes a unit of work worth finding, which takes divisions; or else the innermost."""
    width = typical(columns.size)
    whole_lines = width >= 16  # or skipping an axis would come back to the same lines
    worthy = (axis for axis in reversed(axes) if whole_lines and typical(axis.size) * width >= _UNIT_ELEMENTS)
    return next(worthy, axes[-1] if axes else None)


def add_map(b: Builder, op: Pointwise, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """outputs = op(inputs). No output may overlap an input."""
    b.in_cases(lambda: _add_map(b, op, inputs, outputs), outputs[0].shape)


def _add_map(b: Builder, op: Pointwise, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    if op.formula == IDENTITY and inputs[0].dtype is outputs[0].dtype and (bits := _BITS.get(inputs[0].dtype)):
        op = Pointwise(IDENTITY, (bits,), bits)
        inputs, outputs = [inputs[0]._replace(dtype=bits)], [outputs[0]._replace(dtype=bits)]
    arrays, shape, arity = [*inputs, *outputs], outputs[0].shape, len(inputs)
    axes = axes_of(arrays, shape, leader=arity)
    columns = axes.pop() if axes else Axis(1, (1,) * len(arrays))
    crossing = [index for index, stride in enumerate(columns.strides[:arity]) if when_large(stride) > 1]
    along = next((axis for axis in axes if any(known(axis.strides[index] == 1) for index in crossing)), None)
    paired = _pairs(axes, columns, arity) if along is None else None
    rows = along or paired or _rows(axes, columns) or Axis(1, (0,) * len(arrays))
    outer = [axis for axis in axes if axis is not rows]

    compute, heavy = TYPES[op.compute], is_heavy(op.formula)
    vector = b.target.lanes(compute)
    side = min(vector, 8)
    transposes = along is not None and not heavy and bool(rows.size >= side)
    packed = not is_open(columns.size) and set(zip(rows.strides[arity:], columns.strides[arity:], strict=True)) == {
        (columns.size, 1)
    }
    narrow = (transposes and packed and columns.size < side) or paired is not None
    if narrow:
        lanes, height = columns.size, max(side, loops.fitting_lanes(rows.size, 32 // outputs[0].dtype.size))
    elif transposes and columns.size >= side:
        lanes = height = side
    elif any(when_large(stride) > 1 for stride in columns.strides):
        lanes, height = loops.fitting_lanes(columns.size, 4), 1
    else:  # several vectors at a time give a long formula independent chains, and a short one less loop overhead
        lanes, height = loops.fitting_lanes(columns.size, vector * (2 if heavy else 4)), 1

    # A transpose goes by blocks that are short enough for the lines it reads to stay in L1 until they are used up.
    column_block = even_block(columns.size, 64 if along and typical(along.size) > 4 else ITEM_ELEMENTS, lanes)
    row_block = even_block(rows.size, ITEM_ELEMENTS // column_block, height)
    row_blocks, column_blocks = ceil_div(rows.size, row_block), ceil_div(columns.size, column_block)
    units = math.prod(axis.size for axis in outer) * row_blocks * column_blocks
    per_item = even_block(units, ITEM_ELEMENTS // (row_block * column_block))
    nest, blocks = loops.nest_of(arrays, outer), (row_block, row_blocks, column_block, column_blocks)
    fixed = (0, 1, 2) if paired else (0, 1) if height > 1 else (0,)
    rows, columns = loops.axis_arguments(rows, fixed), loops.axis_arguments(columns, (0, 1))
    arguments = MapArguments(nest, rows, columns, *blocks, units, per_item)
    kernel = Map(compute, lanes, height, narrow, tuple(array.type for array in arrays), op.formula)
    b.launch(kernel, arguments, ceil_div(units, per_item), ahead=outputs[0].constant)


def add_copy(b: Builder, source: Array, destination: Array) -> None:
    add_map(b, Pointwise.copy(source.dtype, destination.dtype), [source], [destination])


def add_fill(b: Builder, destination: Array, number: float) -> None:
    dtype = destination.dtype
    add_map(b, Pointwise(Formula.trace(lambda: number, 0), (dtype,), dtype.accumulator), [], [destination])


def copied(b: Builder, source: Array, dense: Layout, dtype: DType | None = None) -> Array:
    """A copy in another layout or dtype. That of a constant is made ahead of the call."""
    copy = b.temp(dense, dtype or source.dtype, source.constant)
    add_copy(b, source, copy)
    return copy


def copied_out(b: Builder, destination: Array, dense: Layout) -> Array:
    """A temp to write in place of `destination`. It is copied there at the end of the step."""
    stand_in = b.temp(dense, destination.dtype)
    b.defer(lambda: add_copy(b, stand_in, destination))
    return stand_in


def with_inner_channels(b: Builder, source: Array, dtype: DType | None = None) -> Array:
    """The array itself if its channels are adjacent and it has that dtype; else a channels-last copy."""
    if (known(source.strides[1] == 1) or known(source.shape[1] == 1)) and dtype in (None, source.dtype):
        return source
    return copied(b, source, layout.channels_last(source.shape), dtype)


@register
class PointwiseEngine(CpuEngine):
    name = "cpu.pointwise"
    ops = (Pointwise,)

    def add_launches(self, b: Builder) -> None:
        assert isinstance(b.problem.op, Pointwise)
        add_map(b, b.problem.op, b.inputs, b.outputs)
