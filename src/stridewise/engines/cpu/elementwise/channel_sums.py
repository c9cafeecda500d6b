"""A step's `sums`: an item adds up what it has just written, while that is still in the cache.

Each block of rows has a slot of float64 totals, and a later launch adds those in order. So the result does not depend
on which thread did what.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import F64, Address, Fixed, Index, Int, Kernel, Value
from stridewise.engines.arrays import TYPES
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, channel_blocks
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.formulas import evaluate
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Fused, Pointwise
from stridewise.ir.types import DType


class Totals(NamedTuple):
    start: Address  # [slot][sum][channel]
    channels: Int  # fixed


@dataclass(frozen=True)
class Summing:
    epilogue: Epilogue
    terms: Pointwise

    def run(
        self,
        k: Kernel,
        a: Totals,
        matrices: Matrices,
        slot: Index,
        rows: tuple[Index, Index, Index],
        columns: tuple[Index, Index],
        is_first: Value | bool = True,
    ) -> None:
        """`rows` are the first, their number and their spacing. The slot's totals are set if this `is_first`.

        The range of `columns` starts at a multiple of the target's lanes. It stops at one, or has the last channel.
        """
        (start, stop), count = columns, len(self.terms.dtypes)
        totals, lanes = a.start.cast(F64) + slot * (count * a.channels), k.target.lanes(self.epilogue.compute)

        def add_columns(column: Index, lanes: int) -> None:
            for index, total in enumerate(self._sums(k, matrices, rows, column, lanes)):
                place = totals + (index * a.channels) + column
                place.store(k.select(is_first, total, total + place.load(lanes)))

        whole = a.channels - a.channels % lanes
        with k.loop(start, k.min(stop, whole), lanes) as column:
            add_columns(column, lanes)
        with k.when(stop > whole):
            channel_blocks(k, a.channels - whole, lanes, lambda column, rest: add_columns(whole + column, rest))

    def _sums(
        self, k: Kernel, matrices: Matrices, rows: tuple[Index, Index, Index], column: Index, lanes: int
    ) -> list[Value]:
        """As in `reduce`, four terms are first added in pairs."""
        (first, count, spacing), formula, compute = rows, self.terms.formula, TYPES[self.terms.compute]
        arrays = list(self.epilogue.starts(matrices, column))[-formula.arity :]
        totals = [k.var(k.constant(0, F64, lanes)) for _ in formula.results]

        def summed(row: Index, number: int) -> list[Value]:
            if number > 1:
                return list(map(Value.__add__, summed(row, number // 2), summed(row + number // 2, number // 2)))
            values = [(start + (first + row * spacing) * down).load(lanes, across) for start, down, across in arrays]
            return [term.to(compute) for term in evaluate(k, formula, compute, values, lanes)]

        whole = count - count % 4
        for begin, end, number in ((0, whole, 4), (whole, count, 1)):
            with k.loop(begin, end, number) as row:
                for total, term in zip(totals, summed(row, number), strict=True):
                    total.value += term.to(F64)
        return [total.value for total in totals]


def summing_of(b: Builder, epilogue: Epilogue) -> Summing | None:
    op = b.problem.op
    return Summing(epilogue, op.sums) if isinstance(op, Fused) and op.sums else None


def add_totals(b: Builder, summing: Summing, slots: Sequence[int]) -> list[Totals]:
    """Runs of so many slots, all of which are added up into the step's last outputs once it has run."""
    dtypes, channels = summing.terms.dtypes, b.outputs[0].shape[1]
    totals = b.temp(layout.contiguous((sum(slots), len(dtypes), channels)), DType.float64)
    parts = [totals.at(i * channels, (sum(slots), channels), (totals.strides[0], 1)) for i in range(len(dtypes))]
    results = [y.at(0, (1, channels), (0, y.strides[1])) for y in b.outputs[-len(dtypes) :]]
    same = Pointwise(Formula.trace(lambda *sums: sums, len(dtypes)), dtypes, DType.float64)
    b.defer(lambda: add_reduce(b, "sum", same, parts, results))
    starts = (sum(slots[:index]) * totals.strides[0] for index in range(len(slots)))
    return [Totals(totals.at(start, (), ()).ref, Fixed(channels)) for start in starts]
