"""Normalisation. Statistics are always taken in float32 or wider, which is what `stash_type` asks for by default."""

import functools
import math
import operator
from typing import Any

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import norms
from stridewise.ir.builders.attention import rms_norm
from stridewise.ir.builders.reductions import moments, vector_norm
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.graph import Value
from stridewise.ir.ops import Reshape
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known, must_equal, same
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.pointwise import power
from stridewise.onnx.table import dim_of, rule

_MAX_LRN_SIZE = 31


@rule("BatchNormalization", choices={"spatial": (1,)})
def _batch_norm(
    g: Reading,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    """Inference has a use for training mode too: it is how a net standardises its weights."""
    if x.ndim == 1:  # samples of one channel
        column = g.reshape(x, (x.numel, 1))
        y, *rest = _batch_norm(g, column, *parameters, epsilon=epsilon, momentum=momentum, training_mode=training_mode)
        return [g.reshape(y, x.shape), *rest]
    weight, bias, mean, variance = (p if p.dtype is x.dtype else g.cast(p, x.dtype.accumulator) for p in parameters)
    if not (training_mode if g.opset >= 14 else any(g.results[1:])):
        return [norms.batch_norm(g, x, mean, variance, weight, bias, epsilon)]
    norms.check_parameters("batch_norm", x, x.shape[1:2], weight, bias, mean, variance)
    y = norms.batch_norm_training(g, x, [], weight, bias, momentum, epsilon)[0]
    pairs = zip(parameters[2:], moments(g, x, (0, *range(2, x.ndim))), strict=True)
    return [y, *(g.map(lambda a, b: a * momentum + b * (1 - momentum), a, g.reshape(b, a.shape)) for a, b in pairs)]


def _repeated(g: Reading, parameter: Value, channels: int) -> Value:
    """From one for each group to one for each channel."""
    spread = g.expand(g.reshape(parameter, (parameter.numel, 1)), (parameter.numel, channels // parameter.numel))
    return g.reshape(spread, (spread.numel,))


@rule("InstanceNormalization")
def _instance_norm(g: Reading, x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """Group norm is exported as this on a view with a channel for each group, and that view could cost a copy."""
    norms.check_parameters("instance_norm", x, x.shape[1:2], weight, bias)
    source, groups = x, x.shape[1]
    if x.node and isinstance(x.node.op, Reshape):
        (whole,) = x.node.inputs
        if whole.ndim > 2 and same(whole.shape[:1], x.shape[:1]) and known(whole.shape[1] % groups == 0):
            source = whole
    scale, shift = (
        None if g.is_filled(parameter, neutral) else _repeated(g, parameter, source.shape[1])
        for parameter, neutral in ((weight, 1), (bias, 0))
    )
    return g.reshape(norms.group_norm(g, source, groups, scale, shift, epsilon)[0], x.shape)


@rule("GroupNormalization")
def _group_norm(
    g: Reading, x: Value, weight: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if g.opset < 21 and weight.shape == bias.shape == (num_groups,):
        weight, bias = (_repeated(g, parameter, x.shape[1]) for parameter in (weight, bias))
    return norms.group_norm(g, x, num_groups, weight, bias, epsilon)[0]


def _scaled(g: Reading, y: Value, weight: Value, bias: Value | None) -> Value:
    """The parameters broadcast, so they need not have the normalised shape."""
    result = g.map(norms.affine, y, weight, bias, dtype=weight.dtype)
    if not must_equal(result.shape, y.shape):
        raise ShapeError("the scale and the bias must broadcast to the input")
    return result


@rule("LayerNormalization", choices={"stash_type": (1,)})
def _layer_norm(
    g: Reading,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    dim = dim_of(axis, x.ndim)
    y, *statistics = norms.layer_norm(g, x, x.shape[dim:], None, None, epsilon)
    kept = (*x.shape[:dim], *[1] * (x.ndim - dim))
    return [_scaled(g, y, weight, bias), *(g.reshape(g.cast(s, DType.float32), kept) for s in statistics)]


@rule("RMSNormalization")
def _rms_norm(
    g: Reading, x: Value, weight: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return _scaled(g, rms_norm(g, x, x.shape[dim_of(axis, x.ndim) :], None, epsilon)[0], weight, None)


@rule("LpNormalization", choices={"p": (1, 2)})
def _lp_norm(g: Reading, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = vector_norm(g, x, p, dim_of(axis, x.ndim), keepdim=True, dtype=x.dtype.accumulator)
    return g.map(lambda a, n: n.eq(0).where(0, a / n), x, norm)


@rule("LRN", limits=f"`size` up to {_MAX_LRN_SIZE}")
def _lrn(g: Reading, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    if not 1 <= size <= _MAX_LRN_SIZE:
        raise UnsupportedError(f"size={size} is not from 1 to {_MAX_LRN_SIZE}")
    padded = constant_pad(g, x, [(0, 0), ((size - 1) // 2, math.ceil((size - 1) / 2)), *[(0, 0)] * (x.ndim - 2)])

    def normalized(a: Any, *neighbours: Any) -> Any:
        squares = functools.reduce(operator.add, (n * n for n in neighbours))
        return a / power(squares.fma(alpha / size, bias), beta)

    return g.map(normalized, x, *(g.slice(padded, 1, start, x.shape[1]) for start in range(size)))
