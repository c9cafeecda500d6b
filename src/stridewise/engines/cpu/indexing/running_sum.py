"""Cumulative sums, kept in float64 or int64."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F64, I64, Int, Kernel, Type
from stridewise.engines.arrays import Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.registry import register
from stridewise.ir.ops import Slice
from stridewise.ir.ops.scans import RunningSum
from stridewise.layout.symbolic import same


class RunningSumArguments(NamedTuple):
    nest: loops.Nest
    terms: Axis
    columns: Axis
    units: Int
    per_item: Int


@dataclass(frozen=True)
class Accumulation:
    """A unit of work is `lanes` neighbouring lines."""

    element: Type
    lanes: int

    def emit(self, k: Kernel) -> None:
        a, wide = k.read(RunningSumArguments), F64 if self.element.is_float else I64
        across = list(a.columns.strides)
        with k.loop(k.item * a.per_item, k.min((k.item + 1) * a.per_item, a.units)) as unit:
            outer, block = k.unravel(unit, [ceil_div(a.columns.size, self.lanes)])
            origins = loops.outer_pointers(k, a.nest, [self.element] * 2, outer)
            starts = loops.moved(origins, across, k.min(block * self.lanes, a.columns.size - self.lanes))
            total = k.var(k.constant(0, wide, self.lanes))
            with k.loop(a.terms.size) as term:
                x, y = loops.moved(starts, list(a.terms.strides), term)
                total.value += x.load(self.lanes, across[0]).to(wide)
                y.store(total.value, across[1])


@register
class RunningSumEngine(CpuEngine):
    name = "cpu.running_sum"
    ops = (RunningSum,)

    def add_launches(self, b: Builder) -> None:
        op, (x,), (y,) = b.problem.op, b.inputs, b.outputs
        assert isinstance(op, RunningSum)
        terms = Axis(x.shape[op.dim], (x.strides[op.dim], y.strides[op.dim]))
        firsts = [array.viewed(Slice(op.dim, 0, 1)) for array in (x, y)]
        *outer, columns = axes_of(firsts, firsts[0].shape, 1) or [Axis(1, (0, 0))]
        lanes = loops.fitting_lanes(columns.size, 16 if same(columns.strides, (1, 1)) else 1)
        units = math.prod(axis.size for axis in outer) * ceil_div(columns.size, lanes)
        per_item = even_block(units, ITEM_ELEMENTS // (terms.size * lanes))
        across = loops.axis_arguments(columns, (0, 1))
        arguments = RunningSumArguments(loops.nest_of(firsts, outer), terms, across, units, per_item)
        b.launch(Accumulation(x.type, lanes), arguments, ceil_div(units, per_item))
