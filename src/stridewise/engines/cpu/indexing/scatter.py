"""Reducing at indices. Each item owns a part of the table, so it needs no atomics and adds in a fixed order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import BOOL, F64, I64, Int, Kernel, Type
from stridewise.engines.arrays import Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.pointwise import add_fill, copied_out
from stridewise.engines.cpu.elementwise.reduce import COMBINE, no_terms
from stridewise.engines.cpu.indexing.lookup import Lookup, offset_of
from stridewise.engines.registry import register
from stridewise.ir.ops import Scatter
from stridewise.ir.ops.reduce import neutral
from stridewise.layout.symbolic import has_elements, known, maximum

_COLUMNS = 256
_BLOCK_BYTES = 256 << 10
_MOST_BLOCKS = 64  # each reads all indices


class ScatterArguments(NamedTuple):
    owned: loops.Nest  # y, the indices and the table, along the axes that the table has too
    summed: tuple[Axis, ...]  # the other axes
    columns: Axis  # an owned axis along which the indices stay the same
    lookup: Lookup  # it gives the number of an entry
    entries: Int
    entry_stride: Int
    entry_block: Int
    column_block: Int
    terms: Int


@dataclass(frozen=True)
class ScatterRows:
    """An item is a block of entries and columns. Its totals have 64 bits, since one entry may take every term."""

    lanes: int
    types: tuple[Type, ...]
    how: str

    def emit(self, k: Kernel) -> None:
        a, lanes = k.read(ScatterArguments), self.lanes
        blocks = [ceil_div(a.entries, a.entry_block), ceil_div(a.columns.size, a.column_block)]
        outer, entry_part, column_part = k.unravel(k.item, blocks)
        first, left = entry_part * a.entry_block, column_part * a.column_block
        count, right = k.min(a.entry_block, a.entries - first), k.min(left + a.column_block, a.columns.size)
        *sources, table = loops.outer_pointers(k, a.owned, self.types, outer)
        wide = F64 if self.types[0].is_float else I64
        sums, across, nothing = k.scratch(wide), list(a.columns.strides), no_terms(k, self.how, wide, lanes)
        reached = (sums + a.entry_block * a.column_block).cast(BOOL)  # of an embedding's entries, few are

        with k.loop(count) as entry:
            (reached + entry).store(0)
        with k.loop(a.terms) as term:
            at = sources
            coordinates = k.unravel(term, [axis.size for axis in a.summed[1:]])
            for axis, coordinate in zip(a.summed, coordinates, strict=False):
                at = loops.moved(at, list(axis.strides)[:-1], coordinate)
            entry = offset_of(k, a.lookup, at[1:]) - first
            # A last vector that is moved back still has sums of its own.
            with k.when(entry.within(count)):
                with k.when(~(reached + entry).load()), k.loop(0, right - left, lanes) as column:
                    (sums + (entry * a.column_block + column)).store(nothing)
                (reached + entry).store(1)
                with k.loop(left, right, lanes) as column:
                    value = (at[0] + k.min(column, right - lanes) * across[0]).load(lanes, across[0])
                    total = sums + (entry * a.column_block + column - left)
                    total.store(COMBINE[self.how](total.load(lanes), value.to(wide)))
        with k.loop(count) as entry:
            for has_terms in (True, False):
                with k.when((reached + entry).load().eq(has_terms)), k.loop(left, right, lanes) as column:
                    total = sums + (entry * a.column_block + column - left)
                    place = table + (first + entry) * a.entry_stride + k.min(column, right - lanes) * across[-1]
                    place.store(total.load(lanes) if has_terms else nothing, across[-1])


@register
class ScatterEngine(CpuEngine):
    name = "cpu.scatter"
    ops = (Scatter,)

    def add_launches(self, b: Builder) -> None:
        op, (y, *indices), (table,) = b.problem.op, b.inputs, b.outputs
        assert isinstance(op, Scatter)
        if not has_elements(y.shape):
            add_fill(b, table, neutral(op.how, table.dtype))
            return
        sizes, rest = op.shape[: len(indices)], op.shape[len(indices) :]
        entries = math.prod(sizes)
        flat = layout.try_view(table.layout, (entries, *rest))
        if flat is None:
            table, flat = copied_out(b, table, layout.contiguous(op.shape)), layout.contiguous((entries, *rest))
        arrays = [y, *indices, table.at(0, rest, flat.strides[1:])]
        axes = axes_of(arrays, y.shape, 0)
        owned = [axis for axis in axes if not known(axis.strides[-1] == 0)]
        summed = [axis for axis in axes if known(axis.strides[-1] == 0)]
        steady = [axis for axis in owned if all(known(stride == 0) for stride in axis.strides[1:-1])]
        columns = steady[-1] if steady else Axis(1, (0,) * len(arrays))
        outer = [axis for axis in owned if axis is not columns]

        by_vectors = all(known(stride <= 1) for stride in columns.strides)
        lanes = loops.fitting_lanes(columns.size, b.target.lanes(y.type)) if by_vectors else 1
        column_block = even_block(columns.size, _COLUMNS, lanes)
        entry_block = even_block(entries, maximum(_BLOCK_BYTES // (column_block * F64.size), entries // _MOST_BLOCKS))
        arguments = ScatterArguments(
            loops.nest_of(arrays, outer),
            tuple(map(loops.axis_arguments, summed)),
            loops.axis_arguments(columns, (0, 1)),
            Lookup(sizes, layout.contiguous(sizes).strides, op.wraps),
            entries,
            flat.strides[0],
            entry_block,
            column_block,
            math.prod(axis.size for axis in summed),
        )
        blocks = ceil_div(entries, entry_block) * ceil_div(columns.size, column_block)
        items, scratch = math.prod(axis.size for axis in outer) * blocks, entry_block * (column_block * F64.size + 1)
        b.launch(ScatterRows(lanes, tuple(array.type for array in arrays), op.how), arguments, items, scratch)
