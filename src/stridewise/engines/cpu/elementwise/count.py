"""Consecutive numbers, and a single one that arrives as an argument or is drawn."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import Address, Int, Kernel, Type
from stridewise.engines.arrays import TYPES, ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine
from stridewise.engines.procedure import ENTROPY
from stridewise.engines.registry import register
from stridewise.ir.ops import Count, Number
from stridewise.ir.ops.control import Draw


class CountArguments(NamedTuple):
    start: Address | None
    number: Any  # an int or a float, which is the start if there is no tensor of it
    result: Address
    stride: Int
    size: Int


@dataclass(frozen=True)
class Counting:
    element: Type
    compute: Type

    def emit(self, k: Kernel) -> None:
        a = k.read(CountArguments)
        first = (a.number if (start := a.start) is None else start.cast(self.element).load()).to(self.compute)
        with k.loop(k.item * ITEM_ELEMENTS, k.min((k.item + 1) * ITEM_ELEMENTS, a.size)) as step:
            (a.result.cast(self.element) + step * a.stride).store(first + step.to(self.compute))


@register
class CountEngine(CpuEngine):
    name = "cpu.count"
    ops = (Count, Number, Draw)

    def add_launches(self, b: Builder) -> None:
        op, (result,) = b.problem.op, b.outputs
        start = None if isinstance(op, Number) else ENTROPY if isinstance(op, Draw) else b.inputs[0].ref
        number = op.value if isinstance(op, Number) else None
        size = result.layout.numel
        arguments = CountArguments(start, number, result.ref, sum(result.strides), size)
        b.launch(Counting(result.type, TYPES[result.dtype.accumulator]), arguments, ceil_div(size, ITEM_ELEMENTS))
