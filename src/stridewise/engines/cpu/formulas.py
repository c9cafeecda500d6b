"""Formulas on vectors."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.codegen import BOOL, F32, I16, I32, Kernel, Type, Value, maths
from stridewise.engines.arrays import TYPES
from stridewise.ir.formula import Formula
from stridewise.ir.types import DType

_ROUNDER = 1.5 * 2**23  # adding it leaves round(x) in the low bits of a float32
_TRANSCENDENTAL = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "normal_cdf")
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge")},
    **{name: getattr(maths, name) for name in (*_TRANSCENDENTAL, "silu", "maximum", "minimum")},
    "div": operator.truediv,
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    **{"bitwise_left_shift": operator.lshift, "bitwise_right_shift": Value.signed_shift},
    "eq": Value.eq,
    "ne": Value.ne,
}
_LOGIC: dict[str, Callable[..., Value]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
}


def is_heavy(formula: Formula) -> bool:
    """Whether it takes dozens of instructions, and more registers than a tile of accumulators leaves."""
    terms = formula.expanded().terms
    return len(terms) > 10 or any(name in (*_TRANSCENDENTAL, "pow", "fmod") for name, _ in terms)


def _fits_16_bits(bound: Any) -> bool:
    """A bound that is an operand lies within an 8-bit range."""
    return isinstance(bound, Value) or abs(bound) < 2**15


def _quantized(steps: Value, zero: Value | None, low: Value, high: Value) -> Value:
    """One addition rounds, and leaves bits that are ordered like the numbers: so integer units can do the clamping.

    LLVM drops the way back to float32 if an integer is stored.
    """
    k = steps.k
    if zero is not None:
        low, high = low - zero, high - zero
    whole, low, high = ((value + _ROUNDER).bitcast(I32) for value in (steps, low, high))
    whole = k.min(k.max(whole, low), high)
    return (whole if zero is None else whole + zero.to(I32)).to(I16).to(F32)


def evaluate(k: Kernel, formula: Formula, compute: Type, arguments: Sequence[Value], lanes: int) -> list[Value]:
    """The results, `lanes` long. Each is of type `compute`, or BOOL."""

    def number(operand: Any) -> Value:
        return operand.to(compute) if isinstance(operand, Value) else k.constant(operand, compute)

    def truth(operand: Any) -> Value:
        return operand.to(BOOL) if isinstance(operand, Value) else k.constant(bool(operand), BOOL)

    def apply(name: str, *operands: Any) -> Value:
        if name == "where":
            return k.select(truth(operands[0]), *map(number, operands[1:]))
        if name in _LOGIC:
            return _LOGIC[name](*map(truth, operands))
        if name == "to_bool":
            return truth(operands[0])
        values = k.unify(*map(number, operands))
        if name == "quantize":
            steps, zero, low, high = values
            if compute is F32 and all(map(_fits_16_bits, operands[2:])):
                return _quantized(steps, zero if isinstance(operands[1], Value) or operands[1] else None, low, high)
            return k.min(k.max(k.intrinsic("rint", steps) + zero, low), high)
        if name.startswith("to_"):
            return values[0].to(TYPES[DType(name[3:])]).to(compute)
        if name in ("maximum", "minimum") and not isinstance(operands[1], Value) and not math.isnan(operands[1]):
            return (k.max if name == "maximum" else k.min)(*values)  # one instruction, and it keeps a NaN in the first
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*values)
        if name in ("pow", "fmod"):
            return maths.library(name, *values)
        return k.fma(*values) if name == "fma" else k.intrinsic("rint" if name == "round" else name, *values)

    results = formula.expanded(keep=("silu", "quantize")).evaluate(apply, arguments)
    return [(r if isinstance(r, Value) and r.type is BOOL else number(r)).splat(lanes) for r in results]
