"""Convolutions and matrix products."""

import functools
from collections.abc import Sequence

from torch.fx import Node

from stridewise.errors import DTypeError
from stridewise.frontend.lowering.table import Lowering, fake, lowers, not_floating
from stridewise.ir.build.conv import conv, conv_transpose
from stridewise.ir.build.products import matmul
from stridewise.ir.graph import Value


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


lowers("mm", unless=not_floating)(matmul)


@lowers("addmm", unless=not_floating)
def _addmm(g: Lowering, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if bias.dtype is not a.dtype and b.dtype is a.dtype:
        raise DTypeError(f"linear: input is {a.dtype} but bias is {bias.dtype}; they must be the same")
    if (beta, alpha) == (1, 1) and bias.shape == b.shape[1:]:
        return matmul(g, a, b, bias)
    # With beta == 0 the bias is not read, so that a NaN in it goes nowhere.
    return g.map(lambda y, c: y * alpha + c * beta if beta else y * alpha, matmul(g, a, b), bias)


def _is_batched(node: Node) -> str | None:
    b = fake(node.args[1])
    shared = [type(number) is int and number == wanted for number, wanted in ((b.stride(0), 0), (b.shape[0], 1))]
    return not_floating(node) if any(shared) else "stridewise has no kernel for products of two batches of matrices"


@lowers("bmm", unless=_is_batched)
def _bmm(g: Lowering, a: Value, b: Value) -> Value:
    """What a linear layer on an input that is not contiguous becomes: every matrix of b is the same one."""
    if b.shape[0] == 0:
        return g.full((*a.shape[:2], b.shape[2]), 0, a.dtype)
    return matmul(g, a, g.reshape(g.slice(b, 0, 0, 1), b.shape[1:]))
