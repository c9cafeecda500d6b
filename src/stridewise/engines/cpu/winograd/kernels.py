"""The three kernels of Winograd convolution, in 1 to 3 dimensions.

The result is cut into tiles. Each tile's inputs are transformed to `positions` values a channel; at each position,
tiles times channels is one matrix product with the transformed weights; and the products are transformed back.
With a dilation of `gap`, a tile's inputs and outputs lie that far apart, and that many tiles interleave.

Transformed pixels are [position][rows of tiles][channels / 16][row][16], and transformed weights
[column block][position][panel][channel][width], so that the product reads each as one forward stream.
Channels are counted in words here. For floats, `verdicts` finds the results that the transforms have spoilt, and the
same item computes those again by `redo`.

8-bit operands are transformed into int16, two channels to a word. Products and their transform wrap around in int32,
which leaves a known multiple of the exact sum modulo 2**32. `Scheme.is_exact` says when that determines the sum.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import F32, I32, I64, U8, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, ceil_div
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, whole_or_ragged
from stridewise.engines.cpu.product.long_sums import Bound, Carry
from stridewise.engines.cpu.product.microkernel import Arithmetic, Lookahead, Tile
from stridewise.engines.cpu.winograd import redo, verdicts
from stridewise.engines.cpu.winograd.matrices import Filtering
from stridewise.engines.cpu.winograd.tiles import BYTE, CHUNK, SPAN, Scheme, Tiles, lines, locate, pixel, result_row


class FilterArguments(NamedTuple):
    """Weights before and after their transform. What a kernel has no use for is None."""

    panels: Address
    channels: Int
    weights: Address
    weight_stride: Int
    block_panels: Int
    weight_block_stride: Int


class ProductArguments(NamedTuple):
    tiles: Tiles
    filters: FilterArguments
    channel_rest: Int
    columns: Int
    run: Int
    blocks: Int
    product_stride: Int
    slab: Int | None  # of channels, if they take several
    lookahead: Int
    sparsity: Int
    redo: redo.Arguments | None  # for floats
    starts: Address | None  # of integer sums
    epilogue: Matrices


@dataclass(frozen=True)
class FilterTransform:
    """An item is one panel, [*taps][channel][width], for a run of channels."""

    axes: tuple[Filtering, ...]
    width: int
    flipped: bool
    arithmetic: Arithmetic
    compute: Type

    @property
    def taps(self) -> list[int]:
        return [axis.taps for axis in self.axes]

    def emit(self, k: Kernel) -> None:
        a = k.read(FilterArguments)
        panel, part = k.unravel(k.item, [ceil_div(a.channels, SPAN)])
        block, within = k.unravel(panel, [a.block_panels])
        destination = a.weights.cast(self.arithmetic.word) + block * a.weight_block_stride
        stop = k.min((part + 1) * SPAN, a.channels)
        self.transform(k, a, panel, destination + within * a.channels * self.width, part * SPAN, stop)

    def transform(
        self, k: Kernel, a: FilterArguments, panel: Index, destination: Pointer, first: Index, stop: Index
    ) -> None:
        """Those channels of one panel."""
        size, lanes = a.channels * self.width, k.target.lanes(self.compute)
        stored = TYPES[self.arithmetic.weight]
        source = a.panels.cast(self.arithmetic.word) + panel * size * math.prod(self.taps)
        with k.loop(first * self.width, stop * self.width, lanes // self.arithmetic.per_word) as at:
            order = list(itertools.product(*map(range, self.taps)))
            values = {
                tap: (source + at + size * index).cast(stored).load(lanes).to(self.compute)
                for index, tap in enumerate(order[::-1] if self.flipped else order)
            }
            self._transform(k, a, values, destination + at, 0, 0)

    def _transform(
        self, k: Kernel, a: FilterArguments, values: dict[Any, Value], destination: Pointer, position: int, axis: int
    ) -> None:
        if axis == len(self.taps):
            (destination + a.weight_stride * position).cast(TYPES[self.arithmetic.weight]).store(values[()])
            return
        size = self.axes[axis].size
        lines = {
            rest: self.axes[axis].filter([values[(tap, *rest)] for tap in range(self.taps[axis])])
            for rest in itertools.product(*map(range, self.taps[axis + 1 :]))
        }
        for point in range(size):
            self._transform(
                k,
                a,
                {rest: line[point] for rest, line in lines.items()},
                destination,
                position * size + point,
                axis + 1,
            )


def _in_chunk(chunk: Pointer, row: int, channel: int) -> Pointer:
    return chunk + (row * CHUNK + channel)


def transform_tile(k: Kernel, a: Tiles, scheme: Scheme, tile: Index, block: Pointer, row: Index) -> None:
    """Transform a tile's inputs into that row of a block. Channels come in whole chunks."""
    word, per_word, element = scheme.arithmetic.word, scheme.arithmetic.per_word, TYPES[scheme.arithmetic.pixel]
    channels, last, lanes = a.channels, len(scheme.axes) - 1, k.target.lanes(word)
    sample, corner = locate(k, a, scheme, k.min(tile, a.tile_count - 1))
    staged = k.stack(word, scheme.positions * SPAN)
    peaks = verdicts.Peaks(k, scheme) if scheme.element.is_float else None
    group, within = k.unravel(row, [scheme.rows])
    destination = block + group * (scheme.rows * ceil_div(channels, CHUNK) * CHUNK) + within * CHUNK

    def read(source: Pointer, offset: Index, is_x: bool) -> Value:
        if not is_x:
            return (source + offset).cast(element).load(lanes * per_word)
        value = (source + offset * per_word).load(lanes * per_word).to(element)
        return value - BYTE if scheme.element is U8 else value

    with k.loop(0, channels, SPAN) as first:
        count = k.min(SPAN, channels - first)
        for axis in range(last, -1, -1):
            with lines(k, scheme.sizes, scheme, axis) as (at, position):
                points = [position + point * scheme.stride(axis) for point in range(scheme.sizes[axis])]
                slots = [staged + point * SPAN for point in points]
                sources = (
                    [
                        pixel(k, a, scheme, sample, corner, [*at[:last], point]) + first * per_word
                        for point in range(len(points))
                    ]
                    if axis == last
                    else slots
                )
                targets = [destination + point * a.block_stride + first * scheme.rows for point in points]
                watching = peaks.watch(points, first) if peaks and axis == last else contextlib.nullcontext()
                with watching as see, k.loop(0, count, CHUNK) as chunk:
                    for lane in range(0, CHUNK, lanes):
                        values = [read(source, chunk + lane, axis == last) for source in sources]
                        if see:
                            see(values)
                        results = scheme.axes[axis].data(values)
                        for slot, target, result in zip(slots, targets, results, strict=True):
                            place = slot + chunk + lane if axis else target + chunk * scheme.rows + lane
                            place.cast(element).store(result)
    if peaks:
        peaks.judge(_verdicts_of(a, scheme, block, row))


