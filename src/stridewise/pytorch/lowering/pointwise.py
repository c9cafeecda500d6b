"""Elementwise operators, as formulas."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.types import FLOATS, HALVES, DType
from stridewise.layout import Layout, elementwise, is_dense, preserve
from stridewise.layout.reals import Real
from stridewise.layout.symbolic import is_open
from stridewise.pytorch.eager_layout.common import into, iterate, over, preserving, tensor_operands
from stridewise.pytorch.eager_layout.table import BY_DEFAULT, Call, TensorMeta, all_contiguous, converted, rule
from stridewise.pytorch.lowering.table import Lowering, Objection, fake, fake_results, lowers


def _not_floating(node: Node) -> str | None:
    dtype = fake_results(node)[0].dtype
    return None if dtype.is_floating_point else f"stridewise has no {dtype} kernel for this operator"


def _bytes(node: Node) -> str | None:
    return _not_floating(node) if fake(node).dtype in (torch.int16, torch.int8, torch.uint8) else None


def _may_overflow(node: Node) -> str | None:
    """Eager raises if the value does not fit, and a kernel cannot."""
    x, value = fake(node.args[0]).dtype, fake(node.args[2]).dtype
    return _bytes(node) if torch.promote_types(x, value) is x else f"its {value} value may not fit {x}"


def formula(*names: str, unless: Objection = _not_floating, jumps: bool = False) -> Callable[[Any], Any]:
    """Register `function(*arguments)`, in which tensors are expressions, for elementwise operators.

    One that `jumps` sees its tensors as they would be stored: the digits that fusion keeps could move it a whole step.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def lower(g: Lowering, *args: Any, **kwargs: Any) -> Value:
            def traced(*terms: Any) -> Any:
                terms = tuple(map(stored, terms, operands)) if jumps else terms
                return function(*terms[: len(args)], **dict(zip(kwargs, terms[len(args) :], strict=True)))

            operands = [hoisted(g, operand) for operand in (*args, *kwargs.values())]
            return g.map(traced, *operands, dtype=g.dtype)

        lowers(*names, unless=unless)(lower)
        rule(" ".join(names), BY_DEFAULT)(tensor_operands)  # which have the tag `pointwise` differs between releases
        return function

    return register


class Varying(float):
    """A number that capture left symbolic. It becomes a tensor, so that each new value needs no new kernel."""


def hoisted(g: Lowering, operand: Any) -> Any:
    return g.literal(operand, g.dtype.accumulator) if isinstance(operand, Varying) else operand


def stored(term: Any, operand: Any) -> Any:
    return term.to(operand.dtype) if isinstance(operand, Value) and operand.dtype in HALVES else term


def _both(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


def _scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Expr) and factor == 1 else x * factor


def _primitive(name: str) -> Callable[..., Expr]:
    return functools.partial(Expr, name)


for _name in (
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "erf",
):
    formula(_name)(_primitive(_name))
