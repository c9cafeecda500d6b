"""Consecutive numbers, from a table."""

import numpy as np

from stridewise import layout
from stridewise.engines.arrays import Array
from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.cpu.elementwise.pointwise import add_map
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.registry import register
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Count, Pointwise
from stridewise.ir.types import DType


@register
class CountEngine(CpuEngine):
    name = "cpu.count"
    ops = (Count,)

    def add_launches(self, b: Builder) -> None:
        (start,), (result,) = b.inputs, b.outputs
        steps = Array(
            Ref(Table(np.arange(result.shape[0], dtype=np.int64))), layout.contiguous(result.shape), DType.int64
        )
        add = Pointwise(Formula.trace(lambda a, step: a + step, 2), (result.dtype,), result.dtype.accumulator)
        add_map(b, add, [start, steps], [result])
