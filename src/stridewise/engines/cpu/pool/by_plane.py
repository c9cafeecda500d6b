"""Pooling of planar images too small for vectors along a row, with a plane in each lane."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Int, Kernel, Pointer, Type, Value
from stridewise.engines.cpu.elementwise.epilogue import Epilogue
from stridewise.engines.cpu.elementwise.line_epilogue import walk
from stridewise.engines.cpu.elementwise.pointwise import transposed
from stridewise.engines.cpu.pool.by_window import CACHE_LINE, pool_across
from stridewise.engines.cpu.pool.combine import Combine, Results
from stridewise.engines.cpu.pool.windows import Slides, span_of

SIDE = 8  # of the squares that are transposed in registers


class PlaneArguments(NamedTuple):
    x: Address
    slides: Slides
    results: Results
    planes: Int
    area: Int
    outputs: Int  # of one plane
    block: Int
    buffers: tuple[Int, ...]  # where in scratch, in words


@dataclass(frozen=True)
class PlanePool:
    """An item is a block of dense planes. `lanes` of them are transposed into scratch, pooled, and gathered back.

    The last group of planes, and the last vector of anything, is moved back so that it fits.
    """

    element: Type
    lanes: int
    pixels: int  # results of one plane that are written at a time
    combine: Combine
    epilogue: Epilogue

    def emit(self, k: Kernel) -> None:
        a = k.read(PlaneArguments)
        block, planes, area, lanes = a.block, a.planes, a.area, self.lanes
        image = k.scratch(self.element.computed)
        pooled = [(k.scratch(I64) + a.buffers[i]).cast(element) for i, element in enumerate(self.combine.types)]
        extents, results = [slide.outputs for slide in a.slides[1:]], a.outputs
        with k.loop(k.item * block, k.min((k.item + 1) * block, planes), lanes) as position:
            first = k.min(position, planes - lanes)
            self._transpose(k, a.x.cast(self.element) + first * area, image, area)
            with walk(k, k.constant(0, I64), results, extents) as (result, outputs):
                spans = [span_of(k, a.slides[axis], output) for axis, output in enumerate(outputs)]
                state = pool_across(self.combine, image, a.slides, spans, lanes)
                state = self.combine.divided(a.results, state, math.prod(span.share for span in spans))
                for buffer, part in zip(pooled, state, strict=True):
                    (buffer + result * lanes).store(part)
            with k.loop(0, results, self.pixels) as start:
                column = k.min(start, results - self.pixels)
                self._write(k, a, [buffer + column * lanes for buffer in pooled], first, column)

    def _write(self, k: Kernel, a: PlaneArguments, pooled: Sequence[Pointer], first: Value, column: Value) -> None:
        """`pixels` results of each plane."""
        if self.pixels != SIDE:
            with k.loop(self.lanes) as lane:
                state = tuple((buffer + lane).load(self.pixels, self.lanes) for buffer in pooled)
                self.combine.write(self.epilogue, a.results, state, first + lane, column)
            return
        with k.loop(0, self.lanes, SIDE) as plane:
            squares = [[(buffer + plane + row * self.lanes).load(SIDE) for row in range(SIDE)] for buffer in pooled]
            for lane, state in enumerate(zip(*map(transposed, squares), strict=True)):
                self.combine.write(self.epilogue, a.results, state, first + plane + lane, column)

    def _transpose(self, k: Kernel, source: Pointer, image: Pointer, area: Value) -> None:
        following = k.var(area * self.lanes)  # the next group, which is asked for in order as this one is read
        with k.loop(0, self.lanes, SIDE) as plane, k.loop(0, area, SIDE) as position:
            at = k.min(position, area - SIDE)
            for offset in range(0, SIDE * SIDE, CACHE_LINE // self.element.size):
                (source + following.value + offset).prefetch(2)
            following.value += SIDE * SIDE
            square = [(source + area * (plane + row) + at).load(SIDE) for row in range(SIDE)]
            for row, vector in enumerate(transposed(square)):
                (image + (at + row) * self.lanes + plane).store(vector)
