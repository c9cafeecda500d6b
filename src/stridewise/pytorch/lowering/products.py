"""Convolutions and matrix products."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from stridewise.compat.conv_backend import conv_backend
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders.conv import conv, conv_transpose
from stridewise.ir.builders.matmul import matmul
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.layout import Backend, Layout
from stridewise.layout.symbolic import must, same, substituted
from stridewise.layout.windows import convolution_into
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.table import Lowered, Lowering, lowers, not_floating

_SMALLEST_FOR_BLAS = 400  # multiply-adds in one matrix of a batch; below it ATen has a loop of its own


@lowers("convolution", unless=not_floating)
def convolution(
    g: Lowering,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    name = f"conv{'_transpose' * transposed}{x.ndim - 2}d"
    if bias is not None and bias.dtype is not x.dtype and w.dtype is x.dtype:
        raise DTypeError(f"{name}: input is {x.dtype} but bias is {bias.dtype}; they must be the same")
    build = functools.partial(conv_transpose, output_padding=output_padding) if transposed else conv
    y = build(g, name, x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return g.slice(y, 1, 0, 0) if x.shape[1] == 0 else y  # eager gives no channels for none


_ATTRIBUTES = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def backend_of(call: Call) -> Backend:
    input, weight = call["input"], call["weight"]
    if input.device.type != "cpu":
        # Torch gives cuDNN no output padding as large as the stride, and float64 only in the contiguous format.
        extra = zip(itertools.cycle(call["output_padding"] or [0]), call["stride"] * (input.layout.ndim - 2))
        fits = input.dtype is not torch.float64 and all(padding < stride for padding, stride in extra)
        return Backend.CUDNN if fits and torch.backends.cudnn.enabled else Backend.CUDA
    # Capture has asked torch the same, and its guards keep the answer for all the sizes of one graph.
    settings = input.layout.shape, weight.layout.shape, input.dtype, *(call[name] for name in _ATTRIBUTES)
    name = conv_backend(*substituted(settings, lambda size: size.example))
    if name.startswith(("Nnpack", "Winograd")):  # both write contiguous results
        return Backend.NNPACK
    return Backend.NATIVE if name.startswith("Slow") else Backend.ONEDNN


@rule("convolution _convolution")
def _convolution_strides(call: Call) -> Layout:
    return convolution_into(call["input"].layout, call["weight"].layout, call.shape, call["groups"], backend_of(call))


lowers("mm", unless=not_floating)(matmul)


def _plus(g: Lowering, bias: Value, y: Value, beta: float, alpha: float, skips: Any) -> Value:
    """alpha y + beta bias. A term whose factor is 0 is not read, so a NaN in it goes nowhere; y only if `skips`."""
    if bias.dtype is not y.dtype:
        raise DTypeError(f"{g.label}: input is {y.dtype} but bias is {bias.dtype}; they must be the same")
    pairs = zip(bias.shape[::-1], y.shape[::-1], strict=False)
    if bias.ndim > y.ndim or not all(must((a == 1) | (a == b)) for a, b in pairs):
        raise ShapeError(f"{g.label}: bias {list(bias.shape)} does not broadcast to the product, {list(y.shape)}")
    if alpha == 0 and skips and y.dtype is y.dtype.accumulator:  # BLAS does so, and serves no half type
        return g.expand(g.map(lambda c: c * beta, bias), y.shape) if beta else g.full(y.shape, 0, y.dtype)

    def scaled(x: Any, factor: float) -> Any:
        return x if factor == 1 else x * factor

    return g.map(lambda p, c: scaled(p, alpha) + scaled(c, beta) if beta else scaled(p, alpha), y, bias)


@lowers("addmm", unless=not_floating)
def _addmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if bias.dtype is not a.dtype and b.dtype is a.dtype:
        raise DTypeError(f"linear: input is {a.dtype} but bias is {bias.dtype}; they must be the same")
    if (beta, alpha) == (1, 1) and same(bias.shape, b.shape[1:]):
        return matmul(g, a, b, bias)
    return _plus(g, bias, matmul(g, a, b), beta, alpha, skips=True)


@lowers("_addmm_activation", unless=not_floating)
def _addmm_activation(g: Lowering, *operands: Value, use_gelu: bool = False, **factors: float) -> Value:
    gelu = "gelu" if g.device == "cpu" else "gelu_tanh"  # cuBLAS has only the approximation
    return g.map(lambda y: Expr(gelu if use_gelu else "relu", y), _addmm(g, *operands, **factors))  # type: ignore[arg-type]


def _bmm(g: Lowering, a: Value, b: Value, is_shared: bool) -> Value:
    if a.ndim != 3 or b.ndim != 3 or not must(a.shape[0] == b.shape[0]):
        raise ShapeError(f"bmm: expected two batches of as many matrices, but got {list(a.shape)} and {list(b.shape)}")
    # A linear layer on an input that is not contiguous arrives with its weight repeated.
    return matmul(g, a, g.slice(b, 0, 0, 1) if is_shared and b.shape[0] else b)


def _is_shared(b: Lowered) -> bool:
    return same(b.eager.strides[:1], (0,))


lowers("bmm", unless=not_floating)(lambda g, a, b: _bmm(g, a, b, _is_shared(g.arguments[1])))
lowers("mv", "dot", unless=not_floating)(matmul)


@lowers("baddbmm", unless=not_floating)
def _baddbmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    y = _bmm(g, a, b, _is_shared(g.arguments[2]))
    return _plus(g, bias, y, beta, alpha, skips=a.shape[1] * a.shape[2] * b.shape[2] >= _SMALLEST_FOR_BLAS)
