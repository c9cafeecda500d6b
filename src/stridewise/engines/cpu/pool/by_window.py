"""Pooling one window at a time, straight from the input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import I32, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, channel_blocks
from stridewise.engines.cpu.elementwise.line_epilogue import walk
from stridewise.engines.cpu.pool.combine import Combine, Results, State
from stridewise.engines.cpu.pool.windows import Slides, Span, span_of, visit

CACHE_LINE = 64


class Lines(NamedTuple):
    """The arguments of the kernels that go by lines."""

    x: Address
    sample_step: Int
    plane_step: Int
    slides: Slides
    results: Results
    channels: Int
    ahead: Int  # the distance to prefetch at
    planes: Int
    lines: Int
    line_block: Int
    column_block: Int
    column_blocks: Int


def prefetch_after(a: Lines, source: Pointer, lanes: int) -> None:
    """A window reads many short pieces in turn, more than the hardware can follow."""
    ahead = source + a.ahead
    for offset in range(0, lanes, CACHE_LINE // source.type.size):
        (ahead + offset).prefetch()


def line_extents(a: Lines) -> list[Any]:
    """A line is a sample, a plane, and an output position in every spatial dimension but the last."""
    return [a.planes, *(slide.outputs for slide in a.slides[:-1])]


def line_start(k: Kernel, a: Lines, element: Type, coordinates: Sequence[Value]) -> tuple[Pointer, list[Span]]:
    """The line's plane, and its windows in the leading dimensions."""
    sample, plane, *outputs = coordinates
    source = a.x.cast(element) + sample * a.sample_step + plane * a.plane_step
    return source, [span_of(k, slide, output) for slide, output in zip(a.slides, outputs, strict=False)]


def pool_across(
    combine: Combine, source: Pointer, slides: Slides, spans: Sequence[Span], lanes: int, lines: Lines | None = None
) -> State:
    """One window of `lanes` neighbouring channels. With `lines`, it prefetches."""

    def emit(add: Callable[[State], None]) -> None:
        def tap(pointer: Pointer, flat: Any) -> None:
            if lines:
                prefetch_after(lines, pointer, lanes)
            add(combine.read(pointer.load(lanes), flat, [0] * lanes))

        visit(source.k, slides, spans, source, tap)

    return combine.gather(source.k, lanes, emit, all(isinstance(span.count, int) for span in spans))


@dataclass(frozen=True)
class DirectPool:
    """An item is a block of lines and of positions in them. Vectors hold channels, or with `along` one wide window."""

    element: Type
    lanes: int
    along: bool
    combine: Combine
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        a = k.read(Lines)
        group, part = k.unravel(k.item, [a.column_blocks])
        lines, block, width = a.line_block, a.column_block, a.slides[-1].outputs
        stop = k.min((group + 1) * lines, a.lines)
        with walk(k, group * lines, stop, line_extents(a)) as (line, coordinates):
            source, leading = line_start(k, a, self.element, coordinates)
            with k.loop(part * block, k.min((part + 1) * block, width)) as output:
                spans = [*leading, span_of(k, a.slides[-1], output)]
                divisor, row = math.prod(span.share for span in spans), line * width + output

                def pool(column: Index, lanes: int) -> None:
                    if self.along:
                        state = self._along(k, a, source, spans)
                    else:
                        state = pool_across(self.combine, source + column, a.slides, spans, lanes, a)
                    self.combine.write(
                        self.epilogue, a.results, self.combine.divided(a.results, state, divisor), row, column
                    )

                channel_blocks(k, a.channels, self.lanes, pool)

    def _along(self, k: Kernel, a: Lines, source: Pointer, spans: Sequence[Span]) -> State:
        """The last vector of a run is masked, and moved back if it would leave the input."""
        lanes, (first, count, _), extent = self.lanes, spans[-1], a.slides[-1].extent
        stop = first + count
        rest = stop - count % lanes
        back = k.min(rest, extent - lanes)
        unread = (k.iota(I32, lanes) - (rest - back).to(I32)).within((stop - rest).to(I32))

        def emit(add: Callable[[State], None]) -> None:
            def run(row: Pointer, flat: Any) -> None:
                def read(at: Value) -> State:
                    return self.combine.read((row + at).load(lanes), extent * flat + at, range(lanes))

                with k.loop(first, rest, lanes) as at:
                    prefetch_after(a, row + at, lanes)
                    add(read(at))
                with k.when(rest < stop):
                    add(self.combine.masked(read(back), unread))

            visit(k, a.slides, spans[:-1], source, run)

        return self.combine.folded(self.combine.gather(k, lanes, emit, unrolled=False), lanes, 1)
