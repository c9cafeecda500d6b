"""Operators that are linear and separable: upsampling, padding, and the gradients of those and of average pools.

Along each spatial dimension a table lists the taps of every output position, with a weight for each. The result is the
weighted sum over the product of those lists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise.codegen import BOOL, F64, I32, I64, Address, Fixed, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, channel_blocks
from stridewise.engines.cpu.elementwise.line_epilogue import bind_lines, walk
from stridewise.engines.cpu.loops import fitting_lanes
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.taps import Taps


class TapTables(NamedTuple):
    """`Taps`, as a kernel's argument."""

    positions: Address
    starts: Address = None
    weights: Address = None
    picks: bool = False  # is every output a copy of one input?
    pairs: bool = False  # does every output have two taps?


class ColumnTables(NamedTuple):
    """The last dimension's taps for `PlanarWindows`, with a row for each tap and a column for each output."""

    positions: Address
    picks: bool
    straight: Address = None  # if it picks, whether a vector from here reads neighbours
    weights: Address = None
    taps: Int = None
    ragged: bool = False
    counts: Address = None


class SeparableArguments(NamedTuple):
    x: Address
    x_sample: Int
    x_plane: Int
    x_strides: tuple[Int, ...]
    extent: Int
    planes: Int
    channels: Int
    sizes: tuple[Int, ...]
    lines: Int
    line_block: Int
    column_block: Int
    column_blocks: Int
    tables: tuple[TapTables, ...]
    last: ColumnTables | None
    epilogue: Matrices


def _tables(taps: Taps) -> TapTables:
    """Those that a kernel cannot do without."""
    if taps.only_picks:
        return TapTables(Ref(Table(taps.positions)), picks=True)
    positions, starts, weights = (Ref(Table(table)) for table in (taps.positions, taps.starts, taps.weights))
    return TapTables(positions, starts, weights, pairs=bool((taps.counts == 2).all()))


def _weighted(
    k: Kernel, a: SeparableArguments, source: Pointer, output: Sequence[Index], lanes: int, step: Index, axis: int = 0
) -> Value:
    """The sum over the leading dimensions' taps. Each dimension has its own partial sum, which keeps sums short."""
    if axis == len(output):
        return source.load(lanes, step)

    def inner(tap: Index) -> Value:
        position = (a.tables[axis].positions.cast(I64) + tap).load()
        return _weighted(k, a, source + position * a.x_strides[axis], output, lanes, step, axis + 1)

    def weight(tap: Index) -> Value:
        return (a.tables[axis].weights.cast(F64) + tap).load().to(source.type.computed)

    if a.tables[axis].picks:
        return inner(output[axis])
    if a.tables[axis].pairs:
        first = output[axis] * 2
        return k.fma(inner(first + 1), weight(first + 1), inner(first) * weight(first))
    total, starts = k.var(k.constant(0, source.type.computed, lanes)), a.tables[axis].starts.cast(I64) + output[axis]
    with k.loop(starts.load(), (starts + 1).load()) as tap:
        total.value = k.fma(inner(tap), weight(tap), total.value)
    return total.value


@dataclass(frozen=True)
class _Separable:
    """An item is a block of lines, and of positions in them. A line is all but the last coordinate of a result."""

    element: Type
    lanes: int
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        a = k.read(SeparableArguments)
        sizes = list(a.sizes)
        group, part = k.unravel(k.item, [a.column_blocks])
        lines, block = a.line_block, a.column_block
        stop = k.min((group + 1) * lines, a.lines)
        with walk(k, group * lines, stop, [a.planes, *sizes[:-1]]) as (line, (sample, plane, *output)):
            image = a.x.cast(self.element) + sample * a.x_sample + plane * a.x_plane
            self.line(k, a, image, output, line, part * block, k.min((part + 1) * block, sizes[-1]))

    def line(
        self,
        k: Kernel,
        a: SeparableArguments,
        image: Pointer,
        output: Sequence[Value],
        line: Value,
        first: Value,
        stop: Value,
    ) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Windows(_Separable):
    """Vectors hold channels."""

    def line(
        self,
        k: Kernel,
        a: SeparableArguments,
        image: Pointer,
        output: Sequence[Value],
        line: Value,
        first: Value,
        stop: Value,
    ) -> None:
        with k.loop(first, stop) as last:
            row = line * a.sizes[-1] + last

            def pixel(column: Index, lanes: int) -> None:
                self.epilogue.at(k, a.epilogue, column, lanes)(
                    _weighted(k, a, image + column, [*output, last], lanes, 1), row
                )

            channel_blocks(k, a.channels, self.lanes, pixel)


