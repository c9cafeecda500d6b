"""Random numbers in a saved model. Each is SplitMix64's output for its position, from a seed that a call draws."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.ir.builders import indexing
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops.control import Draw
from stridewise.ir.types import DType
from stridewise.layout.symbolic import Size

_GOLDEN, _FIRST, _SECOND = (n - (1 << 64) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_DIGITS = {DType.float64: 53, DType.float32: 24, DType.float16: 11, DType.bfloat16: 8}


def _shifted(z: Any, bits: int) -> Any:
    return z.bitwise_right_shift(bits).bitwise_and((1 << 64 - bits) - 1)


def _mixed(z: Any) -> Any:
    z = z.bitwise_xor(_shifted(z, 30)) * _FIRST
    z = z.bitwise_xor(_shifted(z, 27)) * _SECOND
    return z.bitwise_xor(_shifted(z, 31))


def uniform(g: Graph, shape: Sequence[Size], dtype: DType, stream: int) -> Value:
    """From 0 up to, but not including, 1. Draws of different streams are independent."""
    key = g.map(lambda draw, s: _mixed(_mixed(draw) + s), g.apply(Draw(stream)), g.literal(stream, DType.int64))
    steps, digits = indexing.arange(g, math.prod(shape)), _DIGITS[dtype]
    whole = g.map(lambda n, start: _shifted(_mixed(start + n * _GOLDEN), 64 - digits), steps, key)
    return g.reshape(g.map(lambda n: n * 2.0**-digits, whole, dtype=dtype), shape)


def normal(g: Graph, shape: Sequence[Size], dtype: DType, stream: int) -> Value:
    """By Box and Muller's transform."""
    radius, angle = (uniform(g, shape, dtype.accumulator, 2 * stream + part + (1 << 40)) for part in range(2))
    return g.map(lambda u, v: ((1 - u).log() * -2).sqrt() * (v * (2 * math.pi)).cos(), radius, angle, dtype=dtype)
