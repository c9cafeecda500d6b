"""Operands in the form that the micro-kernel reads. Packing is strided copying, so it needs no kernel of its own."""

import math
from collections.abc import Sequence

from stridewise import layout
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.copy import add_pad
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill, add_map, with_inner_channels
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.product.microkernel import Arithmetic
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Permute, Pointwise, Slice
from stridewise.ir.types import DType
from stridewise.layout import Layout

UNSIGNED_ZERO = 128  # VNNI multiplies unsigned by signed bytes, so pixels are shifted up, and the sums start lower


def _as_words(b: Builder, source: Array, dim: int, dtype: DType, arithmetic: Arithmetic) -> Array:
    """int8 values packed into words along `dim`, which becomes innermost. The last word is filled up with zeros."""
    count, per_word = source.shape[dim], arithmetic.per_word
    order = [*(d for d in range(len(source.shape)) if d != dim), dim]
    source = source.viewed(Permute(tuple(order)))
    words = b.temp(
        layout.contiguous((*source.shape[:-1], ceil_div(count, per_word))), arithmetic.word_dtype, source.constant
    )
    items = words._replace(layout=layout.contiguous((*source.shape[:-1], words.shape[-1] * per_word)), dtype=dtype)
    shift = Formula.trace(lambda x: x + UNSIGNED_ZERO if dtype is DType.uint8 else x, 1)
    add_map(b, Pointwise(shift, (dtype,), DType.int16), [source], [items.viewed(Slice(-1, 0, count))])
    add_fill(b, items.viewed(Slice(-1, count, items.shape[-1] - count)), 0)
    return words.viewed(Permute(tuple(order.index(d) for d in range(len(order)))))


def pixel_words(b: Builder, x: Array, groups: int, arithmetic: Arithmetic) -> Array:
    """x as [batch, groups * words, *space], with adjacent words."""
    if x.dtype is not DType.int8:
        return with_inner_channels(b, x, arithmetic.pixel)
    batch, channels, *space = x.shape
    sample, channel, *steps = x.strides
    grouped = x.at(
        0, (batch, *space, groups, channels // groups), (sample, *steps, channel * channels // groups, channel)
    )
    words = _as_words(b, grouped, len(space) + 2, arithmetic.pixel, arithmetic)
    return words._replace(layout=layout.channels_last((batch, groups * words.shape[-1], *space)))


def weight_words(b: Builder, w: Array, arithmetic: Arithmetic) -> Array:
    """w as [groups, outputs, words, *taps]."""
    return _as_words(b, w, 2, arithmetic.weight, arithmetic) if w.dtype is DType.int8 else w


def unsigned_starts(b: Builder, w: Array, width: int) -> Array:
    """What the shift of the pixels adds to each output, negated: int32 [groups, outputs up to a whole panel]."""
    groups, outputs, *rest = w.shape
    starts = b.temp(layout.contiguous((groups, ceil_div(outputs, width) * width)), DType.int32, w.constant)
    op = Pointwise(Formula.trace(lambda weight: weight * -UNSIGNED_ZERO, 1), (DType.int32,), DType.int64)
    add_reduce(
        b, "sum", op, [w], [starts.at(0, (groups, outputs, *[1] * len(rest)), (*starts.strides, *[0] * len(rest)))]
    )
    return starts


def padded(b: Builder, x: Array, margins: Sequence[tuple[int, int]], dtype: DType) -> Array:
    """x, dense and channels last, with that many zeros before and after each spatial dimension."""
    shape = (*x.shape[:2], *(size + sum(margin) for size, margin in zip(x.shape[2:], margins, strict=True)))
    dense = layout.channels_last(shape)
    if x.dtype is dtype and layout.canonical(x.layout) == layout.canonical(dense):
        return x._replace(layout=dense)
    copy = b.temp(dense, dtype, x.constant)
    add_pad(b, x, copy, (0, 0, *(before for before, _ in margins)), 0)
    return copy


def panels(b: Builder, w: Array, width: int, dtype: DType) -> Array:
    """[groups, outputs, depth, *taps] as [groups][panel][*taps][depth][width], the last panel filled up with zeros."""
    groups, outputs, depth, *taps = w.shape
    size, whole = math.prod(taps) * depth * width, outputs // width
    count = ceil_div(outputs, width)
    packed = b.temp(layout.contiguous((groups * count * size,)), dtype, w.constant)
    inner = layout.contiguous((*taps, depth, width)).strides
    target = packed._replace(
        layout=Layout((groups, count, width, depth, *taps), (count * size, size, 1, width, *inner[:-2]))
    )
    source = w.at(0, target.shape, (w.strides[0], w.strides[1] * width, *w.strides[1:]))
    add_copy(b, source.viewed(Slice(1, 0, whole)), target.viewed(Slice(1, 0, whole)))
    if rest := outputs % width:
        source, target = source.viewed(Slice(1, whole, 1)), target.viewed(Slice(1, whole, 1))
        add_copy(b, source.viewed(Slice(2, 0, rest)), target.viewed(Slice(2, 0, rest)))
        add_fill(b, target.viewed(Slice(2, rest, width - rest)), 0)
    return packed
