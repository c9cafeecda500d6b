"""Convolutions, their gradients and linear layers of any size and layout, one product at a time.

These kernels use no tensor core and no workspace. They rank after ATen, and so serve a policy with `fallback=False`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.engines.cuda.triton.builder import AFTER_ATEN, Builder, TritonEngine, candidate
from stridewise.engines.cuda.triton.language import Var, all_of, unravel
from stridewise.engines.cuda.triton.tiles import Tile, cover, cover_channels
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.engines.registry import register
from stridewise.ir.ops import Conv, ConvDgrad, Convolution, ConvWgrad, Fused, Linear
from stridewise.ir.ops.base import is_channels_inner
from stridewise.ir.types import DType, Shape

Terms = Callable[[Any], Callable[[Any], Var]]  # terms(i)(j) is one product


def _exact(b: Builder) -> DType:
    dtype = b.inputs[0].dtype
    return DType.int32 if dtype is DType.int8 else dtype.accumulator


def _store_sum(b: Builder, tile: Tile, outer: int, inner: int, terms: Terms, bias_dim: int) -> None:
    """The result is the bias plus a sum of sums, which keeps each of them short."""
    k, compute = tile.k, b.outputs[0].dtype.accumulator
    zero = k.full(0, _exact(b))
    total = k.variable(zero, tile.shape)
    for i in k.range(outer) if outer * inner else ():
        term, part = terms(i), k.variable(zero, tile.shape)
        for j in k.range(inner):
            part.assign(part + term(j))
        total.assign(total + part)
    result, ones = total.to(compute), [1] * (len(b.outputs[0].shape) - 1 - bias_dim)
    for bias in b.inputs[2:]:
        result = result + tile.load(bias.at(0, (*bias.shape, *ones), (*bias.strides, *ones)), compute)
    b.store_result(tile, result)


def _within(positions: Sequence[Var], extents: Shape) -> Var | None:
    return all_of(*((p >= 0) & (p < extent) for p, extent in zip(positions, extents, strict=True)))


def _read_by(op: Convolution, outputs: Sequence[Any], taps: Sequence[Any]) -> list[Var]:
    """The position in x that a tap of an output reads."""
    axes = zip(outputs, taps, op.stride, op.dilation, op.padding, strict=True)
    return [output * stride + tap * dilation - before for output, tap, stride, dilation, (before, _) in axes]


def _forward(b: Builder, op: Conv, tile: Tile, here: list[Var]) -> tuple[int, int, Terms]:
    (x, w), (_, channel, *outputs) = b.inputs[:2], here
    first = channel // (w.shape[0] // op.groups) * w.shape[1]

    def terms(flat: Any) -> Callable[[Any], Var]:
        taps = unravel(flat, w.shape[2:])
        at = _read_by(op, outputs, taps)
        pixel = tile.moved(dict(enumerate(at, 2)), _within(at, x.shape[2:]))
        return lambda c: (
            pixel.moved({1: first + c}).load_padded(x, _exact(b))
            * tile.moved(dict(enumerate([channel, c, *taps]))).load(w, _exact(b))
        )

    return math.prod(w.shape[2:]), w.shape[1], terms


def _data_gradient(b: Builder, op: ConvDgrad, tile: Tile, here: list[Var]) -> tuple[int, int, Terms]:
    (dy, w), (_, channel, *positions) = b.inputs[:2], here
    count = w.shape[0] // op.groups
    first, own = channel // w.shape[1] * count, channel % w.shape[1]

    def terms(flat: Any) -> Callable[[Any], Var]:
        taps = unravel(flat, w.shape[2:])
        reach = [p - start for p, start in zip(positions, _read_by(op, [0] * op.rank, taps), strict=True)]
        at = [distance // stride for distance, stride in zip(reach, op.stride, strict=True)]
        exact = ((distance % stride).eq(0) for distance, stride in zip(reach, op.stride, strict=True))
        reached = tile.moved({}, all_of(_within(at, dy.shape[2:]), *exact))
        return lambda c: (
            reached.moved(dict(enumerate([first + c, *at], 1))).load_padded(dy, _exact(b))
            * reached.moved(dict(enumerate([first + c, own, *taps]))).load_padded(w, _exact(b))
        )

    return math.prod(w.shape[2:]), count, terms


def _weight_gradient(b: Builder, op: ConvWgrad, tile: Tile, here: list[Var]) -> tuple[int, int, Terms]:
    (x, dy), dw, (channel, own, *taps) = b.inputs, b.outputs[0], here
    source = channel // (dw.shape[0] // op.groups) * dw.shape[1] + own
    lines = (dy.shape[0], *dy.shape[2:-1])

    def terms(flat: Any) -> Callable[[Any], Var]:
        sample, *outer = unravel(flat, lines)

        def term(column: Any) -> Var:
            at = _read_by(op, [*outer, column], taps)
            pixel = tile.moved(dict(enumerate([sample, source, *at])), _within(at, x.shape[2:]))
            gradient = tile.moved(dict(enumerate([sample, channel, *outer, column])))
            return pixel.load_padded(x, _exact(b)) * gradient.load(dy, _exact(b))

        return term

    return math.prod(lines), dy.shape[-1], terms


def _add_convolution(b: Builder) -> None:
    op, y = b.problem.op, b.outputs[0]
    k = b.kernel(op.kind)
    tile, programs = cover_channels(k, y.shape, is_channels_inner(y.layout))
    sums: Any = {Conv: _forward, ConvDgrad: _data_gradient, ConvWgrad: _weight_gradient}[type(op)]
    outer, inner, terms = sums(b, op, tile, [tile.coordinate(dim) for dim in range(len(y.shape))])
    _store_sum(b, tile, outer, inner, terms, bias_dim=1)
    b.launch(k.finish(programs))


def _add_linear(b: Builder) -> None:
    (x, w), y, k = b.inputs[:2], b.outputs[0], b.kernel("linear")
    last, (step, along) = len(y.shape) - 1, (x.strides[-1], w.strides[1])
    tile, programs = cover(k, y.shape, range(last), (last,), 32)
    # Each operand is viewed over the result's dimensions, and moved along its own last one.
    rows, columns = x.at(0, (*x.shape[:-1], 1), x.strides), w.at(0, w.shape[:1], w.strides[:1])

    def term(i: Any) -> Var:
        return tile.load(rows, _exact(b), i * step) * tile.load(columns, _exact(b), i * along)

    _store_sum(b, tile, 1, w.shape[1], lambda _: term, bias_dim=last)
    b.launch(k.finish(programs))


@register
class General(TritonEngine):
    name = "triton.general"
    ops = (Conv, ConvDgrad, ConvWgrad, Linear)

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        if isinstance(problem.op, Fused):  # or a tuner would keep this in place of the two parts on faster engines
            raise Declined("it takes no epilogue")
        return [candidate(problem, _add_linear if isinstance(problem.op, Linear) else _add_convolution, **AFTER_ATEN)]