def _verdicts_of(a: Tiles, scheme: Scheme, block: Pointer, row: Index) -> Pointer:
    return block + a.block_stride * scheme.positions + row * scheme.tile_outputs


def _transforms(a: Tiles) -> Value | bool:
    return True if (flag := a.untransformed) is None else flag.cast(I64).load().eq(0)


@dataclass(frozen=True)
class DataTransform:
    """An item is one tile."""

    scheme: Scheme

    def emit(self, k: Kernel) -> None:
        a = k.read(Tiles)
        block, row = k.unravel(k.item, [a.block])
        transformed = a.transformed.cast(self.scheme.arithmetic.word) + block * a.block_stride * self.scheme.slabs
        with k.when(_transforms(a)):
            transform_tile(k, a, self.scheme, k.item, transformed, row)


@dataclass(frozen=True)
class Product:
    """An item is a block of tiles times a run of column blocks, through to the result.

    Without `transformed` it transforms its own tiles first, and they never leave the core's cache.
    With `filters` it does the same for each column block's weights.
    The last column block has `ragged` columns, if that is not 0.
    """

    scheme: Scheme
    ragged: int
    filters: FilterTransform | None
    epilogue: Epilogue
    bound: Bound | None

    def emit(self, k: Kernel) -> None:
        a = k.read(ProductArguments)
        scheme, block, run = self.scheme, a.tiles.block, a.run
        column_part, part = k.unravel(k.item, [a.blocks])
        first = part * block
        count = k.min(block, a.tiles.tile_count - first)
        word = scheme.arithmetic.word
        products, size = k.scratch(word), a.tiles.block_stride * scheme.slabs
        if (transformed := a.tiles.transformed) is not None:
            pixels = transformed.cast(word) + part * size
        else:
            pixels = products + a.product_stride * scheme.positions
            with k.when(_transforms(a.tiles)), k.loop(ceil_div(count, scheme.rows) * scheme.rows) as row:
                transform_tile(k, a.tiles, scheme, first + row, pixels, row)
        with k.loop(column_part * run, k.min((column_part + 1) * run, ceil_div(a.columns, scheme.columns))) as index:
            column = index * scheme.columns
            left = a.columns - column
            columns = k.min(left, scheme.columns)
            spoilt = redo.Pixels(k, a.tiles, a.redo, scheme) if a.redo else None
            with k.when(_transforms(a.tiles)):
                weights = self._weights(k, a, products + a.product_stride * scheme.positions, index, columns)
                self._multiply(k, a, pixels, weights, products, ceil_div(count, scheme.rows), columns)
                for known in whole_or_ragged(k, left, scheme.columns, self.ragged):
                    with k.loop(count) as row:
                        factors = _verdicts_of(a.tiles, scheme, pixels, row)
                        sizes = self._finish(k, a, products + row * scheme.columns, factors, first + row, column, known)
                        if spoilt:
                            spoilt.add(first + row, verdicts.spoilt(k, scheme, sizes, factors))
            if spoilt:
                with k.when(a.tiles.untransformed.cast(I64).load().ne(0)), k.loop(count) as row:
                    spoilt.add(first + row, k.constant(-1, I64))
                spoilt.multiply(products, column, columns)
                for known in whole_or_ragged(k, left, scheme.columns, self.ragged):
                    spoilt.finish(products, self.epilogue, a.epilogue, column, known)

    def _weights(self, k: Kernel, a: ProductArguments, room: Pointer, index: Value, columns: Value) -> Pointer:
        """Those of one column block, transformed."""
        scheme = self.scheme
        if not self.filters:
            return a.filters.weights.cast(room.type) + index * a.filters.weight_stride * scheme.positions
        with k.loop(0, columns, scheme.width) as within:
            panel = (index * scheme.columns + within) // scheme.width
            self.filters.transform(k, a.filters, panel, room + within * a.tiles.channels, 0, a.tiles.channels)
        return room

    def _multiply(
        self,
        k: Kernel,
        a: ProductArguments,
        pixels: Pointer,
        weights: Pointer,
        products: Pointer,
        groups: Value,
        columns: Value,
    ) -> None:
        """A `slab` of a panel's channels stays in the cache for all groups of tiles."""
        scheme, channels, slab = self.scheme, a.tiles.channels, a.slab
        rows, width, lanes = scheme.rows, scheme.width, k.target.lanes(products.type)
        ragged = ceil_div(self.ragged % width, lanes) * lanes % width
        with k.loop(scheme.positions) as position, k.loop(0, columns, width) as column:
            with k.loop(1) if slab is None else k.loop(0, channels, slab) as first:
                count = channels if slab is None else k.min(slab, channels - first)
                panel = weights + position * a.filters.weight_stride + column * channels + first * width
                ahead = Lookahead(k, panel + a.lookahead, width * panel.type.size, groups, a.sparsity)
                source = pixels + position * a.tiles.block_stride + first * rows
                for known in whole_or_ragged(k, columns - column, width, ragged):
                    with k.loop(groups) as group:
                        tile = Tile(k, scheme.arithmetic, rows, known)
                        chunks = source + group * (rows * ceil_div(channels, CHUNK) * CHUNK)
                        self._accumulate(k, a, tile, chunks, panel, count, ahead)
                        start = products + position * a.product_stride + group * (rows * scheme.columns) + column
                        places = [start + (r * scheme.columns + v) for r in range(rows) for v in tile.offsets]
                        with k.when(first > 0):
                            for total, place in zip(tile.sums, places, strict=True):
                                total.value += place.load(lanes)
                        for total, place in zip(tile.sums, places, strict=True):
                            place.store(total.value)

    def _accumulate(
        self,
        k: Kernel,
        a: ProductArguments,
        tile: Tile,
        chunks: Pointer,
        panel: Pointer,
        count: Value,
        ahead: Lookahead,
    ) -> None:
        rows, width, whole = self.scheme.rows, self.scheme.width, count & -CHUNK

        def accumulate(start: Index, depth: int) -> None:
            if self.scheme.arithmetic.unroll(k.target) == 1:
                with k.loop(depth) as at:
                    ahead.advance(1)
                    word = functools.partial(_in_chunk, chunks + start * rows + at)
                    tile.accumulate(word, panel + (start + at) * width, width, 1)
                return
            for c in range(0, depth, 4):
                ahead.advance(min(4, depth - c))
                word = functools.partial(_in_chunk, chunks + start * rows + c)
                tile.accumulate(word, panel + start * width + c * width, width, min(4, depth - c))
                tile.pin()

        carry = Carry(k, self.bound, tile.sums)
        with carry.steps(count, whole, CHUNK) as start:
            accumulate(start, CHUNK)
        with k.when(a.slab is None or whole < count):
            accumulate(whole, a.channel_rest)
        carry.finish()

    def _finish(
        self,
        k: Kernel,
        a: ProductArguments,
        products: Pointer,
        factors: Pointer,
        tile: Index,
        column: Value,
        columns: int,
    ) -> Pointer:
        """Transform one tile back, and put it through the epilogue. Gives each output's sum of magnitudes."""
        scheme, last = self.scheme, len(self.scheme.axes) - 1
        lanes = min(k.target.lanes(products.type), columns)
        sample, corner = locate(k, a.tiles, scheme, tile)
        staged, sizes = k.stack(products.type, scheme.positions * scheme.columns), k.stack(F32, scheme.tile_outputs)
        sizes.store(k.constant(0, F32, scheme.tile_outputs))
        gaps = [a.tiles.walk.axes[axis].gap for axis in range(last + 1)]
        inside = [
            k.min(m, ceil_div(a.tiles.walk.axes[axis].outputs - at, gaps[axis]))
            for axis, (m, at) in enumerate(zip(scheme.outputs, corner, strict=True))
        ]
        for axis in range(last + 1):
            with lines(k, [*inside[:axis], *scheme.sizes[axis:]], scheme, axis) as (at, position):
                points = [position + point * scheme.stride(axis) for point in range(scheme.sizes[axis])]
                slots = [staged + point * scheme.columns for point in points]
                sources = slots if axis else [products + point * a.product_stride for point in points]
                row = result_row(a.tiles, sample, [c + i * gap for c, i, gap in zip(corner, at, gaps, strict=True)])
                line = sum(i * math.prod(scheme.outputs[d + 1 :]) for d, i in enumerate(at))
                totals = [k.var(k.constant(0, F32, lanes)) for _ in range(scheme.outputs[last])]
                with k.loop(0, columns, lanes) as start:
                    # The last pass may overlap its vectors; the others work in place, and so run over instead.
                    offset = k.min(start, columns - lanes) if axis == last and columns % lanes else start
                    results = scheme.axes[axis].output([(source + offset).load(lanes) for source in sources])
                    if axis < last:
                        for slot, result in zip(slots, results, strict=False):
                            (slot + offset).store(result)
                        continue
                    finish = self.epilogue.at(k, a.epilogue, column + offset, lanes)
                    if (starts := a.starts) is None:  # adding 0 turns a negative zero into eager's
                        results = [k.fma(r, (factors + line + i).load(), 0.0) for i, r in enumerate(results)]
                        for total, result in zip(totals, results, strict=True):
                            total.value += abs(result)
                    else:
                        first_sums = (starts.cast(I32) + column + offset).load(lanes)
                        results = [(scheme.unscaled(r) + first_sums).to(self.epilogue.compute) for r in results]
                    for index, result in enumerate(results):
                        with k.when(inside[last] > index if index else True):
                            finish(result, row + index * gaps[last])
                if axis == last and a.starts is None:
                    (sizes + line).store(verdicts.each_reduced([total.value for total in totals], Value.__add__))
        return sizes
