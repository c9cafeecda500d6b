"""Layer norm: three passes over a row, the last two from L1.

The second also sums the distances from the first's mean, which corrects its rounding: a constant row gives exact zeros.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F64, I32, Index, Int, Kernel, Pointer, Real, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, Rows, as_matrix, bind_epilogue
from stridewise.engines.registry import register
from stridewise.ir.ops import Normalize
from stridewise.layout.symbolic import known, maximum, typical

_CHUNK_VECTORS = 32  # terms for one accumulator
_SHORT_ROWS = 4  # that go together, or each would wait for its own sums and square root


class LayerNormArguments(NamedTuple):
    x: Rows
    rows: Int
    columns: Int
    block: Int
    eps: Real
    statistics: tuple[Rows, ...]  # the mean and the factor, if they are wanted
    epilogue: Matrices


def _row_sums(rows: Value, count: int) -> Value:
    """A lane for each of `count` vectors that lie end to end. Their length is a power of two."""
    while half := rows.lanes // count // 2:
        low, high = (rows.shuffle(i for i in range(rows.lanes) if i & half == side) for side in (0, half))
        rows = low + high
    return rows


@dataclass(frozen=True)
class LayerNorm:
    """Takes `height` rows at a time, in vectors of `lanes`. A last row or vector that would stick out is moved back."""

    element: Type
    lanes: int
    height: int
    ragged: bool
    long: bool  # summed in chunks, and those in float64
    epilogue: Epilogue

    def _means(
        self, k: Kernel, columns: Value, rows: Sequence[Pointer], terms: Callable[[Value], list[Value]], count: int
    ) -> list[Value]:
        """Of each of `count` terms, with a lane for each row. `terms` takes a vector of each row, end to end."""
        compute, lanes = self.element.computed, self.lanes
        whole = columns - columns % lanes if self.ragged else columns

        def at(column: Index) -> list[Value]:
            return terms(k.join([(row + column).load(lanes) for row in rows]))

        def sums(start: Index, stop: Value, first: Sequence[Value]) -> list[Value]:
            totals = list(map(k.var, first))
            with k.loop(start, stop, lanes) as column:
                for total, term in zip(totals, at(column), strict=True):
                    total.value += term
            return [_row_sums(total.value, self.height) for total in totals]

        zeros = last = [k.constant(0, compute, lanes * self.height)] * count
        if self.ragged:
            is_new = k.join([k.iota(I32, lanes)] * self.height) >= (whole + lanes - columns).to(I32)
            last = [k.select(is_new, term, 0.0) for term in at(columns - lanes)]
        if self.long:
            wide, chunk = [k.var(_row_sums(term, self.height).to(F64)) for term in last], lanes * _CHUNK_VECTORS
            with k.loop(0, whole, chunk) as start:
                for total, part in zip(wide, sums(start, k.min(start + chunk, whole), zeros), strict=True):
                    total.value += part.to(F64)
            totals = [total.value for total in wide]
        else:
            totals = sums(0, whole, last)
        return [(total * (1.0 / columns.to(total.type))).to(compute) for total in totals]

    def _spread(self, statistic: Value) -> Value:
        return statistic.shuffle(row for row in range(self.height) for _ in range(self.lanes))

    def emit(self, k: Kernel) -> None:
        a = k.read(LayerNormArguments)
        compute, columns, stop = self.element.computed, a.columns, k.min((k.item + 1) * a.block, a.rows)
        with k.loop(k.item * a.block, stop, self.height) as top:
            indices = [k.min(top + r, stop - 1) for r in range(self.height)]
            rows = [a.x.start.cast(self.element) + index * a.x.stride for index in indices]
            (rough,) = self._means(k, columns, rows, lambda x: [x], 1)
            pivot = self._spread(rough)
            error, square = self._means(k, columns, rows, lambda x: [x - pivot, (x - pivot) * (x - pivot)], 2)
            mean, variance = rough + error, k.max(k.fma(-error, error, square), 0.0)
            factor = 1.0 / k.intrinsic("sqrt", variance + a.eps.to(compute))
            for place, statistic in zip(a.statistics, (mean, factor), strict=False):
                for r, index in enumerate(indices):
                    (place.start.cast(compute) + index * place.stride).store(statistic[r])
            shifts, factors = ([y[r].splat(self.lanes) for r in range(self.height)] for y in (mean, factor))
            with k.loop(0, columns, self.lanes) as start:
                column: Index = k.min(start, columns - self.lanes) if self.ragged else start
                values = [((row + column).load(self.lanes) - shifts[r]) * factors[r] for r, row in enumerate(rows)]
                self.epilogue.together(k, a.epilogue, column, self.lanes)(values, indices)


@register
class NormalizeEngine(CpuEngine):
    name = "cpu.layer_norm"
    ops = (Normalize,)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.anchor
        assert isinstance(op, Normalize)
        last = len(b.inputs[0].shape) - 1
        columns = b.inputs[0].shape[last]
        rows = math.prod(b.outputs[-1].shape[:last])
        x, element = as_matrix(b, b.inputs[0], last), b.inputs[0].type
        epilogue, matrices = bind_epilogue(b, last)
        vector = b.target.lanes(element)
        height = _SHORT_ROWS if typical(columns) <= vector * _CHUNK_VECTORS else 1
        lanes = loops.fitting_lanes(columns, vector * _SHORT_ROWS // height)
        lanes = 1 << lanes.bit_length() - 1
        block = even_block(rows, ITEM_ELEMENTS // maximum(columns, 1), height)
        statistics = tuple(as_matrix(b, y, last, written=True) for y in b.outputs[-2:] if op.statistics)
        arguments = LayerNormArguments(x, rows, columns, block, float(op.eps), statistics, matrices)
        ragged, long = not known(columns % lanes == 0), not known(columns <= lanes * _CHUNK_VECTORS)
        kernel = LayerNorm(element, lanes, height, ragged, long, epilogue)
        b.launch(kernel, arguments, ceil_div(rows, block))
