"""Rectangular parts of a tensor, and which part of a view's source holds a part of the view."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stridewise.ir.ops import Expand, Permute, Reshape, Slice, View
from stridewise.ir.types import Shape
from stridewise.layout.symbolic import Size, known, same, typical, when_large

_MOST_PIECES, _MOST_READS = 3, 32


class Span(NamedTuple):
    start: Size
    size: Size

    @property
    def stop(self) -> Size:
        return self.start + self.size


Box = tuple[Span | None, ...]  # None is a whole dimension


def whole(ndim: int) -> Box:
    return (None,) * ndim


def is_whole(box: Box) -> bool:
    return all(span is None for span in box)


def shape_of(box: Box, shape: Shape) -> Shape:
    return tuple(span.size if span else size for span, size in zip(box, shape, strict=True))


def share(box: Box, shape: Shape) -> float:
    """Of the tensor's elements, at typical sizes."""
    return math.prod(typical(span.size) / max(typical(n), 1) for span, n in zip(box, shape, strict=True) if span)


def _span(start: Size, count: Size, size: Size) -> Span | None:
    return None if known(count == size) else Span(start, count)


def _covers(a: Span | None, b: Span | None) -> bool:
    return a is None or (b is not None and known(a.start <= b.start) and known(b.stop <= a.stop))


def contains(outer: Box, inner: Box) -> bool:
    return all(map(_covers, outer, inner))


def _around(a: Span | None, b: Span | None, size: Size) -> Span | None:
    if a is None or b is None:
        return None
    if _covers(a, b) or _covers(b, a):
        return a if _covers(a, b) else b
    a, b = (a, b) if known(a.start <= b.start) else (b, a)
    is_ordered = known(a.start <= b.start) and known(a.stop <= b.stop)
    return _span(a.start, b.stop - a.start, size) if is_ordered else None


def _are_apart(a: Box, b: Box) -> bool:
    return any(x and y and (known(x.stop <= y.start) or known(y.stop <= x.start)) for x, y in zip(a, b, strict=True))


def _joined(found: list[Box], shape: Shape) -> list[Box]:
    for i, j in itertools.combinations(range(len(found)), 2):
        a, b = found[i], found[j]
        both = tuple(map(_around, a, b, shape))
        if not _are_apart(a, b) or share(both, shape) <= 1.1 * (share(a, shape) + share(b, shape)):
            return _joined([both, *found[:i], *found[i + 1 : j], *found[j + 1 :]], shape)
    return found


def pieces(read: Sequence[Box], shape: Shape) -> list[Box]:
    """A few boxes that do not overlap, and hold all of these. Two are joined where that adds little."""
    if len(read) <= _MOST_READS and not any(map(is_whole, read)):
        found = _joined(list(read), shape)
        if len(found) <= _MOST_PIECES and all(any(contains(piece, box) for piece in found) for box in read):
            return found
    return [whole(len(shape))]


def _groups(old: Shape, new: Shape) -> Iterator[tuple[int, int, Size, Size]]:
    """Each pair of dimensions that start at the same place in two shapes, with the elements in one step of each."""
    starts = {math.prod(old[:dim]): dim for dim, size in enumerate(old) if not known(size == 1)}
    for to, size in enumerate(new):
        if not known(size == 1) and (dim := starts.get(math.prod(new[:to]))) is not None:
            yield dim, to, math.prod(old[dim + 1 :]), math.prod(new[to + 1 :])


def _through_reshape(old: Shape, new: Shape, box: Box) -> tuple[Box, Box]:
    source, image = list(whole(len(old))), list(whole(len(new)))
    for dim, to, old_step, new_step in _groups(old, new):
        ratio = when_large(new_step) // max(when_large(old_step), 1)  # a dimension stays, or is the first of a split
        if (span := box[to]) and ratio and known(old_step * ratio == new_step):
            source[dim], image[to] = Span(span.start * ratio, span.size * ratio), span
    return tuple(source), tuple(image)


def through(op: View, old: Shape, new: Shape, box: Box) -> tuple[Box, Box]:
    """A part of the source, and the part of the view that it fills, which holds `box`."""
    if isinstance(op, Permute):
        return tuple(box[op.dims.index(dim)] for dim in range(len(old))), box
    if isinstance(op, Slice):
        before, span, after = box[: op.dim], box[op.dim] or Span(0, op.count), box[op.dim + 1 :]
        if not known(op.step == 1):
            return (*before, None, *after), (*before, None, *after)
        return (*before, _span(op.start + span.start, span.size, old[op.dim]), *after), box
    if isinstance(op, Expand):
        added = len(new) - len(old)
        pairs = list(zip(old, new[added:], strict=True))
        if all(known(a == 1) or known(a == b) for a, b in pairs):
            return tuple(None if known(a == 1) else span for a, span in zip(old, box[added:], strict=True)), box
    if isinstance(op, Reshape) and not same(old, ()):
        return _through_reshape(old, new, box)
    return whole(len(old)), whole(len(new))
