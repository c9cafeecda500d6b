"""Finds the nodes that might turn one row of moderate numbers into NaN or infinity, as 0 / 0 does."""

import enum
import math
from collections.abc import Sequence
from typing import Any

from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Normalize, Pointwise, Reduce, View
from stridewise.ir.types import DType

LEAST_POSITIVE = 1e-30
_SUM = Formula.trace(lambda a, b: a + b, 2)
_DEFINED = frozenset(
    (
        *("add", "sub", "mul", "fma", "neg", "abs", "maximum", "minimum", "copysign", "sin", "cos", "tanh", "sigmoid"),
        *("erf", "normal_cdf", "floor", "ceil", "trunc", "round", "lt", "le", "gt", "ge", "eq", "ne", "where"),
        *("logical_and", "logical_or", "logical_not", "clamp", "relu", "relu6", "leaky_relu", "elu", "gelu"),
        *("gelu_tanh", "silu", "hardsigmoid", "hardswish", "quantize", "dequantize"),
        *(f"to_{dtype}" for dtype in DType if dtype is not DType.float16),
    )
)


class Sign(enum.IntEnum):
    ANY, NOT_NEGATIVE, POSITIVE = range(3)


def _sign_of(number: float) -> Sign:
    return Sign.POSITIVE if number >= LEAST_POSITIVE else Sign.NOT_NEGATIVE if number >= 0 else Sign.ANY


def _follow(formula: Formula, signs: Sequence[Sign], steady: Sequence[bool]) -> tuple[list[Sign], bool]:
    """The signs of the results, and whether all terms are defined. What is `steady` is the same in every row."""
    found, alike, is_defined = list(signs), list(steady), True

    def sign(operand: Any) -> Sign:
        return found[operand] if isinstance(operand, int) else _sign_of(float(operand))

    for name, operands in formula.terms:
        given, same = list(map(sign, operands)), [isinstance(x, str) or alike[x] for x in operands]
        if name in ("sqrt", "to_float32", "to_float64", "to_bfloat16"):
            result = given[0]
        elif name == "maximum" or (name == "add" and min(given)):
            result = max(given)
        elif name == "clamp":
            result = min(max(given[:2]), given[2])
        else:
            is_square = name == "mul" and operands[0] == operands[1]
            result = Sign(is_square or name in ("abs", "relu") or (name in ("mul", "div") and min(given) > 0))
        if name == "div":
            is_total = same[1] or given[1] is Sign.POSITIVE
        else:
            is_total = name in _DEFINED or (name == "sqrt" and given[0] is not Sign.ANY)
        is_defined &= all(same) or (is_total and all(isinstance(x, int) or math.isfinite(float(x)) for x in operands))
        found.append(result)
        alike.append(all(same))
    return list(map(sign, formula.results)), is_defined


def _formula_of(node: Node) -> Formula | None:
    op = node.op.prologue if isinstance(node.op, Reduce) else node.op
    return op.formula if isinstance(op, Pointwise) else None


class Signs:
    """Of a graph's values, as far as norms and their kin show them.

    A norm's epsilon may be a tensor. It is taken to be positive, and listed in `epsilons` for each call to check.
    """

    def __init__(self, g: Graph) -> None:
        self._signs = {x: _sign_of(number) for x, number in g.literals.items()}
        self.epsilons: list[Value] = []
        for node in g.nodes:
            if _formula_of(node) == _SUM and Sign.NOT_NEGATIVE in self._of(node.inputs):
                unknown = [x for x in node.inputs if not x.ndim and x not in self._signs]
                self.epsilons += unknown
                self._signs |= dict.fromkeys(unknown, Sign.POSITIVE)
            if formula := _formula_of(node):
                found, _ = _follow(formula, self._of(node.inputs), [False] * formula.arity)
                most = Sign.NOT_NEGATIVE if isinstance(node.op, Reduce) else Sign.POSITIVE
                self._signs |= {y: min(sign, most) for y, sign in zip(node.outputs, found, strict=True) if sign}
            elif isinstance(node.op, View) and node.inputs[0] in self._signs:
                self._signs[node.outputs[0]] = self._signs[node.inputs[0]]

    def _of(self, values: Sequence[Value]) -> list[Sign]:
        return [self._signs.get(x, Sign.ANY) for x in values]

    def stays_finite(self, node: Node, steady: Sequence[bool]) -> bool:
        """For a view or a row-wise node. `steady` says which inputs are the same for all tokens."""
        if node.outputs[0].dtype is DType.float16 or getattr(node.op, "how", None) == "prod":
            return False
        if formula := _formula_of(node):
            return _follow(formula, self._of(node.inputs), steady)[1]
        return not isinstance(node.op, Normalize) or _sign_of(node.op.eps) is Sign.POSITIVE
