"""Batch, instance, group, layer and weight norm. Statistics come in the accumulator's type."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.reductions import moments, reduce
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Conv, Normalize, Pointwise, Reshape
from stridewise.ir.types import DType
from stridewise.layout.symbolic import holds, is_open, known, must, must_equal, same


def check_parameters(name: str, x: Value, shape: Sequence[int], *parameters: Value | None) -> None:
    for parameter in parameters:
        if parameter is not None and not must_equal(parameter.shape, tuple(shape)):
            raise ShapeError(
                f"{name}: input {list(x.shape)} expects parameters of shape {list(shape)}, not {list(parameter.shape)}"
            )
        if parameter is not None and parameter.dtype not in (x.dtype, x.dtype.accumulator):
            raise DTypeError(f"{name}: input is {x.dtype} but a parameter is {parameter.dtype}")


def affine(y: Any, weight: Any, bias: Any) -> Any:
    """y * weight + bias, where either may be None."""
    if weight is None:
        return y if bias is None else y + bias
    return y * weight if bias is None else y.fma(weight, bias)


def scale_and_shift(
    g: Graph, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value]:
    """(x - mean) / sqrt(variance + eps) * weight + bias as x * scale + shift."""
    wide = mean.dtype.accumulator
    scale = g.map(lambda v, w: (1 if w is None else w) / (v + eps).sqrt(), variance, weight, dtype=wide)
    return scale, g.map(lambda m, s, b: (-m).fma(s, 0 if b is None else b), mean, scale, bias, dtype=wide)


def standardized(g: Graph, x: Value, mean: Value, factor: Value, weight: Value | None, bias: Value | None) -> Value:
    """(x - mean) * factor * weight + bias. Subtracting first keeps the digits of an input with a large mean."""
    scale = factor if weight is None else g.map(lambda f, w: f * w, factor, weight)
    return g.map(lambda a, m, s, b: affine(a - m, s, b), x, mean, scale, bias)


def instances_of(x: Value) -> Value | None:
    """Instance norm arrives as a batch norm of x [N, C, ...] viewed as [1, N C, ...]; that view may cost a copy."""
    if known(x.shape[0] == 1) and x.node is not None and isinstance(x.node.op, Reshape):
        (source,) = x.node.inputs
        if source.ndim == x.ndim and same(source.shape[2:], x.shape[2:]):
            return source
    return None


def batch_norm(
    g: Graph, x: Value, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """With stored statistics. The scale and the shift are constants, and the multiply-add fuses into what made x."""
    check_parameters("batch_norm", x, x.shape[1:2], weight, bias, mean, variance)
    scale, shift = (g.per_channel(v, x.ndim) for v in scale_and_shift(g, mean, variance, weight, bias, eps))
    return g.map(affine, x, scale, shift)


def _batch_moments(g: Graph, x: Value) -> tuple[Value, ...]:
    """Those of a convolution's result come from plain sums in float64, which its kernel can take.

    Under a large mean they lose far fewer digits of the variance than the convolution's own rounding has.
    """
    dims, is_made = (0, *range(2, x.ndim)), x.node is not None and isinstance(x.node.op, Conv)
    if not is_made or g.device != "cpu" or x.dtype is not DType.float32 or is_open(x.numel) or x.is_empty:
        return moments(g, x, dims)
    sums = reduce(g, "sum", dims, lambda a: (a, a * a), x, dtype=DType.float64)
    both = Formula.trace(lambda total, squares, n: (total / n, (squares / n - total / n * (total / n)).maximum(0)), 3)
    return g.add(Pointwise(both, (x.dtype,) * 2, DType.float64), *sums, g.literal(x.numel // x.shape[1], DType.float64))


def batch_norm_training(
    g: Graph, x: Value, running: Sequence[Value], weight: Value | None, bias: Value | None, momentum: float, eps: float
) -> list[Value]:
    """y, the batch's mean and 1 / sqrt(variance + eps), then the new `running` mean and variance if those are given."""
    check_parameters("batch_norm", x, x.shape[1:2], weight, bias, *running)
    instances, space = instances_of(x), range(2, x.ndim)
    source = instances or x
    mean, variance = moments(g, source, space) if instances else _batch_moments(g, x)
    factor = g.map(lambda v: 1 / (v + eps).sqrt(), variance)
    y = standardized(g, source, mean, factor, *(p and g.reshape(p, mean.shape) for p in (weight, bias)))
    mean, variance, factor = (g.reshape(statistic, x.shape[1:2]) for statistic in (mean, variance, factor))
    if running and holds(x.numel > 0):
        count = x.numel // x.shape[1]
        ratio = count / (count - 1) if is_open(count) or count > 1 else math.nan  # of one element, 0 times infinity
        rate, unbias = (g.literal(n, mean.dtype) for n in (momentum, ratio))
        running = [
            g.map(lambda old, new, r: old * (1 - r) + new * r, running[0], mean, rate),
            g.map(lambda old, new, r, u: old * (1 - r) + new * u * r, running[1], variance, rate, unbias),
        ]
    return [g.reshape(y, x.shape), mean, factor, *running]


