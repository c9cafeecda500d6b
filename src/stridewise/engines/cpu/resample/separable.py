"""Operators that are linear and separable: upsampling, padding, and the gradients of those and of average pools.

Along each spatial dimension a table lists the taps of every output position, with a weight for each. The result is the
weighted sum over the product of those lists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.codegen import BOOL, F64, I32, I64, Index, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, even_block, numbered
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, channel_blocks
from stridewise.engines.cpu.elementwise.line_epilogue import bind_lines, walk
from stridewise.engines.cpu.loops import fitting_lanes
from stridewise.engines.procedure import Fixed, Ref, Table
from stridewise.engines.taps import Taps


def _weighted(k: Kernel, source: Pointer, output: Sequence[Index], lanes: int, step: Index, axis: int = 0) -> Value:
    """The sum over the leading dimensions' taps. Each dimension has its own partial sum, which keeps sums short."""
    if axis == len(output):
        return source.load(lanes, step)

    def inner(tap: Index) -> Value:
        position = (k.pointer(f"positions{axis}", I64) + tap).load()
        return _weighted(k, source + position * k.size(f"x_stride{axis}"), output, lanes, step, axis + 1)

    def weight(tap: Index) -> Value:
        return (k.pointer(f"weights{axis}", F64) + tap).load().to(source.type.computed)

    if not k.has(f"weights{axis}"):
        return inner(output[axis])
    if k.has(f"taps{axis}"):
        first = output[axis] * 2
        return k.fma(inner(first + 1), weight(first + 1), inner(first) * weight(first))
    total, starts = k.var(k.constant(0, source.type.computed, lanes)), k.pointer(f"starts{axis}", I64) + output[axis]
    with k.loop(starts.load(), (starts + 1).load()) as tap:
        total.value = k.fma(inner(tap), weight(tap), total.value)
    return total.value


@dataclass(frozen=True)
class _Separable:
    """An item is a block of lines, and of positions in them. A line is all but the last coordinate of a result."""

    element: Type
    rank: int
    lanes: int
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        sizes = [k.size(f"size{axis}") for axis in range(self.rank)]
        group, part = k.unravel(k.item, [k.size("column_blocks")])
        lines, block = k.size("line_block"), k.size("column_block")
        stop = k.min((group + 1) * lines, k.size("lines"))
        with walk(k, group * lines, stop, [k.size("planes"), *sizes[:-1]]) as (line, (sample, plane, *output)):
            image = k.pointer("x", self.element) + sample * k.size("x_sample") + plane * k.size("x_plane")
            self.line(k, image, output, line, part * block, k.min((part + 1) * block, sizes[-1]))

    def line(self, k: Kernel, image: Pointer, output: Sequence[Value], line: Value, first: Value, stop: Value) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Windows(_Separable):
    """Vectors hold channels."""

    def line(self, k: Kernel, image: Pointer, output: Sequence[Value], line: Value, first: Value, stop: Value) -> None:
        with k.loop(first, stop) as last:
            row = line * k.size(f"size{self.rank - 1}") + last

            def pixel(column: Index, lanes: int) -> None:
                self.epilogue.at(k, column, lanes)(_weighted(k, image + column, [*output, last], lanes, 1), row)

            channel_blocks(k, k.size("channels"), self.lanes, pixel)


