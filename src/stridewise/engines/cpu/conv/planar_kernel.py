"""The kernel of `planar`: a tile of output channels by vectors of pixels, over a band of the input held in scratch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import I32, I64, Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.cpu.elementwise.line_epilogue import walk
from stridewise.engines.cpu.formulas import evaluate
from stridewise.engines.cpu.product.long_sums import Bound, Carry
from stridewise.ir.formula import Formula

UNROLL = 4


class Planes(NamedTuple):
    """An array of the epilogue, and its strides."""

    start: Address
    sample: Int
    channel: Int
    pixel: Int  # fixed: 1, or 0 where all pixels are the same


class BandAxis(NamedTuple):
    outputs: Int
    extent: Int
    origin: Int
    step: Int
    band: Int
    bands: Int
    y_stride: Int
    staged: Int = None  # this and the rest are not needed in the last dimension
    spacing: Int = None
    x_stride: Int = None


class Places(NamedTuple):
    sources: Address
    targets: Address
    offsets: Address
    vector_count: Int


class PlanarArguments(NamedTuple):
    x: Address
    x_sample: Int
    x_channel: Int
    w: Address
    inputs: Int
    groups: Int
    outputs: Int
    run: Int
    parts: Int
    depth: Int
    depth_rest: Int
    plane: Int
    pitch: Int
    axes: tuple[BandAxis, ...]
    places: Places
    arrays: tuple[Planes, ...]
    ahead: Int
    units: Int
    block: Int


def _load_where(source: Pointer, mask: Value) -> Value:
    """Zero in the other lanes, whose memory is not touched."""
    k, element, lanes = source.k, source.type, mask.lanes
    operands = (source.address, k.constant(1, I32), mask, k.constant(0, element, lanes))
    return k.call(f"llvm.masked.load.v{lanes}{element.suffix}.p0", element, *operands, lanes=lanes)


@dataclass(frozen=True)
class Planar:
    """A unit of work is a sample, a group, a band of outputs and a run of output channels. An item is several units.

    The band's input is first copied to scratch, with its padding, as [channel][*rows][phase][pitch]. A phase holds
    every `step`-th element of a row. Then any tap of any vector of outputs is one load, at `sources[vector]` plus
    `offsets[tap]`, where the taps run over the input channels too. All bands are alike: the last is moved back.
    Needs rows * vectors + vectors + 1 registers.
    """

    element: Type
    rows: int
    vectors: int
    pixels: int  # that a vector stores; fewer than its lanes only if the rows are that short
    rank: int
    step: int
    phases: tuple[int, ...]
    types: tuple[Type, ...]  # of the formula's arguments after the first, then of its results
    formula: Formula
    bound: Bound | None

    def emit(self, k: Kernel) -> None:
        a = k.read(PlanarArguments)
        axes, block = range(self.rank), a.block
        extents = [a.groups, *(a.axes[axis].bands for axis in axes), a.parts]
        stop = k.min((k.item + 1) * block, a.units)
        with walk(k, k.item * block, stop, extents) as (_, (sample, group, *bands, part)):
            sizes = [a.axes[axis].band for axis in axes]
            corner = [k.min(bands[d] * sizes[d], a.axes[d].outputs - sizes[d]) for d in axes]
            image = a.x.cast(self.element) + sample * a.x_sample
            self._stage(k, a, image + group * a.inputs * a.x_channel, corner)
            pixel = sum(corner[axis] * a.axes[axis].y_stride for axis in axes)
            arrays = [
                a.arrays[i].start.cast(element) + sample * a.arrays[i].sample + pixel * a.arrays[i].pixel
                for i, element in enumerate(self.types)
            ]
            run, outputs = a.run, a.outputs
            with k.loop(part * run, k.min((part + 1) * run, outputs), self.rows) as first:
                channel = group * outputs + k.min(first, outputs - self.rows)
                with k.loop(0, a.places.vector_count, self.vectors) as vector:
                    self._tile(k, a, arrays, channel, vector)

    def _stage(self, k: Kernel, a: PlanarArguments, image: Pointer, corner: Sequence[Value]) -> None:
        last, lanes, pitch = self.rank - 1, k.target.lanes(self.element), a.pitch
        starts = [at * a.axes[axis].step + a.axes[axis].origin for axis, at in enumerate(corner)]
        columns, extent = k.iota(I32, lanes) + starts[last].to(I32), a.axes[last].extent.to(I32)
        written = k.var(0)

        def copy(source: Pointer, inside: Any, axis: int) -> None:
            if axis < last:
                with k.loop(a.axes[axis].staged) as index:
                    at = starts[axis] + index * a.axes[axis].spacing
                    here = at.within(a.axes[axis].extent) & inside
                    copy(source + at * a.axes[axis].x_stride, here, axis + 1)
                return
            limit, row = k.select(inside, extent, 0), k.scratch(self.element) + written.value
            with k.loop(0, pitch, lanes) as column:
                places = [column * self.step + piece * lanes for piece in range(self.step)]
                for place in places[:: max(64 // k.target.vector_bytes, 1)]:
                    (source + a.ahead + place).prefetch(2)
                wide = k.join([_load_where(source + at, (columns + at.to(I32)).within(limit)) for at in places])
                for index, phase in enumerate(self.phases):
                    (row + pitch * index + column).store(wide.shuffle(range(phase, lanes * self.step, self.step)))
            written.value += pitch * len(self.phases)

        with k.loop(a.inputs) as channel:
            written.value = channel * a.plane
            copy(image + channel * a.x_channel + starts[last], True, 0)

    def _tile(self, k: Kernel, a: PlanarArguments, arrays: Sequence[Pointer], channel: Value, vector: Value) -> None:
        """sums[r][v] = the sum over taps t of w[channel + r, t] * scratch[sources[vector + v] + offsets[t]]."""
        lanes, depth, rest = k.target.lanes(self.element), a.depth, a.depth_rest
        rows, vectors, operands = range(self.rows), range(self.vectors), self.formula.arity - 1

        def entries(table: Pointer) -> list[Value]:
            return [(table.cast(I64) + vector + v).load() for v in vectors]

        def place(index: int, r: int, pixel: Index) -> Pointer:
            return arrays[index] + (channel + r) * a.arrays[index].channel + pixel * a.arrays[index].pixel

        if self.rows > 1:  # the results lie in as many streams as there are channels, too many for the hardware
            first = entries(a.places.targets)[0]
            for r, lane in itertools.product(rows, range(0, lanes * self.vectors, 64 // self.element.size)):
                (place(operands, r, first) + (lanes * self.vectors + lane)).prefetch()
        sources = [k.scratch(self.element) + source for source in entries(a.places.sources)]
        filters = [a.w.cast(self.element) + (channel + r) * depth for r in rows]
        sums = [[k.var(k.constant(0, self.element, lanes)) for _ in vectors] for _ in rows]

        def accumulate(start: Index, count: int) -> None:
            for tap in range(count):
                offset = (a.places.offsets.cast(I64) + start + tap).load()
                values = [(source + offset).load(lanes) for source in sources]
                for weights, totals in zip(filters, sums, strict=True):
                    weight = (weights + start + tap).broadcast(lanes)
                    for total, value in zip(totals, values, strict=True):
                        total.value = k.fma(weight, value, total.value)

        carry = Carry(k, self.bound, [total for totals in sums for total in totals])
        with carry.steps(depth, depth - rest, UNROLL) as start:
            accumulate(start, UNROLL)
        accumulate(depth - rest, rest)
        carry.finish()
        targets = entries(a.places.targets)
        for r in rows:
            steady = {i: place(i, r, 0).broadcast(self.pixels) for i in range(operands) if not a.arrays[i].pixel}
            for total, target in zip(sums[r], targets, strict=True):
                values = [steady[i] if i in steady else place(i, r, target).load(self.pixels) for i in range(operands)]
                arguments = [total.value.shuffle(range(self.pixels)), *values]
                for index, result in enumerate(
                    evaluate(k, self.formula, self.element, arguments, self.pixels), operands
                ):
                    place(index, r, target).store(result)
