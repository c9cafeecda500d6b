"""Pooling with vectors along the rows, for planar inputs and for those with too few channels to fill a vector."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import F64, I32, I64, Address, Int, Kernel, Pointer, Type, Value, Var
from stridewise.engines.cpu.elementwise.epilogue import Epilogue
from stridewise.engines.cpu.elementwise.line_epilogue import walk
from stridewise.engines.cpu.pool.by_window import CACHE_LINE, Lines, line_extents, line_start, prefetch_after
from stridewise.engines.cpu.pool.combine import Combine, State, picked
from stridewise.engines.cpu.pool.windows import SlideArguments, Span, repeat, span_of, visit

Buffers = Sequence[Pointer]  # one for each part of a state


def _load(buffers: Buffers, offset: Any, lanes: int) -> State:
    return tuple((buffer + offset).load(lanes) for buffer in buffers)


def _store(buffers: Buffers, offset: Any, state: State) -> None:
    for buffer, part in zip(buffers, state, strict=True):
        (buffer + offset).store(part)


def _side_by_side(states: Sequence[State]) -> State:
    return tuple(map(states[0][0].k.join, zip(*states, strict=True)))


class AdaptiveWindows(NamedTuple):
    starts: Address
    counts: Address


class RowArguments(NamedTuple):
    lines: Lines
    pitch: Int
    reach: Int
    runs: Int
    adaptive: AdaptiveWindows | None
    buffers: tuple[Int, ...]  # where in scratch, in words


def _last(a: RowArguments) -> SlideArguments:
    return a.lines.slides[-1]


@dataclass(frozen=True)
class RowPool:
    """An item is a block of lines and of positions in them, and takes two passes.

    The first combines, for each line, the input rows of its window into one padded row in scratch. The second pools
    along those rows, `pixels` outputs at a time. A scratch row has `lanes` spare elements at each end, which the first
    pass may overwrite. The second reads past a row's end, but uses nothing from there.
    """

    element: Type
    channels: int  # interleaved along a row
    lanes: int  # of the first pass; whole pixels if positions are wanted
    pixels: int
    stride: int | None  # where it is small and regular, so that a tap of all the windows is one load and a shuffle
    run: int  # otherwise each window is loaded on its own, so many taps at a time
    ragged: bool  # whether a window may end inside a run
    prefetches: int  # cache lines of the next item's input, for each vector of results
    combine: Combine
    epilogue: Epilogue

    def _start(self, a: RowArguments, output: Value) -> Value:
        """Where a window starts, perhaps in the padding. Adaptive ones have a table, unless their sizes are open."""
        if a.adaptive:
            return (a.adaptive.starts.cast(I32) + output).load().to(I64)
        if not _last(a).regular:
            return span_of(output.k, _last(a), output).first
        return output * _last(a).stride - (_last(a).padding if _last(a).padded else 0)

    def emit(self, k: Kernel) -> None:
        a = k.read(RowArguments)
        group, part = k.unravel(k.item, [a.lines.column_blocks])
        lines, block, pitch = a.lines.line_block, a.lines.column_block, a.pitch
        first_line, line_stop = group * lines, k.min((group + 1) * lines, a.lines.lines)
        stop = k.min((part + 1) * block, _last(a).outputs)
        first = k.min(part * block, stop - self.pixels)
        low, high = (self.channels * at for at in (self._start(a, first), self._start(a, stop - 1) + a.reach))
        # Scratch is addressed by the line and by the position in the input's row.
        shares = k.scratch(self.combine.total) + (0 - first_line)
        buffers = [
            (k.scratch(I64) + a.buffers[index]).cast(element) + (self.lanes - low - first_line * pitch)
            for index, element in enumerate(self.combine.types)
        ]
        cursor = k.var(a.lines.x.cast(self.element).address)  # the end of what has been read
        with walk(k, first_line, line_stop, line_extents(a.lines)) as (line, coordinates):
            source, spans = line_start(k, a.lines, self.element, coordinates)
            (shares + line).store(math.prod(span.share for span in spans))
            self._combine_rows(k, a, source, spans, [buffer + line * pitch for buffer in buffers], low, high, cursor)
        with k.loop(first, stop, self.pixels) as position:
            output = k.min(position, stop - self.pixels)
            counts = self._counts(k, a, output)
            pool = self._by_taps(k, a, output) if self.stride else self._by_windows(k, a, output, counts)
            share = self._share(k, a, output, counts)
            with k.loop(first_line, line_stop) as line:
                # Memory would otherwise stand idle during this pass.
                following, per_line = Pointer(cursor.value, self.element), CACHE_LINE // self.element.size
                prefetch_after(a.lines, following, self.prefetches * per_line)
                cursor.value = (following + self.prefetches * per_line).address
                state = pool([buffer + line * pitch for buffer in buffers])
                state = self.combine.divided(a.lines.results, state, share * (shares + line).load())
                self.combine.write(self.epilogue, a.lines.results, state, line, output * self.channels)

    def _combine_rows(
        self,
        k: Kernel,
        a: RowArguments,
        source: Pointer,
        spans: Sequence[Span],
        row: Buffers,
        low: Value,
        high: Value,
        cursor: Var,
    ) -> None:
        lanes, channels, extent = self.lanes, self.channels, _last(a).extent
        width, step = extent * channels, _last(a).step if channels == 1 else 1
        if _last(a).padded:
            for start, stop in ((low, 0), (width, high)):
                with k.loop(start, stop, lanes) as at:
                    _store(row, at, self.combine.neutral(k, lanes))
        with k.loop(k.max(low, 0), k.min(high, width), lanes) as position:
            at = k.min(position, width - lanes)
            offsets = [lane // channels for lane in range(lanes)]

            def emit(add: Callable[[State], None]) -> None:
                def tap(pointer: Pointer, flat: Any) -> None:
                    prefetch_after(a.lines, pointer, lanes)
                    cursor.value = pointer.address
                    add(self.combine.read(pointer.load(lanes, step), extent * flat + at // channels, offsets))

                visit(k, a.lines.slides, spans, source + at * step, tap)

            _store(row, at, self.combine.gather(k, lanes, emit, all(isinstance(span.count, int) for span in spans)))

    def _counts(self, k: Kernel, a: RowArguments, output: Value) -> Value:
        """The taps of each window."""
        if a.adaptive:
            return (a.adaptive.counts.cast(I32) + output).load(self.pixels)
        if not _last(a).regular:
            return k.vector([span_of(k, _last(a), output + pixel).count.to(I32) for pixel in range(self.pixels)])
        return k.unify(_last(a).taps)[0].to(I32).splat(self.pixels)

    def _share(self, k: Kernel, a: RowArguments, output: Value, counts: Value) -> Value:
        """The last dimension's share of each result's divisor."""
        share = counts
        if _last(a).padded:
            counted, extent, stride = _last(a).counted.to(F64), _last(a).extent.to(F64), _last(a).stride.to(F64)
            starts = k.fma(k.iota(F64, self.pixels), stride, self._start(a, output).to(F64))
            share = k.min(starts + counts.to(F64), extent + counted) - k.max(starts, -counted)
        return share.to(self.combine.total).shuffle(
            lane // self.channels for lane in range(self.pixels * self.channels)
        )

    def _by_taps(self, k: Kernel, a: RowArguments, output: Value) -> Callable[[Buffers], State]:
        """Pools at every position, and then picks every stride-th result."""
        assert self.stride is not None
        channels, spacing, taps = self.channels, self.stride * self.channels, _last(a).taps
        start, gap, lanes = (
            self._start(a, output) * channels,
            _last(a).dilation * channels,
            self.pixels * spacing,
        )

        piece = lanes & -lanes  # LLVM makes poor code for a length that is no power of two

        def pool_piece(row: Buffers, offset: Value) -> State:
            def emit(add: Callable[[State], None]) -> None:
                repeat(k, taps, lambda tap: add(_load(row, offset + tap * gap, piece)))

            return self.combine.gather(k, piece, emit, isinstance(taps, int))

        def pool(row: Buffers) -> State:
            state = _side_by_side([pool_piece(row, start + lane) for lane in range(0, lanes, piece)])
            return picked(state, (lane for lane in range(lanes) if lane % spacing < channels))

        return pool

    def _by_windows(self, k: Kernel, a: RowArguments, output: Value, counts: Value) -> Callable[[Buffers], State]:
        """Loads a run of each window, side by side, and at the end folds every run into one result."""
        channels, runs, slot = self.channels, a.runs, 1 << (self.channels - 1).bit_length()
        assert channels == slot or self.run == 1
        width, gap = self.run * slot, self.run * channels * _last(a).dilation
        starts = [self._start(a, output + pixel) * channels for pixel in range(self.pixels)]
        lanes = range(self.pixels * width)
        taps = k.vector([k.constant(lane % width // slot, I32) for lane in lanes])
        left = counts.shuffle(lane // width for lane in lanes) - taps

        def pool(row: Buffers) -> State:
            def emit(add: Callable[[State], None]) -> None:
                def one(index: Any) -> None:
                    moved = [buffer + index * gap for buffer in row]
                    state = _side_by_side([_load(moved, start, width) for start in starts])
                    done = k.unify(index * self.run)[0].to(I32)
                    add(self.combine.masked(state, left > done) if self.ragged else state)

                repeat(k, runs, one)

            state = self.combine.folded(self.combine.gather(k, len(lanes), emit, isinstance(runs, int)), self.run, slot)
            return picked(state, (lane for lane in range(self.pixels * slot) if lane % slot < channels))

        return pool