@dataclass(frozen=True)
class PlanarWindows(_Separable):
    """Vectors lie along a row. The leading dimensions are summed into a scratch row, and the last gathers from it."""

    row_lanes: int

    def line(self, k: Kernel, image: Pointer, output: Sequence[Value], line: Value, first: Value, stop: Value) -> None:
        row, step = image, k.size(f"x_stride{self.rank - 1}")
        if output:
            row, extent = k.scratch(self.element.computed), k.size("extent")
            with k.loop(0, extent, self.row_lanes) as position:
                at = k.min(position, extent - self.row_lanes)
                (row + at).store(_weighted(k, image + at * step, output, self.row_lanes, step))
            step = 1
        with k.loop(first, stop, self.lanes) as position:
            column = k.min(position, stop - self.lanes)
            self.epilogue.at(k, column, self.lanes)(self._gathered(k, row, step, column), line)

    def _gathered(self, k: Kernel, row: Pointer, step: Index, column: Value) -> Value:
        """The last dimension's tables have a row for each tap, and a column for each output."""
        lanes, compute, size = self.lanes, self.element.computed, k.size(f"size{self.rank - 1}")
        positions = k.pointer("positions", I64) + column

        def gather(tap: Index) -> Value:
            return k.vector([(row + (positions + size * tap + lane).load() * step).load() for lane in range(lanes)])

        total = k.var(k.constant(0, compute, lanes))
        if k.has("straight"):
            straight = (k.pointer("straight", BOOL) + column).load()
            with k.when(straight):
                total.value = (row + positions.load() * step).load(lanes, step)
            with k.when(~straight):
                total.value = gather(0)
            return total.value
        with k.loop(k.size("taps")) as tap:
            value = gather(tap)
            if k.has("counts"):
                value = k.select((k.pointer("counts", I32) + column).load(lanes) > tap.to(I32), value, 0)
            total.value = k.fma(value, (k.pointer("weights", compute) + size * tap + column).load(lanes), total.value)
        return total.value


def _by_columns(taps: Taps, lanes: int, compute: Type) -> dict[str, Any]:
    """The last dimension's tables for `PlanarWindows`."""
    if taps.only_picks:
        breaks = np.concatenate(([0], np.cumsum(np.diff(taps.positions) != 1)))
        straight = breaks[lanes - 1 :] == breaks[: len(breaks) - lanes + 1]
        return {"positions": Ref(Table(taps.positions)), "straight": Ref(Table(straight))}
    counts = taps.counts
    present = np.arange(counts.max()) < counts[:, None]
    positions, weights = np.zeros(present.shape, np.int64), np.zeros(present.shape, f"f{compute.size}")
    positions[present], weights[present] = taps.positions, taps.weights
    tables = {"positions": positions.T.copy(), "weights": weights.T.copy()}
    tables |= {} if present.all() else {"counts": counts.astype(np.int32)}
    return {name: Ref(Table(table)) for name, table in tables.items()} | {"taps": present.shape[1]}


def add_windows(b: Builder, x: Array, taps: Sequence[Taps]) -> None:
    """The problem's first result, through its epilogue, from x [batch, channels, *space] and a table per dimension."""
    (batch, channels, *size), vector = b.outputs[0].shape, b.target.lanes(x.type)
    planar = channels == 1 or x.strides[1] != 1
    planes, channels = (channels, 1) if planar else (1, channels)
    lanes = fitting_lanes(size[-1], vector) if planar else 4 * vector
    epilogue, arguments = bind_lines(b, planar, size[-1] if planar else channels)
    reads = math.prod(max(len(table.positions) / count, 1) for table, count in zip(taps, size, strict=True))
    pixels, lines = int(4 * ITEM_ELEMENTS / (channels * reads)), batch * planes * math.prod(size[:-1])
    buffered = planar and len(size) > 1
    column_block = size[-1] if buffered else even_block(size[-1], pixels, lanes if planar else 1)
    line_block, column_blocks = even_block(lines, pixels // column_block), ceil_div(size[-1], column_block)
    arguments |= {"x": x.ref, "x_sample": x.strides[0], "x_plane": x.strides[1], "extent": x.shape[-1]}
    arguments |= {"planes": planes, "channels": Fixed(channels), "lines": lines, "line_block": line_block}
    arguments |= {"column_block": column_block, "column_blocks": column_blocks} | numbered("size", size)
    arguments |= numbered("x_stride", (*x.strides[2:-1], Fixed(1) if x.strides[-1] == 1 else x.strides[-1]))
    for axis, table in enumerate(taps[:-1] if planar else taps):
        arguments |= table.arguments(axis)
    kernel: _Separable = Windows(x.type, len(size), lanes, epilogue)
    if planar:
        arguments |= _by_columns(taps[-1], lanes, x.type.computed)
        kernel = PlanarWindows(x.type, len(size), lanes, epilogue, fitting_lanes(x.shape[-1], 2 * vector))
    scratch = x.shape[-1] * x.type.computed.size if buffered else 0
    b.launch(kernel, arguments, ceil_div(lines, line_block) * column_blocks, scratch)
