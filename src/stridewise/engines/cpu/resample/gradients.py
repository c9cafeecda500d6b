"""The gradients of pooling, upsampling and padding. Each gathers through its operator's tables, transposed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.codegen import I32, I64, Index, Kernel, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, CpuEngine, even_block, numbered
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, as_matrix, bind_epilogue, channel_blocks
from stridewise.engines.cpu.resample.separable import add_windows
from stridewise.engines.procedure import Fixed, Ref, Table
from stridewise.engines.registry import register
from stridewise.engines.taps import Taps, pooling_taps, resampling_taps
from stridewise.ir.ops import AvgPoolGrad, EdgePad, MaxPoolGrad, Pool, ResampleGrad, SpatialGrad, Upsample


@dataclass(frozen=True)
class Unpool:
    """dx is the sum of dy over the windows whose maximum it was. An item is a run of pixels in one row of dx."""

    element: Type
    index_type: Type  # wide enough for a position within one channel
    rank: int
    width: int  # channels at a time
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        sizes, block = [k.size(f"size{axis}") for axis in range(self.rank)], k.size("block")
        line, part = k.unravel(k.item, [k.size("blocks")])
        sample, *outer = k.unravel(line, sizes[:-1])
        with k.loop(part * block, k.min((part + 1) * block, sizes[-1])) as last:
            row = line * sizes[-1] + last
            flat = (row - sample * math.prod(sizes)).to(self.index_type)

            def pixel(column: Index, lanes: int) -> None:
                self.epilogue.at(k, column, lanes)(self._sum(k, sample, [*outer, last], flat, column, lanes), row)

            channel_blocks(k, k.size("channels"), self.width, pixel)

    def _sum(
        self, k: Kernel, sample: Value, position: Sequence[Index], flat: Value, column: Index, lanes: int
    ) -> Value:
        total = k.var(k.constant(0, self.element.computed, lanes))

        def visit(window: Value, axis: int) -> None:
            if axis == self.rank:
                indices = (k.pointer("indices", I64) + window * k.size("indices_rows") + column).load(lanes)
                dy = (k.pointer("dy", self.element) + window * k.size("dy_rows") + column).load(lanes)
                total.value += k.select(indices.to(self.index_type).eq(flat), dy, 0)
                return
            starts = k.pointer(f"starts{axis}", I64) + position[axis]
            with k.loop(starts.load(), (starts + 1).load()) as tap:
                visit(window * k.size(f"extent{axis}") + (k.pointer(f"positions{axis}", I64) + tap).load(), axis + 1)

        visit(sample, 0)
        return total.value


def _add_unpool(b: Builder, taps: Sequence[Taps]) -> None:
    (dy, dy_rows), (indices, indices_rows) = (as_matrix(b, array, 1) for array in b.inputs[:2])
    batch, channels, *size = b.outputs[0].shape
    epilogue, arguments = bind_epilogue(b)
    block = even_block(size[-1], ITEM_ELEMENTS // channels)
    blocks = ceil_div(size[-1], block)
    arguments |= {"dy": dy.ref, "dy_rows": dy_rows, "indices": indices.ref, "indices_rows": indices_rows}
    arguments |= {"channels": Fixed(channels), "block": block, "blocks": blocks}
    arguments |= numbered("size", size) | numbered("extent", dy.shape[2:])
    for axis, table in enumerate(taps):
        arguments |= {f"starts{axis}": Ref(Table(table.starts)), f"positions{axis}": Ref(Table(table.positions))}
    kernel = Unpool(dy.type, I32 if math.prod(size) < 2**31 else I64, len(size), 4 * b.target.lanes(dy.type), epilogue)
    b.launch(kernel, arguments, batch * math.prod(size[:-1]) * blocks)


def _forward_taps(op: SpatialGrad, axis: int) -> Taps:
    if isinstance(op.forward, Upsample | EdgePad):
        return resampling_taps(op.forward, axis, op.size[axis])
    assert isinstance(op.forward, Pool)
    return pooling_taps(op.forward, axis, op.size[axis])


@register
class SpatialGradientEngine(CpuEngine):
    name = "cpu.spatial_grad"
    ops = (AvgPoolGrad, MaxPoolGrad, ResampleGrad)

    def add_launches(self, b: Builder) -> None:
        op = b.problem.anchor
        assert isinstance(op, SpatialGrad)
        taps = [_forward_taps(op, axis).transposed(extent) for axis, extent in enumerate(op.size)]
        if isinstance(op, MaxPoolGrad):
            _add_unpool(b, taps)
        else:
            add_windows(b, b.inputs[0], taps)
