"""Division with rounding and remainders, of integers and floats; and bitwise operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from stridewise import layout
from stridewise.errors import UnsupportedError
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops import integers
from stridewise.ir.types import FLOATS, HALVES, DType
from stridewise.layout.symbolic import is_open
from stridewise.pytorch.eager_layout.common import over, tensor_operands
from stridewise.pytorch.eager_layout.table import rule
from stridewise.pytorch.lowering.pointwise import hoisted, stored, wrapped
from stridewise.pytorch.lowering.table import Lowering, fake, lowers


def _integers_off_cpu(node: Node) -> str | None:
    y = fake(node)
    if y.is_cpu or y.is_floating_point() or y.dtype is torch.bool:
        return None
    return f"stridewise has no {y.dtype} kernel for this operator on a GPU"


def _on_integers(g: Lowering, function: Callable[..., Any], a: Any, b: Any, divides: bool = False) -> Value:
    """Eager first converts both operands to the result's type, in which a number or a 0-D tensor may wrap."""

    def held(x: Any) -> Any:
        x = g.literal(x, DType.int64) if is_open(x) else x
        if not isinstance(x, Value):
            return wrapped(int(x), g.dtype)
        return x if x.dtype is g.dtype else g.map(lambda term: term, x, dtype=g.dtype, compute=DType.int64)

    if g.dtype is DType.bool:
        raise UnsupportedError(f"{g.label}: it is not implemented for truth values")
    shape = layout.broadcast_shapes(*(x.shape for x in (a, b) if isinstance(x, Value)))
    a, b = held(a), held(b)
    if divides and (isinstance(b, Value) or b == 0) and 0 not in shape:
        b = integers.nonzero(g, b)
    return g.map(function, a, b, dtype=g.dtype, compute=DType.int64)


def _floor_quotient(a: Any, b: Any) -> Expr:
    """Python's rule. Flooring the rounded quotient would be off by one where that rounds up to an integer."""
    quotient, rest = Expr("div", a, b), Expr("fmod", a, b)
    whole = (a - rest) / b - integers.overshoots(rest, b)
    floored = whole.floor() + (whole - whole.floor() > 0.5)
    return Expr("eq", b, 0).where(quotient, whole.ne(0).where(floored, Expr("copysign", 0, quotient)))


_ROUNDED = {
    None: functools.partial(Expr, "div"),
    "trunc": lambda a, b: Expr("div", a, b).trunc(),
    "floor": _floor_quotient,
}


@lowers("div.Tensor_mode", "div.Scalar_mode", unless=_integers_off_cpu)
def _divide(g: Lowering, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if g.dtype not in FLOATS:
        return _on_integers(g, integers.floor_quotient if rounding_mode == "floor" else integers.quotient, a, b, True)
    a, b, function = hoisted(g, a), hoisted(g, b), _ROUNDED[rounding_mode]
    return g.map(lambda x, y: function(stored(x, a), stored(y, b)), a, b, dtype=g.dtype)  # type: ignore[operator]


def _remainder(floors: bool, g: Lowering, a: Any, b: Any) -> Value:
    def signed(rest: Expr, divisor: Any) -> Expr:
        return integers.floored(rest, divisor) if floors else rest

    def held(term: Any) -> Any:
        return Expr(f"to_{g.dtype}", term) if g.dtype in HALVES else term

    if g.dtype not in FLOATS:
        return _on_integers(g, lambda x, y: signed(integers.rest(x, y), y), a, b, divides=True)
    a, b = hoisted(g, a), hoisted(g, b)
    return g.map(lambda x, y: signed(Expr("fmod", held(x), held(y)), held(y)), a, b, dtype=g.dtype)


def _bitwise(on_integers: Callable[..., Any], on_truths: str | None, g: Lowering, a: Any, b: Any) -> Value:
    """Truth values stay in the arithmetic of the floats that they come from and select, and so fuse with those."""
    if g.dtype is DType.bool and on_truths:
        return g.map(functools.partial(Expr, on_truths), a, b if isinstance(b, Value) else bool(b), dtype=g.dtype)
    return _on_integers(g, on_integers, a, b)


def _register(name: str, overloads: str, lower: Callable[..., Value]) -> None:
    lowers(*(f"{name}.{overload}" for overload in overloads.split()), unless=_integers_off_cpu)(lower)
    rule(name)(over(0, 1))


_register("floor_divide", "default", functools.partial(_divide, rounding_mode="floor"))
_register("fmod", "Tensor Scalar", functools.partial(_remainder, False))
_register("remainder", "Tensor Scalar Scalar_Tensor", functools.partial(_remainder, True))
for _name, _logic in (("bitwise_and", "logical_and"), ("bitwise_or", "logical_or"), ("bitwise_xor", "ne")):
    _register(_name, "Tensor Scalar Scalar_Tensor", functools.partial(_bitwise, functools.partial(Expr, _name), _logic))
for _side, _shifted in (("left", integers.shifted_left), ("right", integers.shifted_right)):
    _shift = functools.partial(_bitwise, _shifted, None)
    _register(f"bitwise_{_side}_shift", "Tensor Tensor_Scalar Scalar_Tensor", _shift)
    _register(f"__{_side[0]}shift__", "Tensor Scalar", _shift)


@lowers("bitwise_not", unless=_integers_off_cpu)
def _bitwise_not(g: Lowering, x: Value) -> Value:
    return g.map(lambda a: ~a, x) if g.dtype is DType.bool else g.map(lambda a: -1 - a, x, compute=DType.int64)


rule("bitwise_not")(tensor_operands)
