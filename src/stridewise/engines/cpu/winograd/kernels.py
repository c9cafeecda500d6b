"""The three kernels of Winograd convolution, in 1 to 3 dimensions.

The result is cut into tiles. Each tile's inputs are transformed to `positions` values a channel; at each position,
tiles times channels is one matrix product with the transformed weights; and the products are transformed back.
With a dilation of `gap`, a tile's inputs and outputs lie that far apart, and that many tiles interleave.

Transformed pixels are [position][rows of tiles][channels / 16][row][16], and transformed weights
[column block][position][panel][channel][width], so that the product reads each as one forward stream.
Channels are counted in words here.

8-bit operands are transformed into int16, two channels to a word. Products and their transform wrap around in int32,
which leaves a known multiple of the exact sum modulo 2**32. `Scheme.is_exact` says when that determines the sum.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import I32, I64, U8, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import TYPES, ceil_div
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices, whole_or_ragged
from stridewise.engines.cpu.product.form import Walk
from stridewise.engines.cpu.product.long_sums import Bound, Carry
from stridewise.engines.cpu.product.microkernel import Arithmetic, Lookahead, Tile
from stridewise.engines.cpu.winograd.matrices import Filtering

CHUNK = 16  # channels that lie together in transformed pixels: a cache line
SPAN = 64  # channels that one pass of a transform covers, so that a tile's values stay in L1
_BYTE = 128  # the largest magnitude of a weight, and of a pixel once it is signed


@dataclass(frozen=True)
class Scheme:
    """A filtering for each dimension, on product tiles of `rows` by `width` within blocks of `columns`."""

    axes: tuple[Filtering, ...]
    rows: int
    width: int
    columns: int
    element: Type  # of x
    arithmetic: Arithmetic

    def words(self, channels: int) -> int:
        return ceil_div(channels, self.arithmetic.per_word)

    @property
    def _scale(self) -> tuple[int, int]:
        """The multiple of the sums that the transforms give, as an odd factor and an exponent of two."""
        scale = math.prod(axis.scale for axis in self.axes)
        twos = (scale & -scale).bit_length() - 1
        return scale >> twos, twos

    def is_exact(self, channels: int) -> bool:
        """For any 8-bit operands: do their transforms fit 16 bits, and their sums the bits that the scale leaves?"""
        growth = max(map(math.prod, zip(*(axis.growth for axis in self.axes), strict=True)))
        largest = channels * math.prod(axis.taps for axis in self.axes) * _BYTE**2
        return growth * _BYTE < 2**15 and largest << self._scale[1] < 2**31

    def unscaled(self, multiple: Value) -> Value:
        """An odd factor has an inverse modulo 2**32."""
        odd, twos = self._scale
        return (multiple * pow(odd, -1, 2**32)).signed_shift(twos)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def positions(self) -> int:
        return math.prod(self.sizes)

    def stride(self, axis: int) -> int:
        """Between neighbouring positions along an axis."""
        return math.prod(self.sizes[axis + 1 :])

    def __repr__(self) -> str:
        return "x".join(map(str, (*self.outputs, self.rows, self.width)))


class FilterArguments(NamedTuple):
    """Weights before and after their transform. What a kernel has no use for is None."""

    panels: Address
    channels: Int
    weights: Address
    weight_stride: Int
    block_panels: Int
    weight_block_stride: Int


class Tiles(NamedTuple):
    """The input's tiles, in blocks, and where they lie once transformed."""

    walk: Walk
    zeros: Address
    channels: Int
    counts: tuple[Int, ...]  # along each dimension
    tile_count: Int
    block: Int
    block_stride: Int
    transformed: Address  # or None


class ProductArguments(NamedTuple):
    tiles: Tiles
    filters: FilterArguments
    channel_rest: Int
    columns: Int
    run: Int
    blocks: Int
    product_stride: Int
    lookahead: Int
    sparsity: Int
    status: Address  # for floats; else None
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


@contextlib.contextmanager
def _lines(k: Kernel, extents: Sequence[Index], scheme: Scheme, axis: int) -> Iterator[tuple[list[Any], Any]]:
    """A loop over the lines along `axis`: their coordinates, 0 on that axis, and their first position."""
    with contextlib.ExitStack() as stack:
        at = [0 if other == axis else stack.enter_context(k.loop(extent)) for other, extent in enumerate(extents)]
        yield at, sum(coordinate * scheme.stride(other) for other, coordinate in enumerate(at))


def _in_chunk(chunk: Pointer, row: int, channel: int) -> Pointer:
    return chunk + (row * CHUNK + channel)