for _name in ("silu", "hardswish", "hardsigmoid", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"):
    formula(_name)(_primitive(_name))
for _name in ("neg", "abs", "relu", "maximum", "minimum"):
    formula(_name, unless=_bytes)(_primitive(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    formula(_name, jumps=True)(_primitive(_name))

formula(*_both("copysign"))(_primitive("copysign"))
formula(*_both("add"), unless=_bytes)(lambda a, b, alpha=1: a + _scaled(b, alpha))
formula(*_both("sub"), unless=_bytes)(lambda a, b, alpha=1: a - _scaled(b, alpha))
formula(*_both("rsub"), unless=_bytes)(lambda a, b, alpha=1: b - _scaled(a, alpha))
formula(*_both("mul"), unless=_bytes)(_primitive("mul"))
formula(*_both("div"), "true_divide.Tensor")(_primitive("div"))
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / x.sqrt())
formula("log2")(lambda x: x.log() * (1 / math.log(2)))
formula("log10")(lambda x: x.log() * (1 / math.log(10)))
formula("sign", "sgn", jumps=True)(lambda x: (x > 0) - (x < 0))
formula("addcmul")(lambda x, a, b, value=1: x + _scaled(a, value) * b)
formula("addcdiv")(lambda x, a, b, value=1: x + _scaled(a, value) / b)
formula("where.self", unless=_bytes)(_primitive("where"))
formula("masked_fill.Scalar", unless=_bytes)(lambda x, mask, value: mask.where(value, x))
formula("masked_fill.Tensor", unless=_may_overflow)(lambda x, mask, value: mask.where(value, x))
formula("clamp_min", "clamp_min.Tensor", unless=_bytes)(_primitive("maximum"))
formula("clamp_max", "clamp_max.Tensor", unless=_bytes)(_primitive("minimum"))
formula("leaky_relu")(lambda x, negative_slope=0.01: x.leaky_relu(negative_slope))
formula("_prelu_kernel")(_primitive("leaky_relu"))
formula("gelu")(lambda x, approximate="none": x.gelu_tanh() if approximate == "tanh" else x.gelu())
formula("threshold")(lambda x, threshold, value: (x <= threshold).where(value, x))
formula("mish")(lambda x: x * x.exp().log1p().tanh())
formula("softplus")(lambda x, beta=1, threshold=20: (x * beta > threshold).where(x, (x * beta).exp().log1p() / beta))


@formula("elu")
def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    if _scaled(x, input_scale) is x:
        return _scaled(x.elu(alpha), scale)
    return _scaled((x > 0).where(x, (x * input_scale).expm1() * alpha), scale)


@formula("clamp", "clamp.Tensor", unless=_bytes)
def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@formula("hardtanh")
def _hardtanh(x: Expr, min_val: Any = -1, max_val: Any = 1) -> Expr:
    return x.relu6() if (min_val, max_val) == (0, 6) else x.clamp(min_val, max_val)


@formula("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Expr) or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return Expr("pow", x, exponent)
    power = x.sqrt() if abs(exponent) == 0.5 else functools.reduce(_primitive("mul"), [x] * int(abs(exponent)))
    return power if exponent > 0 else 1 / power


@functools.cache
def _promoted(*kinds: Any) -> DType:
    """torch's common dtype of two operands, each a (dtype, has dimensions) pair or a Python type."""
    a, b = (
        torch.empty([0] * kind[1], dtype=TO_TORCH[kind[0]], device="meta") if isinstance(kind, tuple) else kind()
        for kind in kinds
    )
    return FROM_TORCH[torch.result_type(a, b)]


def wrapped(number: int, dtype: DType) -> int:
    limits = torch.iinfo(TO_TORCH[dtype])
    return (number - limits.min) % (1 << limits.bits) + limits.min


def _predicate(name: str) -> Callable[..., Value]:
    def lower(g: Lowering, *operands: Any) -> Value:
        kinds = [
            (x.dtype, x.ndim > 0) if isinstance(x, Value) else float if isinstance(x, float | Real) else int
            for x in operands
        ]
        common = _promoted(kinds[0], kinds[-1])

        # A number or a 0-D tensor is compared as a tensor of the common type would hold it, and an integer wraps.
        is_whole = common not in FLOATS and common is not DType.bool
        wide = DType.int64 if is_whole else common.accumulator
        operands = tuple(g.literal(x, wide) if is_open(x) else x for x in operands)
        narrows = is_whole and any(isinstance(x, Value) and x.dtype.size > common.size for x in operands)

        def held(term: Any, operand: Any) -> Any:
            if is_whole and not isinstance(operand, Value):
                return wrapped(operand, common)
            return Expr(f"to_{common}", term) if narrows or common in HALVES else stored(term, operand)

        tensors = [g.literal(x, common.accumulator) if isinstance(x, Varying) else x for x in operands]
        compute = DType.int64 if narrows else common.accumulator
        return g.map(lambda *terms: Expr(name, *map(held, terms, tensors)), *tensors, dtype=DType.bool, compute=compute)

    return lower


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    lowers(*_both(_name))(_predicate(_name))
for _name in ("logical_and", "logical_or", "logical_not"):
    lowers(_name)(_predicate(_name))
lowers("isnan")(lambda g, x: _predicate("ne")(g, x, x))


rule("add sub mul div true_divide copysign xlogy")(over(0, 1))
rule("rsub")(over(1, 0))
rule("clamp.Tensor")(over(0, 1, 2))
rule("masked_fill pow.Scalar")(all_contiguous)
rule("hardtanh")(preserving)


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    stand_ins = [
        torch.empty((0,) * min(x.layout.ndim, 1), dtype=x.dtype, device="meta") if isinstance(x, TensorMeta) else x
        for x in operands
    ]
    return torch.result_type(stand_ins[0], stand_ins[-1])


@rule("eq ne lt le gt ge logical_and logical_or logical_xor")
def _comparison_strides(call: Call) -> Layout:
    operands = call[0], call[1]
    if all(is_dense(x.layout) for x in operands if isinstance(x, TensorMeta)):  # then a copy changes nothing
        return iterate(operands, call.dtype)
    return iterate(operands, _common_dtype(operands))


@rule("isnan isposinf isneginf signbit logical_not abs")
def _unconverted_strides(call: Call) -> Layout:
    return elementwise(call[0].layout)


@rule("where.self")
def _where_strides(call: Call) -> Layout:
    return elementwise(call[0].layout, converted(call[1], call.dtype), converted(call[2], call.dtype))


@rule("_prelu_kernel")
def _prelu_strides(call: Call) -> Layout:
    return into(preserve(call[0].layout), call, call[0].layout, call[1].layout)
