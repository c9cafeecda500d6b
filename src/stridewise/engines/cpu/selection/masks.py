"""The positions of what is not zero. A vector's comparison gives a word of bits, whose ones are then visited."""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import BOOL, I64, Address, Int, Kernel, Type, Value
from stridewise.engines.arrays import Axis
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.cpu.loops import set_bits
from stridewise.engines.registry import register
from stridewise.ir.ops.selection.masks import NonZero
from stridewise.layout.symbolic import known


class NonZeroArguments(NamedTuple):
    x: Address
    positions: Address
    count: Address
    terms: Axis
    whole: Int  # how many of them fill vectors


@dataclass(frozen=True)
class ListPositions:
    """There is one item."""

    element: Type
    lanes: int

    def emit(self, k: Kernel) -> None:
        a, count = k.read(NonZeroArguments), k.var(0)
        x, positions, (step, position_step) = a.x.cast(self.element), a.positions.cast(I64), a.terms.strides

        def visit(start: Value, lanes: int) -> None:
            with set_bits(k, (x + start * step).load(lanes, step).to(BOOL).bits()) as lane:
                (positions + count.value * position_step).store(start + lane)
                count.value += 1

        with k.loop(0, a.whole, self.lanes) as start:
            visit(start, self.lanes)
        with k.loop(a.whole, a.terms.size) as start:
            visit(start, 1)
        a.count.cast(I64).store(count.value)


@register
class NonZeroEngine(CpuEngine):
    name = "cpu.nonzero"
    ops = (NonZero,)

    def add_launches(self, b: Builder) -> None:
        (x,), (positions, count) = b.inputs, b.outputs
        terms, lanes = Axis(x.shape[0], (*x.strides, *positions.strides)), 64 if known(x.strides[0] == 1) else 8
        whole = terms.size // lanes * lanes
        arguments = NonZeroArguments(x.ref, positions.ref, count.ref, loops.axis_arguments(terms, (1,)), whole)
        b.launch(ListPositions(x.type, lanes), arguments, 1)
