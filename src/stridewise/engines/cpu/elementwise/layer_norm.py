"""Layer norm: three passes over a row, the last two from L1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import Index, Int, Kernel, Pointer, Real, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, Rows, as_matrix, bind_epilogue
from stridewise.engines.registry import register
from stridewise.ir.ops import Normalize

_CHUNK_VECTORS = 256  # terms for one accumulator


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
    epilogue: Epilogue

    def _mean(self, k: Kernel, a: LayerNormArguments, row: Pointer, term: Callable[[Value], Value]) -> Value:
        compute, columns = self.element.computed, a.columns
        whole, chunk = columns - columns % self.lanes, self.lanes * _CHUNK_VECTORS
        total = k.var(k.constant(0, compute))
        with k.loop(0, whole, chunk) as start:
            partial = k.var(k.constant(0, compute, self.lanes))
            with k.loop(start, k.min(start + chunk, whole), self.lanes) as column:
                partial.value += term((row + column).load(self.lanes))
            total.value += partial.value.sum()
        if self.ragged:
            with k.loop(whole, columns) as column:
                total.value += term((row + column).load())
        return total.value / columns.to(compute)

    def emit(self, k: Kernel) -> None:
        a = k.read(LayerNormArguments)
        compute, columns, block = self.element.computed, a.columns, a.block
        with k.loop(k.item * block, k.min((k.item + 1) * block, a.rows)) as index:
            row = a.x.start.cast(self.element) + index * a.x.stride
            mean = self._mean(k, a, row, lambda x: x)
            variance = self._mean(k, a, row, lambda x: (x - mean) * (x - mean))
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
        b.launch(LayerNorm(element, lanes, columns % lanes != 0, epilogue), arguments, ceil_div(rows, block))
