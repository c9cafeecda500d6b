"""Discrete Fourier transforms of any length, in n log n.

The operator takes powers of two. Any other length, or an open one, is a convolution with a chirp (Bluestein's method),
for n k = (n² + k² − (k − n)²) / 2. All is in float64, so that the faint parts of a spectrum do not take the rounding
error of the loud ones.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise.errors import ShapeError
from stridewise.ir.arrays import Arrays
from stridewise.ir.builders import indexing
from stridewise.ir.builders.resample import constant_pad
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.base import Op
from stridewise.ir.ops.integers import rest
from stridewise.ir.types import DType, TensorType
from stridewise.layout.symbolic import Size, is_open, maximum, minimum, must

LONGEST = 1 << 26


@dataclass(frozen=True)
class Fft(Op):
    """(real, imaginary, cosines, sines) → the two parts of each row's transform.

    The parts are [rows, n], for a power of two. The tables have the first half of the turn by −2π / n.
    """

    kind = "fft"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs[:2]

    def evaluate(self, *inputs: np.ndarray) -> Arrays:
        y = np.fft.fft(inputs[0].astype(np.float64) + 1j * inputs[1].astype(np.float64))
        return [y.real, y.imag]


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    @property
    def swapped(self) -> "Complex":
        """The transform of this, swapped again, is the inverse transform times the length."""
        return Complex(self.imaginary, self.real)


def _turns(g: Graph, steps: Value, whole: Size) -> Complex:
    """exp(−2πi · steps / whole)."""
    angles = g.map(lambda k, n: k / n * (-2 * math.pi), steps, whole, dtype=DType.float64)
    return Complex(*(g.map(f, angles) for f in (lambda a: a.cos(), lambda a: a.sin())))


def _times(g: Graph, a: Complex, b: Complex) -> Complex:
    return Complex(g.map(lambda p, q, r, s: p * r - q * s, *a, *b), g.map(lambda p, q, r, s: p * s + q * r, *a, *b))


def _fitted(g: Graph, x: Complex, length: Size) -> Complex:
    """Cut, or filled up with zeros, along the last dimension."""
    have = x.real.shape[-1]
    cut = (g.slice(part, part.ndim - 1, 0, minimum(have, length)) for part in x)
    return Complex(*(constant_pad(g, part, [(0, maximum(length - have, 0))], 0.0) for part in cut))


def _of_power(g: Graph, x: Complex) -> Complex:
    length = x.real.shape[1]
    return Complex(*g.add(Fft(), *x, *_turns(g, indexing.arange(g, length // 2), length)))


def _by_chirp(g: Graph, x: Complex) -> Complex:
    length = x.real.shape[1]
    room = 1 + sum((2 * length - 1 > 1 << bit) * (1 << bit) for bit in range(LONGEST.bit_length()))
    steps = g.reshape(indexing.arange(g, room), (1, room))
    squares = g.map(lambda k, m, twice: rest(k.minimum(m - k) * k.minimum(m - k), twice), steps, room, 2 * length)
    chirp = _turns(g, squares, 2 * length)
    spectrum = _of_power(g, chirp._replace(imaginary=g.map(lambda a: -a, chirp.imaginary)))
    spectrum = Complex(*(g.map(lambda a, m: a / m, part, room) for part in spectrum))
    head = Complex(*(g.slice(part, 1, 0, length) for part in chirp))
    joined = _times(g, _of_power(g, _fitted(g, _times(g, x, head), room)), spectrum)
    return _times(g, Complex(*(g.slice(part, 1, 0, length) for part in _of_power(g, joined.swapped).swapped)), head)


def transform(g: Graph, x: Complex, length: Size, inverse: bool = False) -> Complex:
    """Along the last dimension, which is first cut or filled up to `length`. The inverse divides by that."""
    if not must((length >= 1) & (length <= LONGEST)):
        raise ShapeError(f"a transform takes 1 to {LONGEST} points, not {length}")
    *outer, have = x.real.shape
    dtype, rows = x.real.dtype, math.prod(outer)
    flat = _fitted(g, Complex(*(g.reshape(g.cast(part, DType.float64), (rows, have)) for part in x)), length)
    method = _by_chirp if is_open(length) or length & length - 1 else _of_power
    if inverse:
        y = Complex(*(g.map(lambda a, n: a / n, part, length) for part in method(g, flat.swapped).swapped))
    else:
        y = method(g, flat)
    return Complex(*(g.reshape(g.cast(part, dtype), (*outer, length)) for part in y))


def whole_spectrum(g: Graph, half: Complex, length: Size) -> Complex:
    """That of a real signal of this length, from its first half."""
    half, steps = _fitted(g, half, length // 2 + 1), indexing.arange(g, length)
    sources = g.map(lambda k, n: k.minimum(n - k), steps, length)
    real, imaginary = (indexing.take(g, part, part.ndim - 1, sources) for part in half)
    return Complex(real, g.map(lambda a, k, n: (k + k > n).where(-a, a), imaginary, steps, length))
