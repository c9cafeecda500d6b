"""The gradients of pooling, upsampling and padding. Each gathers through its operator's tables, transposed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I32, I64, Address, Fixed, Index, Int, Kernel, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block
from stridewise.engines.cpu.elementwise.epilogue import (
    Epilogue,
    Matrices,
    Rows,
    as_matrix,
    bind_epilogue,
    channel_blocks,
)
from stridewise.engines.cpu.resample.separable import add_windows
from stridewise.engines.cpu.resample.tables import OpenTaps, rows_of, taps_of, transposed
from stridewise.engines.registry import register
from stridewise.engines.taps import Taps
from stridewise.ir.ops import AvgPoolGrad, MaxPoolGrad, ResampleGrad, SpatialGrad
from stridewise.layout.symbolic import pinned


class Covering(NamedTuple):
    """Which of the `extent` windows along a dimension cover each position: `Taps`, without weights."""

    extent: Int
    starts: Address
    positions: Address


class UnpoolArguments(NamedTuple):
    dy: Rows
    indices: Rows
    channels: Int
    block: Int
    blocks: Int
    sizes: tuple[Int, ...]
    axes: tuple[Covering, ...]
    epilogue: Matrices


@dataclass(frozen=True)
class Unpool:
    """dx is the sum of dy over the windows whose maximum it was. An item is a run of pixels in one row of dx."""

    element: Type
    index_type: Type  # wide enough for a position within one channel
    rank: int
    width: int  # channels at a time
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        a = k.read(UnpoolArguments)
        sizes, block = list(a.sizes), a.block
        line, part = k.unravel(k.item, [a.blocks])
        sample, *outer = k.unravel(line, sizes[:-1])
        with k.loop(part * block, k.min((part + 1) * block, sizes[-1])) as last:
            row = line * sizes[-1] + last
            flat = (row - sample * math.prod(sizes)).to(self.index_type)

            def pixel(column: Index, lanes: int) -> None:
                self.epilogue.at(k, a.epilogue, column, lanes)(
                    self._sum(k, a, sample, [*outer, last], flat, column, lanes), row
                )

            channel_blocks(k, a.channels, self.width, pixel)

    def _sum(
        self,
        k: Kernel,
        a: UnpoolArguments,
        sample: Value,
        position: Sequence[Index],
        flat: Value,
        column: Index,
        lanes: int,
    ) -> Value:
        total = k.var(k.constant(0, self.element.computed, lanes))

        def visit(window: Value, axis: int) -> None:
            if axis == self.rank:
                indices = (a.indices.start.cast(I64) + window * a.indices.stride + column).load(lanes)
                dy = (a.dy.start.cast(self.element) + window * a.dy.stride + column).load(lanes)
                total.value += k.select(indices.to(self.index_type).eq(flat), dy, 0)
                return
            starts = a.axes[axis].starts.cast(I64) + position[axis]
            with k.loop(starts.load(), (starts + 1).load()) as tap:
                visit(window * a.axes[axis].extent + (a.axes[axis].positions.cast(I64) + tap).load(), axis + 1)

        visit(sample, 0)
        return total.value


def _add_unpool(b: Builder, taps: Sequence[Taps | OpenTaps]) -> None:
    dy = b.inputs[0]
    gradients, indices = (as_matrix(b, array, 1) for array in b.inputs[:2])
    batch, channels, *size = b.outputs[0].shape
    channels, (epilogue, matrices) = pinned(channels), bind_epilogue(b)
    block = even_block(size[-1], ITEM_ELEMENTS // channels)
    blocks = ceil_div(size[-1], block)
    axes = (Covering(n, *rows_of(t)[:2]) for n, t in zip(dy.shape[2:], taps, strict=True))
    arguments = UnpoolArguments(gradients, indices, Fixed(channels), block, blocks, tuple(size), tuple(axes), matrices)
    kernel = Unpool(dy.type, I32 if math.prod(size) < 2**31 else I64, len(size), 4 * b.target.lanes(dy.type), epilogue)
    b.launch(kernel, arguments, batch * math.prod(size[:-1]) * blocks)


@register
class SpatialGradientEngine(CpuEngine):
    name = "cpu.spatial_grad"
    ops = (AvgPoolGrad, MaxPoolGrad, ResampleGrad)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.anchor
        assert isinstance(op, SpatialGrad)
        taps = [transposed(b, taps_of(b, op.forward, axis, n), n) for axis, n in enumerate(op.size)]
        if isinstance(op, MaxPoolGrad):
            _add_unpool(b, taps)
        else:
            add_windows(b, b.inputs[0], taps)
