"""Fourier transforms and random numbers, which only a saved model runs on our kernels.

A complex tensor is its two parts, so it can pass through views and plain arithmetic, but be no input or output.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise import layout
from stridewise.compat.schemas import Operator, operator_name
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.ir.builders import random
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat, fourier
from stridewise.ir.ops.fourier import Complex
from stridewise.pytorch.lowering.table import Lowered, Lowering, fake

_DRAWS = {"rand": random.uniform, "randn": random.normal}
_MOVES = {
    *("alias.default", "clone.default", "detach.default", "expand.default", "permute.default", "select.int"),
    *("slice.Tensor", "squeeze.dim", "squeeze.dims", "transpose.int", "unsqueeze.default", "view.default"),
    *("t.default", "_unsafe_view.default"),
}


def _dense(x: Value) -> Lowered:
    return Lowered(x, layout.contiguous(x.shape))


def _complex(g: Lowering, x: Any) -> Any:
    if isinstance(x, Value):
        return Complex(x, g.full(x.shape, 0, x.dtype))
    return x if isinstance(x, Complex) else (getattr(x, "real", x), getattr(x, "imag", 0))


def _along(g: Lowering, x: Complex, dim: int, change: Callable[[Complex], Complex]) -> Complex:
    order = list(range(x.real.ndim))
    order[dim], order[-1] = order[-1], order[dim]
    return Complex(*(g.permute(y, order) for y in change(Complex(*(g.permute(part, order) for part in x)))))


def _transformed(g: Lowering, x: Complex, dims: Sequence[int], norm: int, forward: bool) -> Complex:
    """`norm` says whether to divide by nothing, by the root of the number of points, or by that number."""
    points, x = math.prod(x.real.shape[dim] for dim in dims), x if forward else x.swapped
    for dim in dims:
        x = _along(g, x, dim, lambda row: fourier.transform(g, row, row.real.shape[-1]))
    x = Complex(*(g.map(lambda a, n: a / n, y, points ** (norm / 2)) for y in x)) if norm else x
    return x if forward else x.swapped


def _of_real(g: Lowering, x: Value, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    y, count = _transformed(g, _complex(g, x), dims, norm, True), x.shape[dims[-1]]
    return Complex(*(g.slice(part, dims[-1], 0, count // 2 + 1) for part in y)) if onesided else y


def _to_real(g: Lowering, x: Complex, dims: Sequence[int], norm: int, length: int) -> Value:
    x = _along(
        g, _transformed(g, x, dims[:-1], norm, False), dims[-1], lambda row: fourier.whole_spectrum(g, row, length)
    )
    return _transformed(g, x, dims[-1:], norm, False).real


def _combined(*formulas: Callable[..., Any]) -> Callable[..., Complex]:
    def build(g: Lowering, a: Any, b: Any, alpha: float = 1) -> Complex:
        return Complex(*(g.map(f, *_complex(g, a), *_complex(g, b), alpha) for f in formulas))

    return build


def _magnitude(g: Lowering, x: Complex) -> Value:
    wide = g.map(lambda a, b: (a * a + b * b).sqrt(), *x, dtype=FROM_TORCH[torch.float64])
    return g.cast(wide, x.real.dtype)


_BUILDS: dict[str, Callable[..., Any]] = {
    "_fft_r2c.default": _of_real,
    "_fft_c2c.default": _transformed,
    "_fft_c2r.default": _to_real,
    "complex.default": lambda g, a, b: Complex(
        *(g.expand(x, layout.broadcast_shapes(a.shape, b.shape)) for x in (a, b))
    ),
    "view_as_real.default": lambda g, x: g.apply(Cat(x.real.ndim), *(g.reshape(p, (*p.shape, 1)) for p in x)),
    "view_as_complex.default": lambda g, x: Complex(
        *(g.reshape(g.slice(x, x.ndim - 1, n, 1), x.shape[:-1]) for n in range(2))
    ),
    "abs.default": _magnitude,
    "add.Tensor": _combined(lambda p, q, r, s, f: p + r * f, lambda p, q, r, s, f: q + s * f),
    "sub.Tensor": _combined(lambda p, q, r, s, f: p - r * f, lambda p, q, r, s, f: q - s * f),
    "mul.Tensor": _combined(lambda p, q, r, s, _: p * r - q * s, lambda p, q, r, s, _: p * s + q * r),
}


def _name(node: Node) -> str:
    return operator_name(node.target) if isinstance(node.target, Operator) else ""


def _draw(node: Node) -> Callable[..., Value] | None:
    return _DRAWS.get(_name(node).removesuffix(".default").removesuffix("_like"))


def takes(node: Node) -> bool:
    tensors = [x for x in map(fake, (node, *node.all_input_nodes)) if isinstance(x, torch.Tensor)]
    if not any(x.is_complex() for x in tensors):
        return _draw(node) is not None
    is_plain = not any(x.is_conj() or x.is_neg() for x in tensors) and len({x.real.dtype for x in tensors}) == 1
    return is_plain and (_name(node) in _BUILDS or _name(node) in _MOVES)


def lower(g: Lowering, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Lowered | Complex:
    """For a call that it `takes`. A complex tensor among the arguments is a `Complex`."""
    g.label = _name(node).partition(".")[0]
    if draw := _draw(node):
        shape = args[0].value.shape if isinstance(args[0], Lowered) else tuple(args[0])
        return _dense(draw(g, shape, FROM_TORCH[fake(node).dtype], zlib.crc32(g.key.encode())))
    if _name(node) in _MOVES:
        assert isinstance(node.target, Operator)
        return Complex(*(g.call(node.target, (_dense(x), *args[1:]), kwargs, [x.dtype]).value for x in args[0]))
    y = _BUILDS[_name(node)](g, *(x.value if isinstance(x, Lowered) else x for x in args), **kwargs)
    return _dense(y) if isinstance(y, Value) else y
