"""The weight gradient by Winograd's method, transposed: dw = Gᵀ (sum over tiles of Aᵀ dy ⊙ B x).

At each position the sum over tiles is one matrix product. Transformed operands are [chunk][run of channels][position]
[tile][channel]. They are made for a portion of the tiles at a time, which bounds the workspace and keeps it in cache.

The products pair every input of a tile with every gradient, and the last transform cancels the pairs that no tap has.
A tap that comes out faint beside the products, or not finite, is what is left of that. It is summed again, plainly.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise import layout
from stridewise.codegen import F32, I64, Address, Index, Int, Kernel, Pointer, Target, Type, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu import costs
from stridewise.engines.cpu.builder import Builder, CpuEngine, even_block, target_of
from stridewise.engines.cpu.elementwise.copy import add_pad
from stridewise.engines.cpu.elementwise.pointwise import with_inner_channels
from stridewise.engines.cpu.product.form import Form
from stridewise.engines.cpu.product.microkernel import Arithmetic
from stridewise.engines.cpu.wgrad.partial_sums import (
    STRIP,
    UNROLL,
    Multiplier,
    gradient_candidate,
    gradient_form,
    partial_results,
    require_floats,
    store_tile,
)
from stridewise.engines.cpu.winograd import matrices as cook_toom
from stridewise.engines.cpu.winograd.verdicts import is_sound
from stridewise.engines.procedure import Ref, Table
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import ConvWgrad
from stridewise.ir.types import DType
from stridewise.layout.symbolic import is_open, maximum, minimum, typical

_MIN_CHANNELS = 12
_MAX_POSITIONS = 64  # the transforms are unrolled
_CHUNK = 128  # tiles
_PORTIONS = 256  # terms in one sum
_BLOCK = 32  # outputs and inputs of an item: their products at every position stay in L2
_REDONE_ROWS = 8  # outputs whose plain sums are in registers together
_PORTION_BYTES = 8 << 20
_SKEW = 16  # floats between positions, so that they do not all fall into one cache set
Transform = Callable[[list[Value]], list[Value]]


def _separable(
    load: Callable[[int], Value], sizes: Sequence[int], transforms: Sequence[Transform]
) -> Iterator[tuple[tuple[int, ...], Value]]:
    """Apply a transform along each axis of a row-major block. Gives each result with its coordinates."""
    if len(sizes) == 1:
        yield from (((index,), value) for index, value in enumerate(transforms[0]([load(i) for i in range(sizes[0])])))
        return
    inner = math.prod(sizes[1:])

    def transformed(at: int) -> dict[tuple[int, ...], Value]:
        return dict(_separable(lambda i: load(at * inner + i), sizes[1:], transforms[1:]))

    slices = [transformed(at) for at in range(sizes[0])]
    for rest in slices[0]:
        yield from (((index, *rest), value) for index, value in enumerate(transforms[0]([s[rest] for s in slices])))


def _transposed(matrix: cook_toom.Matrix) -> cook_toom.Matrix:
    return tuple(zip(*matrix, strict=True))


class Transformed(NamedTuple):
    start: Address
    stride: Int  # between positions
    runs: Int  # of channels: the strips of dy, or the panels of x
    blocks: Int  # of those runs


class SpreadArguments(NamedTuple):
    source: Address
    sample: Int
    origins: tuple[Int, ...]
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]
    tiles: tuple[Int, ...]
    tile_count: Int
    zeros: Address
    chunk: Int
    transformed: Transformed
    first: Int = 0  # tile


@dataclass(frozen=True)
class Spread:
    """Transforms x, or with `gradient` dy, into runs of `width` channels.

    An item is UNROLL tiles. Those past the end are zero.
    """

    element: Type
    outputs: tuple[int, ...]
    taps: tuple[int, ...]
    width: int
    gradient: bool

    def emit(self, k: Kernel) -> None:
        a = k.read(SpreadArguments)
        found = map(cook_toom.transforms, self.outputs, self.taps)
        matrices = [_transposed(each.output) if self.gradient else each.data for each in found]
        window, sizes = [len(matrix[0]) for matrix in matrices], [len(matrix) for matrix in matrices]
        transforms: list[Transform] = [lambda line, m=m: cook_toom.evaluate_at_points(m, line) for m in matrices]  # type: ignore[misc]
        pixels, lanes, stride = math.prod(window), k.target.lanes(F32), a.transformed.stride
        table = k.stack(I64, UNROLL * pixels)
        with k.loop(UNROLL) as tile:
            self._list_pixels(k, a, a.first + k.item * UNROLL + tile, window, table + tile * pixels)
        chunk, row = k.unravel(k.item * UNROLL, [a.chunk])
        with k.loop(a.transformed.runs) as run, k.loop(UNROLL) as tile, k.loop(0, self.width, lanes) as lane:
            start = (chunk * a.transformed.runs + run) * stride * math.prod(sizes) + (row + tile) * self.width + lane
            destination, channel = a.transformed.start.cast(F32) + start, run * self.width + lane

            def load(pixel: int) -> Value:
                return ((table + tile * pixels + pixel).load_pointer(self.element) + channel).load(lanes)

            for at, value in _separable(load, window, transforms):
                (destination + stride * int(np.ravel_multi_index(at, sizes))).store(value)

    def _list_pixels(self, k: Kernel, a: SpreadArguments, tile: Value, window: Sequence[int], table: Pointer) -> None:
        sample, *corner = k.unravel(tile, list(a.tiles))

        def visit(source: Pointer, inside: Value, slot: Index, axis: int) -> None:
            if axis == len(window):
                (table + slot).store_pointer(k.select(inside, source, a.zeros.cast(self.element)))
                return
            with k.loop(window[axis]) as offset:
                at = corner[axis] * self.outputs[axis] + a.origins[axis] + offset
                here = inside & at.within(a.extents[axis])
                visit(source + at * a.strides[axis], here, slot * window[axis] + offset, axis + 1)

        visit(a.source.cast(self.element) + sample * a.sample, tile < a.tile_count, 0, 0)


class GatherArguments(NamedTuple):
    x: SpreadArguments
    dy: SpreadArguments
    outputs: Int
    inputs: Int
    partial: Address
    tiles: Int  # in this portion
    add: Int


@dataclass(frozen=True)
class Gather:
    """An item is one chunk of tiles, for a block of strips times a block of panels, through to that chunk's result.

    With `add` set, it is added to what an earlier portion left there.
    """

    element: Type
    multiplier: Multiplier
    outputs: tuple[int, ...]
    taps: tuple[int, ...]

    def emit(self, k: Kernel) -> None:
        a = k.read(GatherArguments)
        width, lanes = self.multiplier.width, k.target.lanes(F32)
        strip_block, panel_block = _block(width)
        matrices = [_transposed(each.filter) for each in map(cook_toom.transforms, self.outputs, self.taps)]
        sizes, columns = [len(matrix[0]) for matrix in matrices], panel_block * width
        positions, size = math.prod(sizes), strip_block * STRIP * columns + _SKEW
        chunk, down, across = k.unravel(k.item, [a.dy.transformed.blocks, a.x.transformed.blocks])
        first_strip, first_panel = down * strip_block, across * panel_block
        strips = k.min(strip_block, a.dy.transformed.runs - first_strip)
        panels = k.min(panel_block, a.x.transformed.runs - first_panel)
        depth, products = k.min(a.x.chunk, a.tiles - chunk * a.x.chunk), k.scratch(F32)

        with k.loop(positions) as position, k.loop(panels) as panel, k.loop(strips) as strip:
            dy = (chunk * a.dy.transformed.runs + first_strip + strip) * positions + position
            x = (chunk * a.x.transformed.runs + first_panel + panel) * positions + position
            destination = products + position * size + strip * (STRIP * columns) + panel * width
            self.multiplier.multiply(
                k,
                a.dy.transformed.start.cast(F32) + dy * a.dy.transformed.stride,
                a.x.transformed.start.cast(F32) + x * a.x.transformed.stride,
                depth,
                k.constant(STRIP, I64),
                lambda tile, row: store_tile(tile, destination + row * columns, columns),
            )

        transforms: list[Transform] = [lambda line, m=m: cook_toom.interpolate(m, line) for m in matrices]  # type: ignore[misc]
        inputs, outputs, taps = a.inputs, a.outputs, math.prod(self.taps)
        rows, count = (
            k.min(strips * STRIP, outputs - first_strip * STRIP),
            k.min(panels * width, inputs - first_panel * width),
        )
        tap_sizes = k.stack(F32, taps * lanes)
        with k.loop(0, count, lanes) as column:  # each tap takes the place of a position
            expected, *found = (k.var(k.constant(0, F32, lanes)) for _ in range(1 + taps))
            with k.loop(rows) as row:
                source = products + row * columns + column
                values = [(source + position * size).load(lanes) for position in range(positions)]
                terms = [abs(value) * share for value, share in zip(values, self._shares(), strict=True)]
                expected.value += _pairwise_sum(terms)
                for at, value in _separable(values.__getitem__, sizes, transforms):
                    tap = int(np.ravel_multi_index(at, self.taps))
                    (source + tap * size).store(value)
                    found[tap].value += abs(value)
            for tap, total in enumerate(found):
                (tap_sizes + tap * lanes).store(total.value)
            with k.loop(taps) as tap, k.when((~is_sound((tap_sizes + tap * lanes).load(lanes), expected.value)).any()):
                first = a.x.first + chunk * a.x.chunk
                tiles = first, k.min(first + depth, a.x.tile_count)
                with k.loop(0, rows, _REDONE_ROWS) as row:
                    sums = products + tap * size + row * columns + column
                    channels = first_panel * width + column, first_strip * STRIP + row
                    self._redo(k, a, tiles, tap, channels, [sums + r * columns for r in range(_REDONE_ROWS)])
        for adding, applies in ((False, a.add.eq(0)), (True, a.add.ne(0))):
            with k.when(applies), k.loop(rows) as row, k.loop(0, count, lanes) as column:
                output = chunk * outputs + first_strip * STRIP + row
                result = a.partial.cast(F32) + output * inputs * taps + first_panel * width + column
                for tap in range(taps):
                    value, place = (products + tap * size + row * columns + column).load(lanes), result + inputs * tap
                    place.store(value + place.load(lanes) if adding else value)

    def _shares(self) -> list[float]:
        """Of each position's magnitude, so that on white noise they add up to a tap's."""
        shares = np.ones(1)
        for each, outputs in zip(map(cook_toom.transforms, self.outputs, self.taps), self.outputs, strict=True):
            growth = np.linalg.norm(each.data, axis=1) * np.linalg.norm(each.output, axis=0)
            shares = np.outer(shares, math.sqrt(outputs) / growth / len(growth)).ravel()
        return [round(float(share), 6) for share in shares]

    def _redo(
        self,
        k: Kernel,
        a: GatherArguments,
        tiles: tuple[Value, Value],
        tap: Value,
        channels: tuple[Index, Index],
        sums: Sequence[Pointer],
    ) -> None:
        """One tap's plain sums over a range of tiles, for a vector of x's channels by a few of dy's."""
        lanes, offsets = k.target.lanes(F32), k.unravel(tap, self.taps[1:])
        for total in sums:
            total.store(k.constant(0, F32, lanes))
        with k.loop(*tiles) as tile:
            sample, *corner = k.unravel(tile, list(a.x.tiles))
            own = [k.var(k.constant(0, F32, lanes)) for _ in sums]
            x, dy = (
                each.source.cast(self.element) + sample * each.sample + channel
                for each, channel in zip((a.x, a.dy), channels, strict=True)
            )
            with contextlib.ExitStack() as loops:
                for axis, outputs in enumerate(self.outputs):  # only where both lie within their tensors
                    first, shift = corner[axis] * outputs, a.x.origins[axis] + offsets[axis]
                    stop = k.min(first + outputs, k.min(a.dy.extents[axis], a.x.extents[axis] - shift))
                    at = loops.enter_context(k.loop(k.max(first, -shift), stop))
                    x, dy = x + (at + shift) * a.x.strides[axis], dy + at * a.dy.strides[axis]
                pixel = x.load(lanes)
                for r, part in enumerate(own):
                    part.value = k.fma((dy + r).load(), pixel, part.value)
            for total, part in zip(sums, own, strict=True):
                total.store(total.load(lanes) + part.value)


