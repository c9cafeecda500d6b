"""Layer norm: three passes over a row, the last two from L1.

The second also sums the distances from the first's mean, which corrects its rounding: a constant row gives exact zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F64, Index, Int, Kernel, Pointer, Real, Type, Value, Var
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, Rows, as_matrix, bind_epilogue
from stridewise.engines.registry import register
from stridewise.ir.ops import Normalize

_CHUNK_VECTORS = 32  # terms for one accumulator


class LayerNormArguments(NamedTuple):
    x: Rows
    rows: Int
    columns: Int
    block: Int
    eps: Real
    statistics: tuple[Rows, ...]  # the mean and the factor, if they are wanted
    epilogue: Matrices


@dataclass(frozen=True)
class LayerNorm:
    """Rows of any length: vectors of `lanes`, then single elements."""

    element: Type
    lanes: int
    ragged: bool
    long: bool  # summed in chunks, and those in float64
    epilogue: Epilogue

    def _means(
        self, k: Kernel, columns: Value, row: Pointer, terms: Callable[[Value], list[Value]], count: int
    ) -> list[Value]:
        compute = self.element.computed
        whole = columns - columns % self.lanes if self.ragged else columns

        def add(totals: list[Var], values: list[Value]) -> None:
            for total, value in zip(totals, values, strict=True):
                total.value += value

        def zeros(element: Type, lanes: int) -> list[Var]:
            return [k.var(k.constant(0, element, lanes)) for _ in range(count)]

        def sums(start: Index, stop: Value, lanes: int) -> list[Value]:
            totals = zeros(compute, lanes)
            with k.loop(start, stop, lanes) as column:
                add(totals, terms((row + column).load(lanes)))
            return [total.value.sum() for total in totals]

        if self.long:
            wide, chunk = zeros(F64, 1), self.lanes * _CHUNK_VECTORS
            with k.loop(0, whole, chunk) as start:
                add(wide, [total.to(F64) for total in sums(start, k.min(start + chunk, whole), self.lanes)])
            totals = [total.value for total in wide]
        else:
            totals = sums(0, whole, self.lanes)
        if self.ragged:
            totals = [total + rest.to(total.type) for total, rest in zip(totals, sums(whole, columns, 1), strict=True)]
        return [(total * (1.0 / columns.to(total.type))).to(compute) for total in totals]

    def emit(self, k: Kernel) -> None:
        a = k.read(LayerNormArguments)
        compute, columns, block = self.element.computed, a.columns, a.block
        with k.loop(k.item * block, k.min((k.item + 1) * block, a.rows)) as index:
            row = a.x.start.cast(self.element) + index * a.x.stride
            (rough,) = self._means(k, columns, row, lambda x: [x], 1)
            error, square = self._means(k, columns, row, lambda x: [x - rough, (x - rough) * (x - rough)], 2)
            mean, variance = rough + error, k.max(k.fma(-error, error, square), 0.0)
            factor = 1.0 / k.intrinsic("sqrt", variance + a.eps.to(compute))
            for place, statistic in zip(a.statistics, (mean, factor), strict=False):
                (place.start.cast(compute) + index * place.stride).store(statistic)
            with k.loop(0, columns, self.lanes) as start:
                column: Index = k.min(start, columns - self.lanes) if self.ragged else start
                self.epilogue.at(k, a.epilogue, column, self.lanes)(
                    ((row + column).load(self.lanes) - mean) * factor, index
                )


@register
class NormalizeEngine(CpuEngine):
    name = "cpu.layer_norm"
    ops = (Normalize,)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.anchor
        assert isinstance(op, Normalize)
        last = len(b.inputs[0].shape) - 1
        columns = b.inputs[0].shape[last]
        rows = b.outputs[-1].layout.numel // b.outputs[-1].shape[last]
        x, element = as_matrix(b, b.inputs[0], last), b.inputs[0].type
        epilogue, matrices = bind_epilogue(b, last)
        block = even_block(rows, ITEM_ELEMENTS // max(columns, 1))
        statistics = tuple(as_matrix(b, y, last, written=True) for y in b.outputs[-2:] if op.statistics)
        arguments = LayerNormArguments(x, rows, columns, block, float(op.eps), statistics, matrices)
        vector = b.target.lanes(element)
        lanes = next((n for n in (4 * vector, 2 * vector) if columns % n == 0), vector if columns >= vector else 1)
        kernel = LayerNorm(element, lanes, columns % lanes != 0, columns > lanes * _CHUNK_VECTORS, epilogue)
        b.launch(kernel, arguments, ceil_div(rows, block))
