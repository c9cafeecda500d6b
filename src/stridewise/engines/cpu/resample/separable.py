"""Operators that are linear and separable: upsampling, padding, and the gradients of those and of average pools.

Along each spatial dimension a table lists the taps of every output position, with a weight for each. The result is the
weighted sum over the product of those lists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import BOOL, F64, I32, I64, Address, Fixed, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder, even_block
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, channel_blocks
from stridewise.engines.cpu.elementwise.line_epilogue import bind_lines, walk
from stridewise.engines.cpu.loops import fitting_lanes, fixed_among
from stridewise.engines.cpu.resample.tables import ColumnTables, OpenTaps, by_columns, rows_of
from stridewise.engines.taps import Taps
from stridewise.layout.symbolic import Size, is_open, known, minimum, typical


class TapTables(NamedTuple):
    """`Taps`, as a kernel's argument."""

    positions: Address
    starts: Address = None
    weights: Address = None
    picks: bool = False  # is every output a copy of one input?
    pairs: bool = False  # does every output have two taps?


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


def _tables(taps: Taps | OpenTaps) -> TapTables:
    """Those that a kernel cannot do without."""
    starts, positions, weights = rows_of(taps)
    if taps.only_picks:
        return TapTables(positions, picks=True)
    pairs = (taps.counts == 2).all() if isinstance(taps, Taps) else taps.is_even and known(taps.width == 2)
    return TapTables(positions, starts, weights, pairs=bool(pairs))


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


def _taps_per_output(taps: Taps | OpenTaps) -> float:
    if isinstance(taps, Taps):
        return max(len(taps.positions) / len(taps.counts), 1)
    return max(typical(taps.entries) / max(typical(taps.outputs), 1), 1)


def _row_lanes(size: Size, extent: Size, vector: int) -> tuple[int, int]:
    """For the result's rows and for the input's. Open ones have a case for the typical lengths, and one for any."""
    lanes, row_lanes = fitting_lanes(typical(size), vector), fitting_lanes(typical(extent), 2 * vector)
    return (lanes, row_lanes) if minimum(size - lanes, extent - row_lanes) >= 0 else (1, 1)


def add_windows(b: Builder, x: Array, taps: Sequence[Taps | OpenTaps]) -> None:
    """The problem's first result, through its epilogue, from x [batch, channels, *space] and a table per dimension."""
    (batch, channels, *size), vector = b.outputs[0].shape, b.target.lanes(x.type)
    planar = is_open(channels) or channels == 1 or not known(x.strides[1] == 1)
    planes, channels = (channels, 1) if planar else (1, channels)
    along = planar and (isinstance(taps[-1], Taps) or taps[-1].width is not None)  # or one number at a time
    lanes, row_lanes = _row_lanes(size[-1], x.shape[-1], vector) if along else (4 * vector, 1)
    epilogue, matrices = bind_lines(b, planar, size[-1] if along else channels)
    pixels = int(4 * ITEM_ELEMENTS / (channels * math.prod(map(_taps_per_output, taps))))
    lines, buffered = batch * planes * math.prod(size[:-1]), along and len(size) > 1
    column_block = size[-1] if buffered else even_block(size[-1], pixels, lanes if along else 1)
    line_block, column_blocks = even_block(lines, pixels // column_block), ceil_div(size[-1], column_block)
    arguments = SeparableArguments(
        *(x.ref, x.strides[0], x.strides[1], (*x.strides[2:-1], fixed_among(x.strides[-1], (1,)))),
        *(x.shape[-1], planes, Fixed(channels), tuple(size), lines, line_block, column_block, column_blocks),
        tables=tuple(map(_tables, taps[:-1] if along else taps)),
        last=by_columns(b, taps[-1], lanes, x.dtype.accumulator) if along else None,
        epilogue=matrices,
    )
    kernel = PlanarWindows(x.type, lanes, epilogue, row_lanes) if along else Windows(x.type, lanes, epilogue)
    scratch = x.shape[-1] * x.type.computed.size if buffered else 0
    b.launch(kernel, arguments, ceil_div(lines, line_block) * column_blocks, scratch)
