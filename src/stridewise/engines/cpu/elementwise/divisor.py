"""Copies a divisor, and reports a zero in it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Int, Kernel, Type
from stridewise.engines.arrays import Axis, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine
from stridewise.engines.procedure import Ref, Status
from stridewise.engines.registry import register
from stridewise.ir.ops.integers import Divisor


class DivisorArguments(NamedTuple):
    nest: loops.Nest
    columns: Axis
    units: Int
    status: Address = Ref(Status("zero_divisor"))


@dataclass(frozen=True)
class CheckedCopy:
    """A unit of work is one vector."""

    element: Type
    lanes: int

    def emit(self, k: Kernel) -> None:
        a, per_item = k.read(DivisorArguments), ITEM_ELEMENTS // self.lanes
        across = list(a.columns.strides)
        with k.loop(k.item * per_item, k.min((k.item + 1) * per_item, a.units)) as unit:
            outer, block = k.unravel(unit, [ceil_div(a.columns.size, self.lanes)])
            origins = loops.outer_pointers(k, a.nest, [self.element] * 2, outer)
            x, y = loops.moved(origins, across, k.min(block * self.lanes, a.columns.size - self.lanes))
            divisors = x.load(self.lanes, across[0])
            y.store(divisors, across[1])
            with k.when(divisors.eq(0).any()):
                a.status.cast(I64).store(1)


@register
class DivisorEngine(CpuEngine):
    name = "cpu.divisor"
    ops = (Divisor,)

    def add_launches(self, b: Builder) -> None:
        arrays = [*b.inputs, *b.outputs]
        *outer, columns = axes_of(arrays, arrays[0].shape, 1) or [Axis(1, (0, 0))]
        lanes = loops.fitting_lanes(columns.size, 32 if columns.strides == (1, 1) else 4)
        units = math.prod(axis.size for axis in outer) * ceil_div(columns.size, lanes)
        arguments = DivisorArguments(loops.nest_of(arrays, outer), loops.axis_arguments(columns, (0, 1)), units)
        b.launch(CheckedCopy(arrays[0].type, lanes), arguments, ceil_div(units, ITEM_ELEMENTS // lanes))