def _locate(k: Kernel, a: Tiles, scheme: Scheme, tile: Index) -> tuple[Any, list[Any]]:
    """A tile's sample, and its first output in each dimension."""
    sample, *at = k.unravel(tile, list(a.counts))
    corner = []
    for axis, (coordinate, outputs) in enumerate(zip(at, scheme.outputs, strict=True)):
        gap = a.walk.axes[axis].gap
        run, phase = k.unravel(coordinate, [gap])
        corner.append(run * (outputs * gap) + phase)
    return sample, corner


def transform_tile(k: Kernel, a: Tiles, scheme: Scheme, tile: Index, block: Pointer, row: Index) -> None:
    """Transform a tile's inputs into that row of a block. Channels come in whole chunks."""
    word, per_word, element = scheme.arithmetic.word, scheme.arithmetic.per_word, TYPES[scheme.arithmetic.pixel]
    channels, last, lanes = a.channels, len(scheme.axes) - 1, k.target.lanes(word)
    sample, corner = _locate(k, a, scheme, k.min(tile, a.tile_count - 1))
    image, staged = a.walk.x.cast(scheme.element) + sample * a.walk.x_sample, k.stack(word, scheme.positions * SPAN)
    group, within = k.unravel(row, [scheme.rows])
    destination = block + group * (scheme.rows * ceil_div(channels, CHUNK) * CHUNK) + within * CHUNK

    def pixel(at: Sequence[Index]) -> Pointer:
        source, inside = image, True
        for axis, offset in enumerate(at):
            position = corner[axis] * scheme.axes[axis].step + a.walk.axes[axis].origin + offset * a.walk.axes[axis].gap
            source, inside = (
                source + position * a.walk.axes[axis].x_stride,
                position.within(a.walk.axes[axis].extent) & inside,
            )
        return k.select(inside, source, a.zeros)

    def read(source: Pointer, offset: Index, is_x: bool) -> Value:
        if not is_x:
            return (source + offset).cast(element).load(lanes * per_word)
        value = (source + offset * per_word).load(lanes * per_word).to(element)
        return value - _BYTE if scheme.element is U8 else value

    with k.loop(0, channels, SPAN) as first:
        count = k.min(SPAN, channels - first)
        for axis in range(last, -1, -1):
            with _lines(k, scheme.sizes, scheme, axis) as (at, position):
                points = [position + point * scheme.stride(axis) for point in range(scheme.sizes[axis])]
                slots = [staged + point * SPAN for point in points]
                sources = (
                    [pixel([*at[:last], point]) + first * per_word for point in range(len(points))]
                    if axis == last
                    else slots
                )
                targets = [destination + point * a.block_stride + first * scheme.rows for point in points]
                with k.loop(0, count, CHUNK) as chunk:
                    for lane in range(0, CHUNK, lanes):
                        values = [read(source, chunk + lane, axis == last) for source in sources]
                        results = scheme.axes[axis].data(values)
                        for slot, target, result in zip(slots, targets, results, strict=True):
                            place = slot + chunk + lane if axis else target + chunk * scheme.rows + lane
                            place.cast(element).store(result)


