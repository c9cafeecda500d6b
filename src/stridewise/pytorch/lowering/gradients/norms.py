"""The gradients of the norms: one pass for the sums, and one for the input's gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stridewise.ir.builders.norms import instances_of, standardized
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.graph import Graph, Value
from stridewise.layout import Layout, contiguous, in_format, is_empty, suggested_format
from stridewise.layout.symbolic import maximum, same
from stridewise.pytorch.eager_layout.table import Call, find_rule, rule
from stridewise.pytorch.lowering.norms import packed_format
from stridewise.pytorch.lowering.table import Lowering, lowers, not_floating

Gradients = list[Value | None]


def _sums(g: Graph, dims: Sequence[int], dy: Value, x: Value, mean: Value) -> tuple[Value, ...]:
    """Of dy, and of dy (x - mean)."""
    return reduce(g, "sum", dims, lambda d, a, m: (d, d * (a - m)), dy, x, mean, dtype=x.dtype.accumulator)


def _input_gradient(g: Graph, dy: Value, x: Value, mean: Value, scale: Value, slope: Value, shift: Value) -> Value:
    return g.map(lambda d, a, m, s, k, c: d.fma(s, (a - m).fma(k, c)), dy, x, mean, scale, slope, shift, dtype=x.dtype)


def _corrections(g: Graph, count: int, factor: Value, plain: Value, centred: Value, gain: Value | None) -> list[Value]:
    """The slope and the shift by which the statistics' own dependence on x enters its gradient."""
    share = g.literal(-1 / maximum(count, 1), factor.dtype)
    common = g.map(lambda f, n, w: f * n if w is None else f * n * w, factor, share, gain)
    return [g.map(lambda c, s, f: c * s * f * f, common, centred, factor), g.map(lambda c, s: c * s, common, plain)]


def _wanted(
    g: Lowering, wanted: Sequence[bool], dx: Value, totals: Sequence[Value], like: Value, shape: Any
) -> Gradients:
    """What nobody wants is dropped from the graph later."""
    typed = [g.reshape(g.cast(v, dtype or like.dtype), shape) for v, dtype in zip(totals, g.dtypes[1:3], strict=True)]
    return [value if asked else None for value, asked in zip((dx, *typed), wanted, strict=True)]


