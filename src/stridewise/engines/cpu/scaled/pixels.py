"""Rows of pixels as int16. A row becomes its words, up to a whole run, and then a float32 scale for each block.

The scale is 0 for a block of zeros, and NaN for one that is not finite or is out of range. No row affects another.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import F32, F64, I16, I32, Address, Fixed, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import Array, axes_of, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import ITEM_ELEMENTS, Builder
from stridewise.engines.cpu.product import staging
from stridewise.engines.cpu.scaled.blocks import PIXEL_NORM, RANGE, RUN, Blocks
from stridewise.ir.types import DType

_TOGETHER = 4  # rows, so that their sums and roots overlap
_ROUNDER = 1.5 * 2**23  # adding it leaves round(x) in the low bits of a float32


class Source(NamedTuple):
    rows: loops.Nest
    balance: Address
    blocks: Blocks
    rest: Int  # fixed: the channels after the last whole run


def scales_at(words: Index) -> Index:
    """In a row, in words."""
    return ceil_div(words, RUN // 2) * (RUN // 2)


def row_stride(blocks: Blocks) -> int:
    """In int16."""
    return 2 * staging.row_stride(scales_at(blocks.words) + blocks.number, DType.float32)


def source_of(x: Array, balance: Array) -> Source:
    """For [batch, channels, *space] with adjacent channels."""
    shape = (x.shape[0], *x.shape[2:])
    rows = x.at(0, shape, (x.strides[0], *x.strides[2:]))
    axes = axes_of([rows, rows._replace(layout=layout.contiguous(shape))], shape, leader=1)
    nest = loops.nest_of([rows], [axis._replace(strides=axis.strides[:1]) for axis in axes])
    return Source(nest, balance.ref, Blocks.of(x.shape[1]), Fixed(x.shape[1] % RUN))


class _Block(NamedTuple):
    """The same channels of several rows."""

    k: Kernel
    a: Source
    rows: Sequence[Pointer]
    first: Value

    def each_run(self, element: Type, use: Callable[[Index, list[Value]], None]) -> None:
        """`use(channel, runs)` with each row's balanced run. The last is filled up with zeros."""
        k, a, channels = self.k, self.a, self.a.blocks.channels

        def take(channel: Index, count: int) -> None:
            balance = (a.balance.cast(F32) + channel).load(count).to(element)
            runs = [(row + channel).load(count).to(element) * balance for row in self.rows]
            picks = [min(lane, count) for lane in range(RUN)]
            use(channel, [run.shuffle(picks, k.constant(0, element, count)) for run in runs])

        stop = self.first + a.blocks.size
        with k.loop(self.first, k.min(stop, channels - a.rest), RUN) as channel:
            take(channel, RUN)
        if a.rest:
            with k.when(stop >= channels):
                take(channels - a.rest, a.rest)

    def squares(self, element: Type, start: float = 0.0) -> Value:
        """Their sum, with a lane for each row."""
        k = self.k
        sums = [k.var(k.constant(start, element, RUN)) for _ in self.rows]

        def add(_: Index, runs: list[Value]) -> None:
            for total, run in zip(sums, runs, strict=True):
                total.value = k.fma(run, run, total.value)

        self.each_run(element, add)
        return k.vector([total.value.sum() for total in sums])

    def scales(self) -> Value:
        k = self.k
        squares = self.squares(F32, 2.0**-125)  # from zero, the sums of tiny numbers would be subnormal, and slow
        scales = k.var(k.intrinsic("sqrt", squares) * (1 / PIXEL_NORM))
        usual = (squares > 1 / RANGE) & (squares < RANGE)
        with k.rarely((~usual).any()):
            norms = k.intrinsic("sqrt", self.squares(F64))
            has_scale = norms.eq(0) | ((norms > 1 / RANGE) & (norms < RANGE))
            scales.value = k.select(usual, scales.value, k.select(has_scale, norms / PIXEL_NORM, math.nan).to(F32))
        return scales.value


@dataclass(frozen=True)
class Rounding:
    """In place of a `Staging`, or in a launch of its own."""

    def run(self, k: Kernel, a: Source, first: Index, stop: Index, rows: Pointer, stride: Index) -> None:
        """Rows `first` to `stop`, of which `rows` is the first's place."""
        with k.loop(first, stop, _TOGETHER) as top:
            numbers = [k.min(top + r, stop - 1) for r in range(_TOGETHER)]
            sources = [loops.outer_pointers(k, a.rows, [F32], number)[0] for number in numbers]
            places = [rows.cast(I16) + (number - first) * stride for number in numbers]
            with k.loop(a.blocks.number) as index:
                self._round(_Block(k, a, sources, index * a.blocks.size), places, scales_at(a.blocks.words) + index)

    def _round(self, block: _Block, places: Sequence[Pointer], scale_at: Index) -> None:
        k, scales = block.k, block.scales()
        factors = 1.0 / k.select(scales > 0, scales, 1.0)
        for r, place in enumerate(places):
            (place.cast(F32) + scale_at).store(scales[r])

        def store(channel: Index, runs: list[Value]) -> None:
            for r, (place, run) in enumerate(zip(places, runs, strict=True)):
                (place + channel).store(k.fma(run, factors[r], _ROUNDER).bitcast(I32))

        block.each_run(F32, store)

    def emit(self, k: Kernel) -> None:
        a = k.read(RoundingArguments)
        first = k.item * a.row_block
        self.run(k, a.source, first, k.min(first + a.row_block, a.rows), a.y.cast(I16) + first * a.stride, a.stride)


class RoundingArguments(NamedTuple):
    source: Source
    rows: Int
    row_block: Int
    y: Address
    stride: Int


def spaced(x: Array) -> layout.Layout:
    """Of x's rows once they are rounded, with the room after each as further channels."""
    return layout.channels_last((x.shape[0], row_stride(Blocks.of(x.shape[1])), *x.shape[2:]))


def rounded(b: Builder, x: Array, source: Source) -> Array:
    y, rows = b.temp(spaced(x), DType.int16), math.prod((x.shape[0], *x.shape[2:]))
    block = ceil_div(ITEM_ELEMENTS, x.shape[1] * _TOGETHER) * _TOGETHER
    b.launch(Rounding(), RoundingArguments(source, rows, block, y.ref, y.shape[1]), ceil_div(rows, block))
    return y
