"""Puts together what models write out: activations, layer norm, softmax, rolls, and a linear layer's bias.

Arithmetic is matched as algebra, so the order of the factors does not matter. Attention itself is found later, by
`ir.passes.attention`. Training is left as it is: its backward pass needs the pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stridewise.ir.arrays import NUMPY
from stridewise.ir.builders.indexing import arange, reordered
from stridewise.ir.builders.norms import affine, layer_norm
from stridewise.ir.builders.reductions import precise_log_softmax, softmax
from stridewise.ir.formula import IDENTITY, Expr
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Cat, Linear, Pointwise, Reduce, Slice
from stridewise.ir.passes.rewriting import Rewriting
from stridewise.ir.types import FLOATS, HALVES, DType
from stridewise.layout.symbolic import same

_MAX_FACTORS = 8


@dataclass(eq=False)
class _Term:
    """An expression, equal to `scale` times the product of `powers`. Equal expressions are one object."""

    name: str
    operands: tuple[Any, ...]  # terms and numbers
    value: Value | None = None  # a tensor that holds it
    scale: float = 1
    powers: dict[_Term, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.powers = {self: 1}
        if self.name in ("mul", "div"):
            (a, above), (b, below) = ((x.scale, x.powers) if isinstance(x, _Term) else (x, {}) for x in self.operands)
            exponent = 1 if self.name == "mul" else -1
            cancels = any(above.get(term, 0) * power * exponent < 0 for term, power in below.items())
            if b and not cancels and len(above) + len(below) <= _MAX_FACTORS:  # x / x is not 1 everywhere
                self.scale = a * b if self.name == "mul" else a / b
                self.powers = _combined(above, below, exponent)


def _combined(a: dict[_Term, int], b: dict[_Term, int], exponent: int) -> dict[_Term, int]:
    """The factors of a · bᵉ."""
    return {term: a.get(term, 0) + exponent * b.get(term, 0) for term in {**a, **b}}


def _operands(term: Any, name: str) -> tuple[Any, ...]:
    return term.operands if isinstance(term, _Term) and term.name == name else ()


def _either_order(term: Any, name: str) -> list[tuple[_Term, Any]]:
    pair = _operands(term, name)
    return [(a, b) for a, b in (pair, pair[::-1]) if isinstance(a, _Term)] if pair else []


def _shifted(term: Any, number: float) -> _Term | None:
    """x, if the term is x + number."""
    return next((x for x, shift in _either_order(term, "add") if shift == number), None)


def is_rounding_of(number: float, exact: float, dtype: DType) -> bool:
    """Whether a model's constant stands for `exact`, as closely as its type, or seven printed digits, can."""
    rounded = [float(NUMPY[dtype].type(exact)), 1 / float(NUMPY[dtype].type(1 / exact))] if dtype in HALVES else []
    return any(math.isclose(number, x, rel_tol=1e-15 if dtype is DType.float64 else 3e-7) for x in (exact, *rounded))


def _is_multiple(term: Any, factor: float, x: _Term, dtype: DType, power: int = 1, gate: _Term | None = None) -> bool:
    """Whether the term is factor · x^power · gate."""
    if not isinstance(term, _Term) or term.powers != _combined({gate: 1} if gate else {}, x.powers, power):
        return False
    scale = math.prod([x.scale] * power)
    return scale != 0 and is_rounding_of(term.scale / scale, factor, dtype)


def _gates(gate: _Term, dtype: DType) -> Iterator[tuple[str, _Term, float]]:
    """Each (activation, x, c) for which the activation of x is c · x · gate."""
    for name, activation in (("sigmoid", "silu"), ("hardsigmoid", "hardswish")):
        yield from ((activation, x, 1) for x in _operands(gate, name))
    yield from (("hardswish", x, 1 / 6) for inner in _operands(gate, "relu6") if (x := _shifted(inner, 3)))
    for inner in _operands(_shifted(gate, 1), "erf"):
        for x in inner.operands:
            if isinstance(x, _Term) and _is_multiple(inner, math.sqrt(0.5), x, dtype):
                yield "gelu", x, 0.5
    for inner in _operands(_shifted(gate, 1), "tanh"):
        for total in inner.powers:
            for x, cube in _either_order(total, "add"):
                is_cubic = _is_multiple(cube, 0.044715, x, dtype, power=3)
                if is_cubic and _is_multiple(inner, math.sqrt(2 / math.pi), total, dtype):
                    yield "gelu_tanh", x, 0.5


