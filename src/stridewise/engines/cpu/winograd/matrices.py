"""The matrices of Winograd's minimal filtering F(m, r), and their application to vectors.

y = A (G w ⊙ B x) gives m outputs of an r-tap correlation from m + r - 1 products: polynomials evaluated at finite
points and at infinity, multiplied, and interpolated. The points come in ± pairs, which halves the additions.

For integers the points are whole, and G is scaled until it is whole too. The result is then a known multiple of y.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen import Value

Matrix = tuple[tuple[float, ...], ...]
# ±√2 and ±1/√2 give half the error of the usual ±1 and ±2.
_POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, math.sqrt(2), -math.sqrt(2), math.sqrt(0.5), -math.sqrt(0.5)),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
}
_OUTPUT_COUNTS = {1: [1], 3: [2, 4], 5: [2], 7: [2]}  # by taps. Eight points lose digits, so only seven taps get them
_WHOLE_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}
_UNPAIRED_POINTS = {3: (0, 1), 5: (0, 1, -1, 2)}  # for the two-tap phase of a strided filter


class Transforms(NamedTuple):
    data: Matrix  # B
    filter: Matrix  # G
    output: Matrix  # A
    scale: int  # of the result


def output_counts(taps: int) -> list[int]:
    """The m for which F(m, taps) exists and saves something, or [1] for a single tap."""
    return _OUTPUT_COUNTS.get(taps, [])


@functools.cache
def transforms(outputs: int, taps: int, whole: bool = False) -> Transforms:
    points = (_WHOLE_POINTS if whole else _POINTS | _UNPAIRED_POINTS)[outputs + taps - 1]
    others = [points[:index] + points[index + 1 :] for index in range(len(points))]
    data = [[*np.atleast_1d(np.poly(roots))[::-1], 0] for roots in others] + [np.atleast_1d(np.poly(points))[::-1]]
    divisors = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    scale = math.lcm(*map(int, divisors)) if whole else 1
    filters = [[scale * p**t / divisor for t in range(taps)] for p, divisor in zip(points, divisors, strict=True)]
    # The point at infinity takes its scale in A, which works in wider integers than G.
    output = [[*(p**row for p in points), scale * (row == outputs - 1)] for row in range(outputs)]

    def tidy(matrix: Any) -> Matrix:
        return tuple(tuple(round(float(entry), 14) for entry in row) for row in matrix)

    return Transforms(tidy(data), tidy([*filters, [0] * (taps - 1) + [1]]), tidy(output), scale)


def _combination(coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for coefficient, value in terms[1:]:
        total = (
            total + value
            if coefficient == 1
            else total - value
            if coefficient == -1
            else value.k.fma(value, coefficient, total)
        )
    return total


def evaluate_at_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """B or G times a vector. The rows for p and -p are the sum and the difference of the same two halves."""
    if len(matrix) in _UNPAIRED_POINTS:
        return [_combination(row, values) for row in matrix]
    results = [_combination(matrix[0], values)]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        shared = _combination([(a + b) / 2 for a, b in zip(plus, minus, strict=True)], values)
        odd = [(a - b) / 2 for a, b in zip(plus, minus, strict=True)]
        if 1 in odd or not shared.type.is_float:
            opposed = _combination(odd, values)
            results += [shared + opposed, shared - opposed]
        else:  # a common factor comes free with the last additions
            factor = max(odd, key=abs)
            opposed = _combination([entry / factor for entry in odd], values)
            results += [shared.k.fma(opposed, sign * factor, shared) for sign in (1, -1)]
    return results + [_combination(row, values) for row in matrix[1:][-1:]]


def interpolate(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """A times a vector. Even rows take the sum of each pair of values, and odd rows their difference."""
    if len(values) % 2:
        return [_combination(row, values) for row in matrix]
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    folded = [[values[0], *(a + b for a, b in pairs), values[-1]], [values[0], *(a - b for a, b in pairs), values[-1]]]
    return [_combination((row[0], *row[1:-1:2], row[-1]), folded[index % 2]) for index, row in enumerate(matrix)]


class Filtering(NamedTuple):
    """F(outputs, taps) at a stride. Every `step`-th input and tap form a phase of stride 1, and the phases add up.

    Three taps at stride 2 are F(m, 2) plus m plain products: 2m + 1 multiplications in place of 3m.
    """

    outputs: int
    taps: int
    step: int = 1
    whole: bool = False  # for integers; only at stride 1

    @staticmethod
    def choices(taps: int, step: int) -> list["Filtering"]:
        counts = output_counts(taps) if step == 1 else {(3, 2): [2, 4]}.get((taps, step), [])
        return [Filtering(outputs, taps, step) for outputs in counts]

    @property
    def scale(self) -> int:
        """The multiple of the result that it gives."""
        return transforms(self.outputs, self.taps, True).scale if self.whole else 1

    @property
    def growth(self) -> tuple[float, float]:
        """How much larger than their inputs the transformed data and the transformed filter can be, at stride 1."""
        found = transforms(self.outputs, self.taps, self.whole)
        data, filters = (max(sum(map(abs, row)) for row in matrix) for matrix in (found.data, found.filter))
        return data, filters

    @property
    def size(self) -> int:
        """How many inputs a tile reads, which is also how many products it takes."""
        return (self.outputs - 1) * self.step + self.taps

    def _phases(self) -> list[Transforms | None]:
        """None for a phase of one tap, which needs no transform."""
        lengths = (len(range(phase, self.taps, self.step)) for phase in range(self.step))
        return [transforms(self.outputs, taps, self.whole) if taps > 1 else None for taps in lengths]

    def data(self, values: Sequence[Value]) -> list[Value]:
        parts = ((phase, values[index :: self.step]) for index, phase in enumerate(self._phases()))
        return [v for phase, part in parts for v in (evaluate_at_points(phase.data, part) if phase else part)]

    def filter(self, values: Sequence[Value]) -> list[Value]:
        parts = ((phase, list(values[index :: self.step])) for index, phase in enumerate(self._phases()))
        return [v for phase, w in parts for v in (evaluate_at_points(phase.filter, w) if phase else w * self.outputs)]

    def output(self, values: Sequence[Value]) -> list[Value]:
        remaining, parts = iter(values), []
        for phase in self._phases():
            part = list(itertools.islice(remaining, len(phase.data) if phase else self.outputs))
            parts.append(interpolate(phase.output, part) if phase else part)
        return [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