def _pairwise_sum(terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]


def _block(width: int) -> tuple[int, int]:
    """Strips and panels."""
    return _BLOCK // STRIP, ceil_div(_BLOCK, width)


def _whole_runs(b: Builder, source: Array, width: int) -> Array:
    batch, channels, *space = source.shape
    if channels % width == 0:
        return with_inner_channels(b, source)
    copy = b.temp(layout.channels_last((batch, ceil_div(channels, width) * width, *space)), source.dtype)
    add_pad(b, source, copy, [0] * len(source.shape), 0)
    return copy


def _multiplier(target: Target, form: Form) -> Multiplier:
    rows, vectors = target.tiles[0]
    width = min(vectors, ceil_div(form.inputs, target.lanes(F32))) * target.lanes(F32)
    return Multiplier(Arithmetic.of(DType.float32, target), rows, width)


def add_winograd_wgrad(b: Builder, tile: str) -> None:
    form = gradient_form(b.problem)
    (sweeps,), multiplier, outputs = form.parts, _multiplier(b.target, form), tuple(map(int, tile.split("x")))
    taps, tiles = tuple(s.taps for s in sweeps), [ceil_div(s.outputs, m) for s, m in zip(sweeps, outputs, strict=True)]
    positions, count = math.prod(m + r - 1 for m, r in zip(outputs, taps, strict=True)), form.batch * math.prod(tiles)
    total, chunk = ceil_div(count, UNROLL) * UNROLL, even_block(count, _CHUNK, UNROLL)
    fitting = _PORTION_BYTES * max(b.threads // 2, 1) // (positions * chunk * (form.inputs + form.outputs) * F32.size)
    chunks = even_block(ceil_div(total, chunk), fitting)
    portions = typical(ceil_div(total, chunks * chunk))
    if is_open(total):  # the launches are counted now, so portions grow once they are all in use
        portions = min(4 * portions + 4, _PORTIONS)
        chunks = even_block(ceil_div(total, chunk), maximum(fitting, ceil_div(ceil_div(total, chunk), portions)))

    spreads = []
    for source, is_x, width in zip(b.inputs, (True, False), (multiplier.width, STRIP), strict=True):
        source = _whole_runs(b, source, width)
        runs, stride = source.shape[1] // width, chunk * width + _SKEW
        start = b.temp(layout.contiguous((chunks, runs, positions, stride)), DType.float32).ref
        arguments = SpreadArguments(
            source=source.ref,
            sample=source.strides[0],
            origins=tuple(s.origin * is_x for s in sweeps),
            extents=source.shape[2:],
            strides=source.strides[2:],
            tiles=tuple(tiles),
            tile_count=count,
            zeros=Ref(Table(np.zeros(source.shape[1], np.float32))),
            chunk=chunk,
            transformed=Transformed(start, stride, runs, ceil_div(runs, _block(multiplier.width)[is_x])),
        )
        spreads.append((Spread(source.type, outputs, taps, width, not is_x), arguments))
    x, dy = (arguments for _, arguments in spreads)
    # Portions add to the results of those before them, but only so many to the same ones.
    rounds, size = ceil_div(portions, _PORTIONS), b.outputs[0].layout.numel * F32.size
    partials = partial_results(b, rounds * chunks).ref
    scratch = positions * (math.prod(_block(multiplier.width)) * STRIP * multiplier.width + _SKEW) * F32.size
    for index in range(portions):
        first, partial = index * chunks * chunk, partials.moved(index % rounds * chunks * size)
        portion = maximum(minimum(chunks * chunk, total - first), 0)
        for kernel, arguments in spreads:
            b.launch(kernel, arguments._replace(first=first), portion // UNROLL)
        gathered = GatherArguments(
            x._replace(first=first), dy, form.outputs, form.inputs, partial, portion, int(index >= rounds)
        )
        items = ceil_div(portion, chunk) * dy.transformed.blocks * x.transformed.blocks
        b.launch(Gather(b.inputs[0].type, multiplier, outputs, taps), gathered, items, scratch)


def _cost(problem: Problem, form: Form, outputs: Sequence[int], positions: int) -> float:
    target = target_of(problem)
    multiplier = _multiplier(target, form)
    count = form.batch * math.prod(ceil_div(s.outputs, m) for s, m in zip(form.parts[0], outputs, strict=True))
    pairs = ceil_div(form.outputs, STRIP) * ceil_div(form.inputs, multiplier.width)
    product = pairs * (count + 12 * ceil_div(count, _CHUNK)) * multiplier.cycles(target)
    transforms = 8 * count * (form.inputs + form.outputs) / target.lanes(F32)
    moved = sum(math.prod(spec.shape) * spec.dtype.size for spec in (*problem.inputs, *problem.outputs))
    return costs.seconds(problem, positions * (product + transforms), 0, moved / 2)


@register
class WinogradWeightGradientEngine(CpuEngine):
    name = "cpu.wgrad_winograd"
    ops = (ConvWgrad,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        require_floats(problem)
        form, op, lanes = gradient_form(problem), problem.anchor, target_of(problem).lanes(F32)
        assert isinstance(op, ConvWgrad)
        choices = [cook_toom.output_counts(taps) for taps in op.taps]
        if not all(choices) or max(op.taps) not in (3, 5):
            raise Declined("it needs filters of 3 or 5 taps")
        if max(*op.stride, *op.dilation, op.groups) > 1:
            raise Declined("it needs stride, dilation and groups of 1")
        if problem.inputs[0].dtype is DType.float64:
            raise Declined("it computes in float32")
        if min(form.inputs, form.outputs) < _MIN_CHANNELS or form.inputs % lanes:
            raise Declined(f"it needs at least {_MIN_CHANNELS} channels, and inputs in multiples of {lanes}")
        offers, notes = [], frozenset({"winograd"})
        for outputs in itertools.product(*choices):
            positions = math.prod(m + r - 1 for m, r in zip(outputs, op.taps, strict=True))
            if positions <= _MAX_POSITIONS:
                knobs, cost = {"tile": "x".join(map(str, outputs))}, _cost(problem, form, outputs, positions)
                offers.append(gradient_candidate(problem, add_winograd_wgrad, knobs, cost=cost, notes=notes))
        if not offers:
            raise Declined(f"a tile would have more than {_MAX_POSITIONS} positions")
        return offers
