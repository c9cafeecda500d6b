"""Where the samples and the tokens of a batch lie in a tensor, through any views.

Each is a *digit* of an element's position in row-major order: position // stride % size. A reshape changes no digit.
"""

import math
from typing import NamedTuple

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Expand, Permute, Reshape, Slice
from stridewise.ir.reaches import Reach, row_wise
from stridewise.ir.types import Shape
from stridewise.layout.symbolic import Size, known, when_large


class Digit(NamedTuple):
    stride: Size
    size: Size

    @staticmethod
    def of(shape: Shape, dim: int) -> "Digit":
        return Digit(math.prod(shape[dim + 1 :]), shape[dim])

    def is_same(self, other: "Digit") -> bool:
        return known(self.stride == other.stride) and known(self.size == other.size)


class Place(NamedTuple):
    """None for a digit of size 1, or one along which the tensor is broadcast."""

    sample: Digit | None
    token: Digit | None

    def is_same(self, other: "Place") -> bool:
        return all(a.is_same(b) if a and b else a is b for a, b in zip(self, other, strict=True))


def _quotient(a: Size, b: Size) -> Size | None:
    if not when_large(b) or when_large(a) % when_large(b):
        return None
    return a // b if known(a // b * b == a) else None


def _within(shape: Shape, digit: Digit) -> tuple[int, Size] | None:
    """The dimension that holds a digit, and its stride in steps of that."""
    for dim, size in enumerate(shape):
        step = _quotient(digit.stride, math.prod(shape[dim + 1 :]))
        if step is not None and _quotient(size, step * digit.size) is not None:
            return dim, step
    return None


def _reaches(node: Node) -> tuple[list[Reach], set[int]] | None:
    op, rank = node.op, node.outputs[0].ndim
    if isinstance(op, Permute):
        return [[op.dims.index(dim) for dim in range(rank)]], set()
    if isinstance(op, Expand | Slice):
        return [range(rank - node.inputs[0].ndim, rank)], {op.dim} if isinstance(op, Slice) else set()
    return row_wise(node)


def of_inputs(node: Node, place: Place) -> list[Place] | None:
    """Given the place in its result, if the node keeps the tokens apart."""
    if isinstance(node.op, Reshape):
        return [place]
    shape, found = node.outputs[0].shape, _reaches(node)
    if found is None or len(node.outputs) > 1:
        return None
    reaches, mixed = found
    digits: list[list[Digit | None]] = [[None, None] for _ in node.inputs]
    for which, digit in enumerate(place):
        if digit is None:
            continue
        if (spot := _within(shape, digit)) is None or spot[0] in mixed:
            return None
        for x, reach, own in zip(node.inputs, reaches, digits, strict=True):
            if spot[0] in reach and not known(x.shape[dim := reach.index(spot[0])] == 1):
                if not known(x.shape[dim] == shape[spot[0]]):
                    return None
                own[which] = Digit(spot[1] * math.prod(x.shape[dim + 1 :]), digit.size)
    return [Place(*own) for own in digits]


def split(numel: Size, place: Place) -> tuple[Shape, list[int]]:
    """A shape of so many elements in which each digit is a dimension, and those of the sample and of the token."""
    shape: list[Size] = []
    dims = [0, 0]
    for which, digit in sorted(
        enumerate(place), key=lambda pair: -when_large(pair[1].stride) if pair[1] else -math.inf
    ):
        stride, size = digit or (numel, 1)
        shape += numel // (stride * size), size
        numel, dims[which] = stride, len(shape) - 1
    return (*shape, numel), dims


def for_rows(g: Graph, flags: Value, shape: Shape, place: Place) -> Value | None:
    """`flags` [samples, tokens] for each row of a tensor of this shape, as [..., 1]. None if a row has several."""
    fine, (sample, token) = split(math.prod(shape), place)
    if (rest := _quotient(fine[-1], shape[-1])) is None:
        return None
    flags = g.reshape(flags if sample < token else g.permute(flags, (1, 0)), (1, fine[1], 1, fine[3], 1))
    return g.reshape(g.expand(flags, (*fine[:-1], rest)), (*shape[:-1], 1))


def dims_of(shape: Shape, place: Place) -> list[int] | None:
    """The dimensions of the sample and of the token, if each digit is a whole one."""
    found = [dim for digit in place for dim in range(len(shape)) if digit and digit.is_same(Digit.of(shape, dim))]
    if place.sample is None and found and found[0] > 0 and known(shape[0] == 1):
        return [0, *found]
    return found if len(found) == 2 else None