def _activation(term: _Term, dtype: DType) -> tuple[str, _Term] | None:
    for gate in term.powers:
        for name, x, factor in _gates(gate, dtype):
            if _is_multiple(term, factor, x, dtype, gate=gate):
                return name, x
        for inner in _operands(gate, "relu6"):
            if (shifted := _shifted(inner, 3)) and _is_multiple(term, 1 / 6, gate, dtype):
                return "hardsigmoid", shifted
    return None


@dataclass
class _Deviation:
    """sqrt(mean((x - mean(x))²) + eps), over the last `count` dimensions."""

    x: _Term
    mean: _Term
    centred: _Term
    count: int
    eps: float

    @staticmethod
    def of(root: _Term) -> _Deviation | None:
        for variance, eps in (pair for total in _operands(root, "sqrt") for pair in _either_order(total, "add")):
            if variance.name != "mean" or isinstance(eps, _Term):
                continue
            square, dims = variance.operands
            centred = next(iter(square.powers))
            if (square.scale, square.powers) != (1, {centred: 2}) or centred.name != "sub":
                continue
            x, mean = centred.operands
            if _operands(mean, "mean") == (x, dims) and dims == tuple(range(x.value.ndim))[-len(dims) :]:
                return _Deviation(x, mean, centred, len(dims), eps)
        return None


def _rotation(y: Value) -> tuple[Value, int, int] | None:
    """(x, dim, cut), if y is x from `cut` on along `dim`, followed by what came before."""
    if y.node is None or not isinstance(y.node.op, Cat) or len(y.node.inputs) != 2:
        return None
    dim, (tail, head) = y.node.op.dim, y.node.inputs
    cut = head.shape[dim]
    if not (tail.node and head.node) or tail.node.inputs != head.node.inputs or not tail.node.inputs:
        return None
    is_rotated = same(tail.node.inputs[0].shape, y.shape) and all(
        isinstance(op, Slice) and same((op.dim, op.start, op.step), (dim, start, 1))
        for op, start in ((tail.node.op, cut), (head.node.op, 0))
    )
    return (tail.node.inputs[0], dim, cut) if is_rotated else None