def group_norm(g: Graph, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    """y, then each group's mean and 1 / sqrt(variance + eps), as [batch, groups, 1].

    Each channel is reduced alone, which suits either memory format. A group's statistics follow from those.
    """
    if x.ndim < 2 or groups < 1 or not must(x.shape[1] % groups == 0):
        raise ShapeError(f"group_norm: the channels of input {list(x.shape)} cannot be split into {groups} groups")
    n, c = x.shape[:2]
    check_parameters("group_norm", x, (c,), weight, bias)
    means, variances = moments(g, x, range(2, x.ndim))
    grouped, wide = (n, groups, c // groups), means.dtype
    mean, variance = g.reshape(means, grouped), g.reshape(variances, grouped)
    if not known(c <= groups):
        own, (mean,) = mean, reduce(g, "mean", [2], lambda m: m, mean, dtype=wide)
        (variance,) = reduce(g, "mean", [2], lambda v, a, m: v + (a - m) * (a - m), variance, own, mean, dtype=wide)
    factor = g.map(lambda v: 1 / (v + eps).sqrt(), variance)
    spread = [g.reshape(g.expand(statistic, grouped), means.shape) for statistic in (mean, factor)]
    y = standardized(g, x, spread[0], spread[1], *(p and g.per_channel(p, x.ndim) for p in (weight, bias)))
    return [y, mean, factor]


def layer_norm(
    g: Graph, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    """y, then the mean and 1 / sqrt(variance + eps) over the trailing `shape`, in whose place they have one size 1."""
    outer = x.shape[: x.ndim - len(shape)]
    if not must_equal(x.shape[len(outer) :], tuple(shape)):
        raise ShapeError(f"layer_norm: input {list(x.shape)} does not end in {list(shape)}")
    check_parameters("layer_norm", x, shape, weight, bias)
    count = math.prod(shape)
    y, *statistics = g.add(Normalize(eps, statistics=True), g.reshape(x, (*outer, count)))
    if weight or bias:
        y = g.map(affine, y, *(parameter and g.reshape(parameter, (count,)) for parameter in (weight, bias)))
    return [g.reshape(y, x.shape), *statistics]


def weight_norm(g: Graph, v: Value, gain: Value, dim: int | None) -> tuple[Value, Value]:
    """gain * v / |v| and |v|, with the norm taken over every dimension but `dim`."""
    others = [d for d in range(v.ndim) if dim is None or d != wrap(dim, v.ndim)]
    reduced = [1 if d in others else size for d, size in enumerate(v.shape)]
    if gain.numel != math.prod(reduced):
        raise ShapeError(
            f"weight_norm: v {list(v.shape)} and dim {dim} need g of shape {reduced}, not {list(gain.shape)}"
        )
    gain = g.reshape(gain, reduced)
    (squares,) = reduce(g, "sum", others, lambda a: a * a, v, dtype=v.dtype.accumulator)
    norm = g.map(lambda s: s.sqrt(), squares)
    return g.map(lambda a, scale: a * scale, v, g.map(lambda n, w: w / n, norm, gain)), norm
