"""Depthwise convolution in any number of dimensions, with its epilogue.

With channels last, a thread holds a vector of channels for a `run` of neighbouring outputs. A row of taps then needs
(run - 1) · stride + taps loads for run · taps multiply-adds: 13 for 49 in a 7 × 7 filter with a run of 7.
"""

import math
from collections.abc import Sequence
from typing import Any

from stridewise import layout
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cuda.triton import builder
from stridewise.engines.cuda.triton.builder import Builder, TritonEngine, candidate, require_elements
from stridewise.engines.cuda.triton.language import all_of, unravel
from stridewise.engines.cuda.triton.maths import widened
from stridewise.engines.cuda.triton.pointwise import add_copy
from stridewise.engines.cuda.triton.tiles import cover_channels
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv
from stridewise.ir.ops.base import is_channels_inner
from stridewise.ir.types import FLOATS

_RUNS = (1, 2, 4, 7)  # 7 vectors of 8 sums and a row of operands take about 160 of a thread's 255 registers
_UNROLLED = 31  # taps along the last dimension


def add_depthwise(b: Builder, run: int, pack: bool) -> None:
    """With `pack`, the filters are first copied so that each tap's channels are one vector."""
    op, (x, w, *bias), y = b.problem.anchor, b.inputs[: b.problem.arity], b.outputs[0]
    assert isinstance(op, Conv)
    compute, last, taps = x.dtype.accumulator, len(x.shape) - 1, w.shape[2:]
    channels, multiplier = w.shape[0], w.shape[0] // op.groups
    if pack:
        strides = layout.contiguous((*w.shape[1:], channels)).strides
        given, w = w, b.temp(layout.Layout(w.shape, (1, *strides[:-1])), w.dtype, w.constant)
        add_copy(b, given, w)

    k = b.kernel("depthwise")
    tile, programs = cover_channels(k, (*y.shape[:-1], ceil_div(y.shape[-1], run)), is_channels_inner(y.layout))
    channel, column = tile.coordinate(1), tile.coordinate(last) * run
    (has_channel,) = (part.mask for part in tile.parts if 1 in part.span.dims)
    source = tile.moved({1: channel // multiplier}) if multiplier > 1 else tile
    corner = [*map(tile.coordinate, range(2, last)), column]
    corner = [at * stride - before for at, stride, (before, _) in zip(corner, op.stride, op.padding, strict=True)]
    start = k.full(0, compute)
    if bias:
        start = widened(k.load(bias[0], channel * bias[0].strides[0], has_channel), bias[0].dtype, compute)
    totals = [k.variable(start, tile.shape) for _ in range(run)]

    def within(dim: int, position: Any) -> Any:
        return (position >= 0) & (position < x.shape[dim])

    for row in k.range(math.prod(taps[:-1])):
        outer = unravel(row, taps[:-1])
        at = {axis + 2: corner[axis] + tap * op.dilation[axis] for axis, tap in enumerate(outer)}
        line = source.moved(at, all_of(*(within(dim, position) for dim, position in at.items())))
        filters = channel * w.strides[0] + sum(tap * stride for tap, stride in zip(outer, w.strides[2:], strict=False))
        pixels = {}
        for tap in range(taps[-1]):
            weight = widened(k.load(w, filters + tap * w.strides[-1], has_channel), w.dtype, compute)
            for index, total in enumerate(totals):
                step = index * op.stride[-1] + tap * op.dilation[-1]
                if step not in pixels:
                    position = corner[-1] + step
                    pixels[step] = line.moved({last: position}, within(last, position)).load_padded(x, compute)
                total.assign(total + pixels[step] * weight)
    for index, total in enumerate(totals):
        b.store_result(tile.moved({last: column + index}, column + index < y.shape[-1]) if run > 1 else tile, total)
    b.launch(k.finish(programs))


@register
class Depthwise(TritonEngine):
    name = "triton.depthwise"
    ops = (Conv,)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        op, (x, w), y = problem.anchor, problem.inputs[:2], problem.outputs[0]
        assert isinstance(op, Conv)
        require_elements(problem)
        if w.shape[1] != 1 or op.groups == 1 or x.dtype not in FLOATS:
            raise Declined("it takes floating-point convolutions with several groups of one input channel each")
        taps, width, inner = w.shape[-1], y.shape[-1], is_channels_inner(y.layout)
        if taps > _UNROLLED:
            raise Declined(f"it takes at most {_UNROLLED} taps along the last dimension")

        def cost(run: int, pack: bool) -> float:
            loads = len({i * op.stride[-1] + tap * op.dilation[-1] for i in range(run) for tap in range(taps)})
            work = (run * taps + 1.5 * loads + (1.5 if pack or not inner else 8) * taps) * ceil_div(width, run)
            return builder.traffic(problem) + problem.flops * work / (taps * width) / builder.SCALAR_FLOPS

        runs = [run for run in _RUNS if run <= width] if inner else [1]
        choices = [(run, True) for run in runs if inner] + [(runs[-1], False)]
        return [candidate(problem, add_depthwise, {"run": r, "pack": p}, cost=cost(r, p)) for r, p in choices]