@lowers("native_batch_norm_backward", unless=not_floating)
def _batch_norm(
    g: Lowering,
    dy: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    factor: Value,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    wide, instances, space = x.dtype.accumulator, instances_of(x), range(2, x.ndim)
    source, dims = instances or x, space if instances else (0, *space)
    kept = [1 if dim in dims else size for dim, size in enumerate(source.shape)]
    if not training:
        mean, factor = running_mean, g.map(lambda v: 1 / (v + eps).sqrt(), running_var, dtype=wide)
    mean, factor = (g.reshape(g.cast(statistic, wide), kept) for statistic in (mean, factor))
    dy, gain = g.reshape(dy, source.shape), weight and g.reshape(weight, kept)
    scale = factor if gain is None else g.map(lambda f, w: f * w, factor, gain)
    # With stored statistics dx needs no sums. Coming first, it joins the kernel that makes dy.
    dx = g.map(lambda d, s: d * s, dy, scale, dtype=x.dtype)
    plain, centred = _sums(g, dims, dy, source, mean)
    if training:
        corrections = _corrections(g, math.prod(source.shape[dim] for dim in dims), factor, plain, centred, gain)
        dx = _input_gradient(g, dy, source, mean, scale, *corrections)
    totals = g.map(lambda s, f: s * f, centred, factor), plain
    return _wanted(g, wanted, g.reshape(dx, x.shape), totals, weight or x, x.shape[1:2])


@rule("native_batch_norm_backward")
def _batch_norm_backward_strides(call: Call) -> list[Layout]:
    gradient, input = call[0].layout, call[1].layout
    suggested = suggested_format(input)
    fast = packed_format(input) if packed_format(gradient) and suggested_format(gradient) is suggested else None
    return [(fast or suggested)(input.shape)]


@lowers("native_layer_norm_backward", unless=not_floating)
def _layer_norm(
    g: Lowering,
    dy: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    factor: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> Gradients:
    wide, outer = x.dtype.accumulator, x.ndim - len(shape)
    mean, factor = g.cast(mean, wide), g.cast(factor, wide)

    def weighted(d: Any, *w: Any) -> Any:
        return d * w[0] if w else d

    gain = [weight] if weight else []
    plain, centred = reduce(
        g,
        "sum",
        range(outer, x.ndim),
        lambda d, a, m, *w: (weighted(d, *w), weighted(d, *w) * (a - m)),
        dy,
        x,
        mean,
        *gain,
        dtype=wide,
    )
    slope, shift = _corrections(g, math.prod(shape), factor, plain, centred, None)
    operands = (dy, x, mean, factor, slope, shift, *gain)
    dx = g.map(lambda d, a, m, f, k, c, *w: weighted(d, *w).fma(f, (a - m).fma(k, c)), *operands, dtype=x.dtype)
    totals = reduce(g, "sum", range(outer), lambda d, a, m, f: (d * (a - m) * f, d), dy, x, mean, factor, dtype=wide)
    return _wanted(g, wanted, dx, totals, weight or bias or x, shape)


@lowers("native_group_norm_backward", unless=not_floating)
def _group_norm(
    g: Lowering,
    dy: Value,
    x: Value,
    mean: Value,
    factor: Value,
    weight: Value | None,
    n: int,
    c: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    """As in the forward pass, each channel is reduced alone, and a group's sums follow from those."""
    wide, grouped = x.dtype.accumulator, (n, groups, c // groups)
    source = x if same(x.shape[:2], (n, c)) else g.reshape(x, (n, c, area))
    dy, kept = g.reshape(dy, source.shape), (n, c, *[1] * (source.ndim - 2))
    mean, factor = (g.reshape(g.cast(statistic, wide), (n, groups, 1)) for statistic in (mean, factor))

    def spread(statistic: Value) -> Value:
        return g.reshape(g.expand(statistic, grouped), kept)

    means = spread(mean)
    plain, centred = (g.reshape(total, grouped) for total in _sums(g, range(2, source.ndim), dy, source, means))
    gain = g.literal(1, wide) if weight is None else g.reshape(weight, grouped[1:])
    by_group = reduce(g, "sum", [2], lambda p, s, w: (p * w, s * w), plain, centred, gain, dtype=wide)
    slope, shift = _corrections(g, area * grouped[2], factor, by_group[0], by_group[1], None)
    scale = g.map(lambda f, w: f * w, factor, gain)
    dx = _input_gradient(g, dy, source, means, spread(scale), spread(slope), spread(shift))
    totals = reduce(g, "sum", [0], lambda p, s, f: (s * f, p), plain, centred, factor, dtype=wide)
    return _wanted(g, wanted, g.reshape(dx, x.shape), totals, weight or x, (c,))


@rule("native_group_norm_backward")
def _group_norm_backward_strides(call: Call) -> list[Layout]:
    input = call["input"].layout
    return [contiguous(input.shape) if is_empty(input) else in_format(input, suggested_format(input))]


@lowers("_weight_norm_interface_backward", unless=not_floating)
def _weight_norm(g: Lowering, dw: Value, v: Value, gain: Value, norm: Value, dim: int) -> list[Value]:
    kept, wide = [size if d == dim else 1 for d, size in enumerate(v.shape)], v.dtype.accumulator
    (along,) = reduce(g, "sum", [d for d in range(v.ndim) if d != dim], lambda d, a: d * a, dw, v, dtype=wide)
    norm = g.reshape(norm, kept)
    dv = g.map(lambda d, a, s, n, w: (d - a * (s / (n * n))) * (w / n), dw, v, along, norm, g.reshape(gain, kept))
    return [dv, g.reshape(g.map(lambda s, n: s / n, along, norm, dtype=gain.dtype), gain.shape)]


@lowers("batch_norm_elemt", unless=not_floating)
def _batch_norm_again(
    g: Lowering, x: Value, weight: Value | None, bias: Value | None, mean: Value, factor: Value, eps: float
) -> Value:
    """A batch norm's result from its saved statistics, with the forward pass's arithmetic."""
    vectors = [vector and g.per_channel(vector, x.ndim) for vector in (weight, bias)]
    mean, factor = (g.per_channel(statistic, x.ndim) for statistic in (mean, factor))
    return standardized(g, x, mean, factor, *vectors)


@rule("batch_norm_elemt")
def _batch_norm_layout(call: Call) -> Layout | list[Layout]:
    forward = find_rule(torch.ops.aten.native_batch_norm.default)
    assert forward is not None
    return forward(call)
