"""Softmax of long rows: each is read from memory once, and its exponentials wait in scratch for their sum."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F32, F64, I32, Int, Kernel, Value, maths
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, Rows, as_matrix, bind_epilogue
from stridewise.engines.registry import register
from stridewise.ir.ops.reduce import Softmax
from stridewise.layout.symbolic import maximum

_CHUNK_VECTORS = 32  # terms for one accumulator; the chunks' sums are added in float64


class SoftmaxArguments(NamedTuple):
    x: Rows
    rows: Int
    columns: Int
    block: Int
    epilogue: Matrices


@dataclass(frozen=True)
class SoftmaxRows:
    """An item is a block of rows. A last vector that would stick out is moved back, and its old lanes add nothing."""

    lanes: int
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        a, lanes, powers = k.read(SoftmaxArguments), self.lanes, k.scratch(F32)
        columns, last = a.columns, a.columns - lanes
        with k.loop(k.item * a.block, k.min((k.item + 1) * a.block, a.rows)) as row:
            x, peaks = a.x.start.cast(F32) + row * a.x.stride, k.var(k.constant(-math.inf, F32, lanes))
            with k.loop(0, columns, lanes) as column:  # a NaN shows in the total instead
                peaks.value = k.max(peaks.value, (x + k.min(column, last)).load(lanes))
            peak = peaks.value.reduce(k.max)

            def power(column: Value) -> Value:
                (x + a.x.stride + column).prefetch(2)
                (powers + column).store(result := maths.exp((x + column).load(lanes) - peak))
                return result

            is_new = k.iota(I32, lanes) >= (ceil_div(last, lanes) * lanes - last).to(I32)
            total = k.var(k.select(is_new, power(last), 0.0).sum().to(F64))
            with k.loop(0, last, lanes * _CHUNK_VECTORS) as start:
                sums = k.var(k.constant(0, F32, lanes))
                with k.loop(start, k.min(start + lanes * _CHUNK_VECTORS, last), lanes) as column:
                    sums.value += power(column)
                total.value += sums.value.sum().to(F64)
            factor = (1.0 / total.value).to(F32)
            with k.loop(0, columns, lanes) as start:
                column = k.min(start, last)
                self.epilogue.at(k, a.epilogue, column, lanes)((powers + column).load(lanes) * factor, row)


@register
class SoftmaxEngine(CpuEngine):
    name = "cpu.softmax"
    ops = (Softmax,)

    def add_launches(self, b: Builder) -> None:
        *outer, columns = b.inputs[0].shape
        x, (epilogue, matrices) = as_matrix(b, b.inputs[0], len(outer)), bind_epilogue(b, len(outer))
        rows, lanes = math.prod(outer), loops.fitting_lanes(columns, 2 * b.target.lanes(F32))
        block = even_block(rows, ITEM_ELEMENTS // maximum(columns, 1))
        arguments = SoftmaxArguments(x, rows, columns, block, matrices)
        b.launch(SoftmaxRows(lanes, epilogue), arguments, ceil_div(rows, block), columns * F32.size)
