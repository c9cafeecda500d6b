"""Layer norm: three passes over a row, the last two from L1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stridewise.codegen import Index, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, as_matrix, bind_epilogue
from stridewise.engines.registry import register
from stridewise.ir.ops import Normalize

_CHUNK_VECTORS = 256  # terms for one accumulator


@dataclass(frozen=True)
class LayerNorm:
    """Rows of any length: vectors of `lanes`, then single elements."""

    element: Type
    lanes: int
    ragged: bool
    epilogue: Epilogue

    def _mean(self, k: Kernel, row: Pointer, term: Callable[[Value], Value]) -> Value:
        compute, columns = self.element.computed, k.size("columns")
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
        compute, columns, block = self.element.computed, k.size("columns"), k.size("block")
        with k.loop(k.item * block, k.min((k.item + 1) * block, k.size("rows"))) as index:
            row = k.pointer("x", self.element) + index * k.size("x_rows")
            mean = self._mean(k, row, lambda x: x)
            variance = self._mean(k, row, lambda x: (x - mean) * (x - mean))
            factor = 1.0 / k.intrinsic("sqrt", variance + k.real("eps", compute))
            for name, statistic in (("mean", mean), ("factor", factor)):
                if k.has(name):
                    (k.pointer(name, compute) + index * k.size(f"{name}_rows")).store(statistic)
            with k.loop(0, columns, self.lanes) as start:
                column: Index = k.min(start, columns - self.lanes) if self.ragged else start
                self.epilogue.at(k, column, self.lanes)(((row + column).load(self.lanes) - mean) * factor, index)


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
        x, x_rows = as_matrix(b, b.inputs[0], last)
        epilogue, arguments = bind_epilogue(b, last)
        block = even_block(rows, ITEM_ELEMENTS // max(columns, 1))
        own: dict[str, Any] = {
            "x": x.ref,
            "x_rows": x_rows,
            "rows": rows,
            "columns": columns,
            "block": block,
            "eps": float(op.eps),
        }
        for name, array in zip(("mean", "factor"), b.outputs[-2:] if op.statistics else (), strict=False):
            placed, own[f"{name}_rows"] = as_matrix(b, array, last, written=True)
            own[name] = placed.ref
        vector = b.target.lanes(x.type)
        lanes = next((n for n in (4 * vector, 2 * vector) if columns % n == 0), vector if columns >= vector else 1)
        b.launch(LayerNorm(x.type, lanes, columns % lanes != 0, epilogue), arguments | own, ceil_div(rows, block))
