"""Pooling within boxes, with channels in the lanes. An item is one row of a box's bins."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise.codegen import F64, I64, Address, Int, Kernel, Pointer, Real, Type, Value, maths
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.cpu.elementwise.pointwise import with_inner_channels
from stridewise.engines.cpu.indexing.lookup import Lookup, offset_of
from stridewise.engines.registry import register
from stridewise.ir.ops.selection.boxes import MOST_SAMPLES, Regions, RoiAlign, RoiPool
from stridewise.layout.symbolic import known, typical

_WORTH_A_COPY = 4  # a map of more times the result's size is read where it lies, even if its channels are apart


class Side(NamedTuple):
    """The rows, or the columns."""

    extent: Int
    stride: Int
    bins: Int


class RegionArguments(NamedTuple):
    x: Address
    channel_stride: Int
    boxes: Address
    box_strides: tuple[Int, ...]
    images: Address
    image_stride: Int
    lookup: Lookup
    y: Address
    y_strides: tuple[Int, ...]
    channels: Int
    sides: tuple[Side, Side]
    scale: Real
    samples: Int | None  # None for about one to a pixel


@dataclass(frozen=True)
class _Bins:
    types: tuple[Type, ...]  # of the map, the boxes and the images
    lanes: int

    def emit(self, k: Kernel) -> None:
        a, real = k.read(RegionArguments), self.types[0].computed
        number, row = k.unravel(k.item, [a.sides[0].bins])
        x = a.x.cast(self.types[0]) + offset_of(k, a.lookup, [a.images.cast(self.types[2]) + number * a.image_stride])
        y = a.y.cast(self.types[0]) + number * a.y_strides[0] + row * a.y_strides[2]
        box = a.boxes.cast(self.types[1]) + number * a.box_strides[0]
        left, top, right, bottom = ((box + n * a.box_strides[1]).load().to(real) * a.scale.to(real) for n in range(4))
        rows = self.span(k, a, a.sides[0], top, bottom, row)
        with k.loop(a.sides[1].bins) as column:
            columns = self.span(k, a, a.sides[1], left, right, column)
            with k.loop(0, a.channels, self.lanes) as block:
                channel = k.min(block, a.channels - self.lanes)
                pooled = self.pooled(k, a, x + channel * a.channel_stride, rows, columns)
                (y + column * a.y_strides[3] + channel * a.y_strides[1]).store(pooled, a.y_strides[1])

    def span(self, k: Kernel, a: RegionArguments, side: Side, start: Value, end: Value, bin_: Value) -> "Span":
        raise NotImplementedError

    def pooled(self, k: Kernel, a: RegionArguments, x: Pointer, rows: "Span", columns: "Span") -> Value:
        raise NotImplementedError


class Span(NamedTuple):
    """A bin along one side. Of its `total` samples or pixels, only those from `first` to `stop` can be on the map."""

    first: Value
    stop: Value
    total: Value
    start: Value
    width: Value


def _clamped(k: Kernel, x: Value, low: Value | float, high: Value | float) -> Value:
    """NaN gives `low`."""
    return k.min(k.select(x > low, x, low), high)


@dataclass(frozen=True)
class SampleBins(_Bins):
    aligned: bool
    how: str

    def span(self, k: Kernel, a: RegionArguments, side: Side, start: Value, end: Value, bin_: Value) -> Span:
        real = start.type
        start, end = (start - 0.5, end - 0.5) if self.aligned else (start, end)
        width = (end - start if self.aligned else k.max(end - start, 1)) / side.bins.to(real)
        start += bin_.to(real) * width
        if a.samples is not None:
            return Span(k.constant(0, I64), a.samples, a.samples.to(real), start, width)
        # Several samples are over half a pixel apart, so a box of any size takes no longer than one over all the map.
        count = _clamped(k, k.intrinsic("ceil", width), 0, MOST_SAMPLES)
        first = _clamped(k, (-1 - start) * (count / width) - 4, 0, count).to(I64)
        return Span(first, k.min(first + 2 * side.extent + 12, count.to(I64)), count, start, width)

    @contextmanager
    def _samples(self, k: Kernel, side: Side, span: Span) -> Iterator[list[tuple[Value, Value]]]:
        """A loop over those on the map, which gives the offsets and weights of two pixels."""
        real = span.start.type
        with k.loop(span.first, span.stop) as sample:
            at = span.start + (sample.to(real) + 0.5) * span.width / span.total
            with k.when((at >= -1) & (at <= side.extent.to(real))):
                at = _clamped(k, at, 0, (side.extent - 1).to(real))
                low = k.min(at.to(I64), side.extent - 1)
                part = at - low.to(real)
                yield [(low * side.stride, 1 - part), (k.min(low + 1, side.extent - 1) * side.stride, part)]

    def pooled(self, k: Kernel, a: RegionArguments, x: Pointer, rows: Span, columns: Span) -> Value:
        real, count, seen = rows.start.type, rows.total * columns.total, k.var(0)
        total = k.var(k.constant(-np.inf if self.how == "max" else 0, real, self.lanes))
        with self._samples(k, a.sides[0], rows) as down, self._samples(k, a.sides[1], columns) as across:
            seen.value += 1
            for offset, weight in ((i + j, u * v) for i, u in down for j, v in across):
                pixel = (x + offset).load(self.lanes, a.channel_stride)
                is_max = self.how == "max"
                total.value = (
                    maths.maximum(total.value, pixel * weight) if is_max else k.fma(pixel, weight, total.value)
                )
        if self.how == "max":
            return k.select(seen.value.to(real) < k.max(count, 1), k.max(total.value, 0), total.value)
        return total.value * (1 / k.max(count, 1))


@dataclass(frozen=True)
class GreatestInBins(_Bins):
    def span(self, k: Kernel, a: RegionArguments, side: Side, start: Value, end: Value, bin_: Value) -> Span:
        real = start.type

        def rounded(x: Value) -> Value:
            wide = _clamped(k, x, -MOST_SAMPLES, MOST_SAMPLES).to(F64)
            return (wide + k.intrinsic("copysign", 0.5, wide)).to(I64)

        origin = rounded(start)
        width = k.max(rounded(end) - origin + 1, 1).to(real) / side.bins.to(real)
        first = k.max(k.intrinsic("floor", bin_.to(real) * width).to(I64) + origin, 0)
        stop = k.min(k.intrinsic("ceil", (bin_ + 1).to(real) * width).to(I64) + origin, side.extent)
        return Span(first, stop, stop - first, start, width)

    def pooled(self, k: Kernel, a: RegionArguments, x: Pointer, rows: Span, columns: Span) -> Value:
        real = rows.start.type
        best = k.var(k.constant(float(np.finfo(f"f{real.size}").min), real, self.lanes))
        with k.loop(rows.first, rows.stop) as row, k.loop(columns.first, columns.stop) as column:
            best.value = k.max(
                best.value,
                (x + row * a.sides[0].stride + column * a.sides[1].stride).load(self.lanes, a.channel_stride),
            )
        return k.select((rows.total > 0) & (columns.total > 0), best.value, 0)


@register
class RegionsEngine(CpuEngine):
    name = "cpu.regions"
    ops = (RoiAlign, RoiPool)

    def add_launches(self, b: Builder) -> None:
        op, (x, boxes, images), (y,) = b.problem.op, b.inputs, b.outputs
        assert isinstance(op, Regions)
        if typical(x.layout.numel) <= _WORTH_A_COPY * typical(y.layout.numel):
            x = with_inner_channels(b, x)
        types, step = tuple(array.type for array in b.inputs), loops.fixed_among(x.strides[1], (1,))
        lanes = loops.fitting_lanes(x.shape[1], 8 * b.target.lanes(x.type.computed) if known(x.strides[1] == 1) else 8)
        rows, columns = (Side(x.shape[dim], x.strides[dim], y.shape[dim]) for dim in (2, 3))
        y_strides = (y.strides[0], loops.fixed_among(y.strides[1], (1,)), *y.strides[2:])
        lookup, samples = Lookup(x.shape[:1], x.strides[:1], False), getattr(op, "samples", 0) or None
        arguments = RegionArguments(
            *(x.ref, step, boxes.ref, boxes.strides, images.ref, images.strides[0], lookup),
            *(y.ref, y_strides, x.shape[1], (rows, columns), float(op.scale), samples),
        )
        kernel = (
            SampleBins(types, lanes, op.aligned, op.how) if isinstance(op, RoiAlign) else GreatestInBins(types, lanes)
        )
        b.launch(kernel, arguments, y.shape[0] * rows.bins)