@dataclass(frozen=True)
class DataTransform:
    """An item is one tile."""

    scheme: Scheme

    def emit(self, k: Kernel) -> None:
        a = k.read(Tiles)
        block, row = k.unravel(k.item, [a.block])
        transformed = a.transformed.cast(self.scheme.arithmetic.word) + block * a.block_stride * self.scheme.positions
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
        products, size = k.scratch(word), a.tiles.block_stride * scheme.positions
        if (transformed := a.tiles.transformed) is not None:
            pixels = transformed.cast(word) + part * size
        else:
            pixels = products + a.product_stride * scheme.positions
            with k.loop(ceil_div(count, scheme.rows) * scheme.rows) as row:
                transform_tile(k, a.tiles, scheme, first + row, pixels, row)
        with k.loop(column_part * run, k.min((column_part + 1) * run, ceil_div(a.columns, scheme.columns))) as index:
            column = index * scheme.columns
            left = a.columns - column
            if self.filters:
                weights = products + a.product_stride * scheme.positions
                with k.loop(0, k.min(left, scheme.columns), scheme.width) as within:
                    panel = (column + within) // scheme.width
                    self.filters.transform(
                        k, a.filters, panel, weights + within * a.tiles.channels, 0, a.tiles.channels
                    )
            else:
                weights = a.filters.weights.cast(word) + index * a.filters.weight_stride * scheme.positions
            self._multiply(k, a, pixels, weights, products, ceil_div(count, scheme.rows), k.min(left, scheme.columns))
            for columns in whole_or_ragged(k, left, scheme.columns, self.ragged):
                with k.loop(count) as row:
                    self._finish(k, a, products + row * scheme.columns, first + row, column, columns)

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
        scheme, channels, rest = self.scheme, a.tiles.channels, a.channel_rest
        rows, width = scheme.rows, scheme.width
        with k.loop(scheme.positions) as position, k.loop(0, columns, width) as column:
            panel = weights + position * a.filters.weight_stride + column * channels
            ahead = Lookahead(k, panel + a.lookahead, width * panel.type.size, groups, a.sparsity)
            with k.loop(groups) as group:
                source = pixels + position * a.tiles.block_stride + group * (rows * ceil_div(channels, CHUNK) * CHUNK)
                tile = Tile(k, scheme.arithmetic, rows, width)

                def accumulate(start: Index, depth: int) -> None:
                    if scheme.arithmetic.unroll(k.target) == 1:
                        with k.loop(depth) as at:
                            ahead.advance(1)
                            pixel = functools.partial(_in_chunk, source + start * rows + at)
                            tile.accumulate(pixel, panel + (start + at) * width, width, 1)
                        return
                    for c in range(0, depth, 4):
                        ahead.advance(min(4, depth - c))
                        pixel = functools.partial(_in_chunk, source + start * rows + c)
                        tile.accumulate(pixel, panel + start * width + c * width, width, min(4, depth - c))
                        tile.pin()

                carry = Carry(k, self.bound, tile.sums)
                with carry.steps(channels, channels - rest, CHUNK) as start:
                    accumulate(start, CHUNK)
                accumulate(channels - rest, rest)
                carry.finish()
                destination = products + position * a.product_stride + group * (rows * scheme.columns) + column
                for r, offset in itertools.product(range(rows), tile.offsets):
                    (destination + (r * scheme.columns + offset)).store(tile[r, offset])

    def _finish(
        self, k: Kernel, a: ProductArguments, products: Pointer, tile: Index, column: Value, columns: int
    ) -> None:
        """Transform one tile back, and put it through the epilogue."""
        scheme, last = self.scheme, len(self.scheme.axes) - 1
        lanes = min(k.target.lanes(products.type), columns)
        sample, corner = _locate(k, a.tiles, scheme, tile)
        staged, checksum = (
            k.stack(products.type, scheme.positions * scheme.columns),
            k.var(k.constant(0, products.type, lanes)),
        )
        gaps = [a.tiles.walk.axes[axis].gap for axis in range(last + 1)]
        inside = [
            k.min(m, ceil_div(a.tiles.walk.axes[axis].outputs - at, gaps[axis]))
            for axis, (m, at) in enumerate(zip(scheme.outputs, corner, strict=True))
        ]
        for axis in range(last + 1):
            with _lines(k, [*inside[:axis], *scheme.sizes[axis:]], scheme, axis) as (at, position):
                points = [position + point * scheme.stride(axis) for point in range(scheme.sizes[axis])]
                slots = [staged + point * scheme.columns for point in points]
                sources = slots if axis else [products + point * a.product_stride for point in points]
                row = sum(
                    ((corner[d] + at[d] * gaps[d]) * a.tiles.walk.axes[d].row_stride for d in range(last + 1)),
                    sample * a.tiles.walk.row_sample,
                )
                with k.loop(0, columns, lanes) as start:
                    # The last pass may overlap its vectors; the others work in place, and so run over instead.
                    offset = k.min(start, columns - lanes) if axis == last and columns % lanes else start
                    results = scheme.axes[axis].output([(source + offset).load(lanes) for source in sources])
                    if axis < last:
                        for slot, result in zip(slots, results, strict=False):
                            (slot + offset).store(result)
                        continue
                    finish = self.epilogue.at(k, a.epilogue, column + offset, lanes)
                    if (starts := a.starts) is None:
                        checksum.value += sum(results[1:], results[0])
                    else:
                        first_sums = (starts.cast(I32) + column + offset).load(lanes)
                        results = [(scheme.unscaled(r) + first_sums).to(self.epilogue.compute) for r in results]
                    for index, result in enumerate(results):
                        with k.when(inside[last] > index if index else True):
                            finish(result, row + index * gaps[last])
        if (status := a.status) is not None:
            with k.when((checksum.value * 0.0).is_nan().any()):
                status.cast(I64).store(1)