@dataclass(frozen=True)
class PlanarWindows(_Separable):
    """Vectors lie along a row. The leading dimensions are summed into a scratch row, and the last gathers from it."""

    row_lanes: int

    def line(
        self,
        k: Kernel,
        a: SeparableArguments,
        image: Pointer,
        output: Sequence[Value],
        line: Value,
        first: Value,
        stop: Value,
    ) -> None:
        row, step = image, a.x_strides[-1]
        if output:
            row, extent = k.scratch(self.element.computed), a.extent
            with k.loop(0, extent, self.row_lanes) as position:
                at = k.min(position, extent - self.row_lanes)
                (row + at).store(_weighted(k, a, image + at * step, output, self.row_lanes, step))
            step = 1
        with k.loop(first, stop, self.lanes) as position:
            column = k.min(position, stop - self.lanes)
            self.epilogue.at(k, a.epilogue, column, self.lanes)(self._gathered(k, a, row, step, column), line)

    def _gathered(self, k: Kernel, a: SeparableArguments, row: Pointer, step: Index, column: Value) -> Value:
        last = a.last
        assert last is not None
        lanes, compute, size = self.lanes, self.element.computed, a.sizes[-1]
        positions = last.positions.cast(I64) + column

        def gather(tap: Index) -> Value:
            return k.vector([(row + (positions + size * tap + lane).load() * step).load() for lane in range(lanes)])

        total = k.var(k.constant(0, compute, lanes))
        if last.picks:
            straight = (last.straight.cast(BOOL) + column).load()
            with k.when(straight):
                total.value = (row + positions.load() * step).load(lanes, step)
            with k.when(~straight):
                total.value = gather(0)
            return total.value
        with k.loop(last.taps) as tap:
            value = gather(tap)
            if last.ragged:
                value = k.select((last.counts.cast(I32) + column).load(lanes) > tap.to(I32), value, 0)
            total.value = k.fma(value, (last.weights.cast(compute) + size * tap + column).load(lanes), total.value)
        return total.value


def _by_columns(taps: Taps, lanes: int, compute: Type) -> ColumnTables:
    if taps.only_picks:
        breaks = np.concatenate(([0], np.cumsum(np.diff(taps.positions) != 1)))
        straight = breaks[lanes - 1 :] == breaks[: len(breaks) - lanes + 1]
        return ColumnTables(Ref(Table(taps.positions)), True, Ref(Table(straight)))
    counts = taps.counts
    present = np.arange(counts.max()) < counts[:, None]
    positions, weights = np.zeros(present.shape, np.int64), np.zeros(present.shape, f"f{compute.size}")
    positions[present], weights[present] = taps.positions, taps.weights
    tables = ColumnTables(Ref(Table(positions.T.copy())), False, None, Ref(Table(weights.T.copy())), present.shape[1])
    return tables if present.all() else tables._replace(ragged=True, counts=Ref(Table(counts.astype(np.int32))))


def add_windows(b: Builder, x: Array, taps: Sequence[Taps]) -> None:
    """The problem's first result, through its epilogue, from x [batch, channels, *space] and a table per dimension."""
    (batch, channels, *size), vector = b.outputs[0].shape, b.target.lanes(x.type)
    planar = channels == 1 or x.strides[1] != 1
    planes, channels = (channels, 1) if planar else (1, channels)
    lanes = fitting_lanes(size[-1], vector) if planar else 4 * vector
    epilogue, matrices = bind_lines(b, planar, size[-1] if planar else channels)
    reads = math.prod(max(len(table.positions) / count, 1) for table, count in zip(taps, size, strict=True))
    pixels, lines = int(4 * ITEM_ELEMENTS / (channels * reads)), batch * planes * math.prod(size[:-1])
    buffered = planar and len(size) > 1
    column_block = size[-1] if buffered else even_block(size[-1], pixels, lanes if planar else 1)
    line_block, column_blocks = even_block(lines, pixels // column_block), ceil_div(size[-1], column_block)
    arguments = SeparableArguments(
        *(x.ref, x.strides[0], x.strides[1], (*x.strides[2:-1], Fixed(1) if x.strides[-1] == 1 else x.strides[-1])),
        *(x.shape[-1], planes, Fixed(channels), tuple(size), lines, line_block, column_block, column_blocks),
        tables=tuple(map(_tables, taps[:-1] if planar else taps)),
        last=_by_columns(taps[-1], lanes, x.type.computed) if planar else None,
        epilogue=matrices,
    )
    kernel: _Separable = Windows(x.type, lanes, epilogue)
    if planar:
        kernel = PlanarWindows(x.type, lanes, epilogue, fitting_lanes(x.shape[-1], 2 * vector))
    scratch = x.shape[-1] * x.type.computed.size if buffered else 0
    b.launch(kernel, arguments, ceil_div(lines, line_block) * column_blocks, scratch)