class _Recognizer(Rewriting):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self._terms: dict[Value, _Term] = {}
        self._made: dict[tuple[Any, ...], _Term] = {}

    def _term(self, name: str, *operands: Any) -> _Term:
        if (key := (name, *operands)) not in self._made:
            self._made[key] = _Term(name, operands)
        return self._made[key]

    def _term_of(self, value: Value) -> _Term:
        if value not in self._terms:
            self._terms[value] = _Term("tensor", (), value)
        return self._terms[value]

    def _note(self, node: Node) -> _Term | None:
        """The expression that a node computes, if it is arithmetic in one floating-point type."""
        op, (y,) = node.op, node.outputs
        if y.dtype not in FLOATS or any(x.dtype is not y.dtype for x in node.inputs):
            return None
        arguments = list(map(self._term_of, node.inputs))
        if isinstance(op, Pointwise):
            (term,) = op.formula.evaluate(self._term, arguments)
        elif isinstance(op, Reduce) and op.dims and op.prologue.formula == IDENTITY:
            term = self._term(op.how, arguments[0], op.dims)
        else:
            return None
        if not isinstance(term, _Term) or y.is_empty or (term.value and not same(term.value.shape, y.shape)):
            return None
        term.value = term.value or y
        self._terms[y] = term
        return term

    def replacement(self, node: Node) -> Value | None:
        (y,) = node.outputs
        if (term := self._note(node)) is None:
            return self._roll(y)
        if (found := _activation(term, y.dtype)) and (x := found[1].value):
            self.g.label = found[0]
            return self.g.map(lambda a: Expr(found[0], a), self.new(x))
        return self._layer_norm(term) or self._keras_layer_norm(term) or self._softmax(term) or self._biased(term, node)

    def _normalized(self, deviation: _Deviation) -> Value:
        assert deviation.x.value is not None
        x, self.g.label = self.new(deviation.x.value), "layer_norm"
        return layer_norm(self.g, x, x.shape[-deviation.count :], None, None, deviation.eps)[0]

    def _layer_norm(self, term: _Term) -> Value | None:
        for root in term.powers:
            deviation = _Deviation.of(root)
            if deviation and (term.scale, term.powers) == (1, {deviation.centred: 1, root: -1}):
                return self._normalized(deviation)
        return None

    def _keras_layer_norm(self, term: _Term) -> Value | None:
        """x · factor + (bias - mean · factor), where factor is weight / deviation."""
        for scaled, shift in _either_order(term, "add"):
            bias, centring = _operands(shift, "sub") or (None, None)
            for x, factor in _either_order(scaled, "mul"):
                exponents = {power: part for part, power in getattr(factor, "powers", {}).items()}
                if exponents.keys() != {1, -1} or len(factor.powers) > 2 or factor.scale != 1:
                    continue
                deviation, parameters = _Deviation.of(exponents[-1]), [exponents[1].value, getattr(bias, "value", None)]
                is_norm = deviation and deviation.x is x and (deviation.mean, factor) in _either_order(centring, "mul")
                if deviation and is_norm and all(parameters):
                    return self.g.map(affine, self._normalized(deviation), *map(self.new, filter(None, parameters)))
        return None

    def _softmax(self, term: _Term) -> Value | None:
        """e / sum(e) or d - log(sum(e)), where e is exp(d) and d is x - max(x)."""
        if term.name not in ("div", "sub"):
            return None
        first, second = term.operands
        is_log = term.name == "sub"
        total = next(iter(_operands(second, "log")), None) if is_log else second
        e, dims = _operands(total, "sum") or (None, None)
        for d in _operands(e, "exp"):
            x, peak = _operands(d, "sub") or (None, None)
            if first is (d if is_log else e) and _operands(peak, "max") == (x, dims):
                self.g.label = "log_softmax" if is_log else "softmax"
                return (precise_log_softmax if is_log else softmax)(self.g, self.new(x.value), dims)
        return None

    def _biased(self, term: _Term, node: Node) -> Value | None:
        if term.name != "add" or len(node.inputs) != 2 or set(term.operands) != set(map(self._term_of, node.inputs)):
            return None
        for y, bias in (node.inputs, node.inputs[::-1]):
            product = y.node
            is_bias = bias.constant and same(bias.shape, y.shape[-1:]) and len(self.readers[y]) == 1
            if is_bias and product and product.op == Linear() and len(product.inputs) == 2:
                self.g.label = product.labels[0]
                return self.g.apply(product.op, *map(self.new, (*product.inputs, bias)))
        return None

    def _roll(self, y: Value) -> Value | None:
        """Along several dimensions, as shifted windows do, it is one lookup in place of a copy for each."""
        x, cuts = y, {}
        while (found := _rotation(x)) and found[1] not in cuts:
            x, cuts[found[1]] = found[0], found[2]
        if len(cuts) < 2 or self.g.device != "cpu":
            return None
        self.g.label = "roll"
        sources = {dim: arange(self.g, x.shape[dim], cut - x.shape[dim]) for dim, cut in cuts.items()}
        return reordered(self.g, self.new(x), sources)


def recognized(graph: Graph) -> Graph:
    recognizer = _Recognizer(graph)
    return recognizer.run(recognizer.replacement)
