"""A real tensor held as a sum of scaled tensors, so that scales and shifts merge before any of them is applied."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from stridewise import layout
from stridewise.ir.builders.quantized import F32, Factor, operand
from stridewise.ir.formula import BYTE_RANGES, Expr
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import View
from stridewise.ir.types import DType
from stridewise.layout.symbolic import known, space_of


def is_several(factor: Factor) -> TypeGuard[Value]:
    return isinstance(factor, Value) and not known(factor.numel <= 1)


class Term(NamedTuple):
    """(value - zero) * scale."""

    value: Value
    scale: Factor = 1
    zero: Factor = 0

    @property
    def is_known(self) -> bool:
        """Whether one positive scale and one zero point that fits the bytes hold for all of it, whatever the call."""
        if isinstance(self.scale, Value) or isinstance(self.zero, Value):
            return False
        least, most = BYTE_RANGES[self.value.dtype]
        return 0 < self.scale < math.inf and self.zero in range(least, most + 1)

    def viewed(self, g: Graph, op: View) -> "Term | None":
        """A view of bytes that have a scale for each channel, if its scales still lie along one dimension."""
        factors = []
        for factor in self[1:]:
            if is_several(factor):
                spread = op.view(layout.expand(layout.contiguous(factor.shape), self.value.shape))
                if spread is None or space_of(factor.shape):
                    return None
                sizes = [
                    1 if known(stride == 0) else n for n, stride in zip(spread[0].shape, spread[0].strides, strict=True)
                ]
                steps = [stride for n, stride in zip(sizes, spread[0].strides, strict=True) if not known(n <= 1)]
                if len(steps) != 1 or space_of(sizes) or 0 in sizes:
                    return None
                factor = g.reshape(g.slice(g.reshape(factor, (factor.numel,)), 0, spread[1], max(sizes), *steps), sizes)
            elif isinstance(factor, Value):
                factor = g.reshape(factor, ())
            factors.append(factor)
        return Term(g.apply(op, self.value), *factors)


class Grid(NamedTuple):
    """What to quantise to: round(real * inverse) + zero, from `low` to `high`."""

    inverse: Factor
    zero: Factor
    low: int
    high: int
    dtype: DType

    @property
    def is_known(self) -> bool:
        return not isinstance(self.inverse, Value) and not isinstance(self.zero, Value) and 0 < self.inverse < 1e30

    def step(self, real: float) -> int:
        """Where a number lands on a known grid, rounded as a kernel would."""
        assert not isinstance(self.inverse, Value) and not isinstance(self.zero, Value)
        with np.errstate(over="ignore"):
            steps = np.rint(np.float32(real) * np.float32(self.inverse))
        return int(min(max(steps + self.zero, self.low), self.high))


def _combined(g: Graph, function: Callable[..., Any], *factors: Factor) -> Factor:
    if not any(isinstance(factor, Value) for factor in factors):
        return function(*factors)
    return g.map(function, *(f if isinstance(f, Value) else operand(g, f) for f in factors), dtype=F32)


def times(g: Graph, a: Factor, b: Factor) -> Factor:
    return b if a == 1 else a if b == 1 else _combined(g, lambda x, y: x * y, a, b)


def plus(g: Graph, a: Factor, b: Factor) -> Factor:
    return b if a == 0 else a if b == 0 else _combined(g, lambda x, y: x + y, a, b)


@dataclass(frozen=True)
class Affine:
    """clamp(the sum of `terms` + shift, low, high). `labels` name the operations that have gone into it."""

    terms: tuple[Term, ...]
    shift: Factor = 0
    low: float = -math.inf
    high: float = math.inf
    labels: tuple[str, ...] = ()

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def bytes(self) -> Term | None:
        """The one term of what is merely an 8-bit tensor dequantised."""
        plain = len(self.terms) == 1 and self.shift == 0 and not self.is_clamped
        return self.terms[0] if plain and self.terms[0].value.dtype in BYTE_RANGES else None

    def scaled(self, g: Graph, factor: Factor) -> "Affine":
        terms = tuple(term._replace(scale=times(g, term.scale, factor)) for term in self.terms)
        return replace(self, terms=terms, shift=0 if self.shift == 0 else times(g, self.shift, factor))

    def added(self, g: Graph, other: "Affine | Factor") -> "Affine":
        if not isinstance(other, Affine):
            return replace(self, shift=plus(g, self.shift, other))
        # A sum fuses with what made its first operand, and bytes are the cheapest to leave in memory.
        terms = sorted((*self.terms, *other.terms), key=lambda term: (term.value.dtype in BYTE_RANGES, term.scale == 1))
        return Affine(tuple(terms), plus(g, self.shift, other.shift), labels=self.labels + other.labels)

    def _sum(self, g: Graph) -> tuple[Callable[..., Expr], list[Any]]:
        """The unclamped sum as a function and its operands. A scale of 1, or a shift or zero of 0, is left out."""

        def unless(neutral: int, factor: Factor) -> Value | None:
            return None if factor == neutral else operand(g, factor)

        def total(*operands: Any) -> Expr:
            *triples, y = operands
            for x, scale, zero in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
                x = x if zero is None else x - zero
                y = (x if y is None else x + y) if scale is None else x * scale if y is None else x.fma(scale, y)
            return y

        triples = [item for t in self.terms for item in (t.value, unless(1, t.scale), unless(0, t.zero))]
        return total, [*triples, unless(0, self.shift)]

    def real(self, g: Graph, dtype: DType) -> Value:
        total, operands = self._sum(g)

        def clamped(*terms: Any) -> Expr:
            y = total(*terms)
            y = y if self.low == -math.inf else y.maximum(self.low)
            return y if self.high == math.inf else y.minimum(self.high)

        return g.map(clamped, *operands, dtype=dtype, compute=F32)

    def quantized(self, g: Graph, grid: Grid) -> Value:
        """One multiply-add for each term. Rounding keeps order, so the clamp moves behind it and joins the grid's."""
        steps = self.scaled(g, grid.inverse)
        shift = plus(g, steps.shift, grid.zero)
        for term in steps.terms:
            if term.zero != 0:
                shift = plus(g, shift, _combined(g, lambda zero, scale: -zero * scale, term.zero, term.scale))
        total, operands = Affine(tuple(term._replace(zero=0) for term in steps.terms), operand(g, shift))._sum(g)
        bounds = [
            usual if (step := grid.step(real)) == usual else operand(g, step)
            for real, usual in ((self.low, grid.low), (self.high, grid.high))
        ]
        return g.map(lambda *x: total(*x[:-2]).quantize(0, *x[-2:]), *operands, *bounds, dtype=grid.dtype, compute=F32)
