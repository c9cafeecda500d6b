"""Embeddings and other lookups: rows are copied by vectors, and anything else one element at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.indexing.lookup import Lookup, offset_of
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Gather
from stridewise.layout.symbolic import known


class GatherArguments(NamedTuple):
    nest: loops.Nest  # the table, the indices, the epilogue's operands, and its results
    rows: Axis
    columns: Axis
    lookup: Lookup
    row_block: Int
    column_block: Int


@dataclass(frozen=True)
class GatherRows:
    """An item is a block of rows and columns. With `steady`, the indices are the same along a row."""

    compute: Type
    lanes: int
    steady: bool
    types: tuple[Type, ...]
    formula: Formula

    def emit(self, k: Kernel) -> None:
        a = k.read(GatherArguments)
        blocks = [ceil_div(a.rows.size, a.row_block), ceil_div(a.columns.size, a.column_block)]
        outer, row_part, column_part = k.unravel(k.item, blocks)
        origins = loops.outer_pointers(k, a.nest, self.types, outer)
        count, across = len(a.lookup.sizes), list(a.columns.strides)
        stop = k.min((column_part + 1) * a.column_block, a.columns.size)

        def found(pointers: list[Pointer]) -> Value:
            return offset_of(k, a.lookup, pointers[1 : 1 + count])

        with k.loop(row_part * a.row_block, k.min((row_part + 1) * a.row_block, a.rows.size)) as row:
            starts = loops.moved(origins, list(a.rows.strides), row)
            offset = found(starts) if self.steady else None
            with k.loop(column_part * a.column_block, stop, self.lanes) as column:
                at = loops.moved(starts, across, k.min(column, stop - self.lanes))
                at[0] += found(at) if offset is None else offset
                arity = count + self.formula.arity
                values = [at[i].load(self.lanes, across[i]) for i in (0, *range(1 + count, arity))]
                for i, result in enumerate(evaluate(k, self.formula, self.compute, values, self.lanes), arity):
                    at[i].store(result, across[i])


@register
class GatherEngine(CpuEngine):
    name = "cpu.gather"
    ops = (Gather,)

    def add_launches(self, b: Builder) -> None:
        op, epilogue, (table, *others), count = b.problem.anchor, b.problem.epilogue, b.inputs, b.problem.arity - 1
        assert isinstance(op, Gather)
        arrays = [table.at(0, table.shape[count:], table.strides[count:]), *others, *b.outputs]
        axes = axes_of(arrays, b.outputs[0].shape, len(b.inputs))
        *outer, rows, columns = [Axis(1, (0,) * len(arrays))] * (2 - len(axes)) + axes
        compute, steady = TYPES[epilogue.compute], all(known(s == 0) for s in columns.strides[1 : 1 + count])
        by_vectors = steady and all(known(stride <= 1) for stride in columns.strides)
        lanes = loops.fitting_lanes(columns.size, 2 * b.target.lanes(compute)) if by_vectors else 1
        column_block = even_block(columns.size, ITEM_ELEMENTS, lanes)
        row_block = even_block(rows.size, ITEM_ELEMENTS // column_block)
        arguments = GatherArguments(
            loops.nest_of(arrays, outer),
            loops.axis_arguments(rows),
            loops.axis_arguments(columns, (0, 1)),
            Lookup(table.shape[:count], table.strides[:count], op.wraps),
            row_block,
            column_block,
        )
        blocks = ceil_div(rows.size, row_block) * ceil_div(columns.size, column_block)
        kernel = GatherRows(compute, lanes, steady, tuple(array.type for array in arrays), epilogue.formula)
        b.launch(kernel, arguments, math.prod(axis.size for axis in outer) * blocks)
