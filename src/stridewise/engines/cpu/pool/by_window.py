"""Pooling one window at a time, straight from the input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.codegen import I32, Index, Kernel, Pointer, Type, Value
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, channel_blocks
from stridewise.engines.cpu.elementwise.line_epilogue import walk
from stridewise.engines.cpu.pool.combine import Combine, State
from stridewise.engines.cpu.pool.windows import Span, span_of, visit

CACHE_LINE = 64


def prefetch_after(source: Pointer, lanes: int) -> None:
    """A window reads many short pieces in turn, more than the hardware can follow."""
    ahead = source + source.k.size("ahead")
    for offset in range(0, lanes, CACHE_LINE // source.type.size):
        (ahead + offset).prefetch()


def line_extents(k: Kernel, rank: int) -> list[Any]:
    """A line is a sample, a plane, and an output position in every spatial dimension but the last."""
    return [k.size("planes"), *(k.size(f"outputs{axis}") for axis in range(rank - 1))]


def line_start(k: Kernel, element: Type, coordinates: Sequence[Value]) -> tuple[Pointer, list[Span]]:
    """The line's plane, and its windows in the leading dimensions."""
    sample, plane, *outputs = coordinates
    source = k.pointer("x", element) + sample * k.size("sample_step") + plane * k.size("plane_step")
    return source, [span_of(k, axis, output) for axis, output in enumerate(outputs)]


def pool_across(combine: Combine, source: Pointer, spans: Sequence[Span], lanes: int, prefetch: bool = True) -> State:
    """One window of `lanes` neighbouring channels."""

    def emit(add: Callable[[State], None]) -> None:
        def tap(pointer: Pointer, flat: Any) -> None:
            if prefetch:
                prefetch_after(pointer, lanes)
            add(combine.read(pointer.load(lanes), flat, [0] * lanes))

        visit(source.k, spans, source, tap)

    return combine.gather(source.k, lanes, emit, all(isinstance(span.count, int) for span in spans))


@dataclass(frozen=True)
class DirectPool:
    """An item is a block of lines and of positions in them. Vectors hold channels, or with `along` one wide window."""

    element: Type
    rank: int
    lanes: int
    along: bool
    combine: Combine
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        group, part = k.unravel(k.item, [k.size("column_blocks")])
        lines, block, width = k.size("line_block"), k.size("column_block"), k.size(f"outputs{self.rank - 1}")
        stop = k.min((group + 1) * lines, k.size("lines"))
        with walk(k, group * lines, stop, line_extents(k, self.rank)) as (line, coordinates):
            source, leading = line_start(k, self.element, coordinates)
            with k.loop(part * block, k.min((part + 1) * block, width)) as output:
                spans = [*leading, span_of(k, self.rank - 1, output)]
                divisor, row = math.prod(span.share for span in spans), line * width + output

                def pool(column: Index, lanes: int) -> None:
                    if self.along:
                        state = self._along(k, source, spans)
                    else:
                        state = pool_across(self.combine, source + column, spans, lanes)
                    self.combine.write(self.epilogue, self.combine.divided(state, divisor), row, column)

                channel_blocks(k, k.size("channels"), self.lanes, pool)

    def _along(self, k: Kernel, source: Pointer, spans: Sequence[Span]) -> State:
        """The last vector of a run is masked, and moved back if it would leave the input."""
        lanes, (first, count, _), extent = self.lanes, spans[-1], k.size(f"extent{self.rank - 1}")
        stop = first + count
        rest = stop - count % lanes
        back = k.min(rest, extent - lanes)
        unread = (k.iota(I32, lanes) - (rest - back).to(I32)).within((stop - rest).to(I32))

        def emit(add: Callable[[State], None]) -> None:
            def run(row: Pointer, flat: Any) -> None:
                def read(at: Value) -> State:
                    return self.combine.read((row + at).load(lanes), extent * flat + at, range(lanes))

                with k.loop(first, rest, lanes) as at:
                    prefetch_after(row + at, lanes)
                    add(read(at))
                with k.when(rest < stop):
                    add(self.combine.masked(read(back), unread))

            visit(k, spans[:-1], source, run)

        return self.combine.folded(self.combine.gather(k, lanes, emit, unrolled=False), lanes, 1)
