"""Operands in the form that the micro-kernel reads. Packing is strided copying, so it needs no kernel of its own."""

import math
from collections.abc import Sequence

import numpy as np

from stridewise import layout
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill, add_map
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.product.form import Sweep
from stridewise.engines.cpu.product.microkernel import Arithmetic
from stridewise.engines.procedure import Ref, Table
from stridewise.ir.formula import Formula
from stridewise.ir.ops import Permute, Pointwise, Slice
from stridewise.ir.types import DType
from stridewise.layout import Layout
from stridewise.layout.symbolic import is_open, known

# Pixels. Those of 8 bits come with `zero`, their zero point; floats come with None.


def byte_shift(source: DType, staged: DType) -> int:
    """A dot product takes bytes of one sign. Those of the other are moved into its range, and their zero with them."""
    return {(DType.int8, DType.uint8): 128, (DType.uint8, DType.int8): -128}.get((source, staged), 0)


def conversion(source: Array, zero: Array | None, dtype: DType) -> tuple[Pointwise, list[Array]]:
    """To the dtype that pixels are multiplied in, with its inputs. int16 has the room to subtract the zero point."""
    if zero is not None and dtype is DType.int16:
        return Pointwise(Formula.trace(lambda x, z: x - z, 2), (dtype,), dtype), [source, zero]
    if shift := byte_shift(source.dtype, dtype):
        return Pointwise(Formula.trace(lambda x: x + shift, 1), (dtype,), dtype), [source]
    return Pointwise.copy(source.dtype, dtype), [source]


def _stage(b: Builder, source: Array, zero: Array | None, destination: Array) -> None:
    add_map(b, *conversion(source, zero, destination.dtype), [destination])


def _fill_padding(b: Builder, destination: Array, zero: Array | None) -> None:
    if zero is None:
        add_fill(b, destination, 0)
    else:
        _stage(b, zero, zero, destination)


def _like(b: Builder, x: Array, zero: Array | None, dense: Layout, dtype: DType) -> Array:
    return b.temp(dense, dtype, x.constant and (zero is None or zero.constant))


def pixels(b: Builder, x: Array, dtype: DType, zero: Array | None = None) -> Array:
    """x in that dtype, with adjacent channels: itself, if it is so already."""
    if x.dtype is dtype and (known(x.strides[1] == 1) or known(x.shape[1] == 1)):
        return x
    copy = _like(b, x, zero, layout.channels_last(x.shape), dtype)
    _stage(b, x, zero, copy)
    return copy


def padded(b: Builder, x: Array, margins: Sequence[tuple[int, int]], dtype: DType, zero: Array | None = None) -> Array:
    """x, dense and channels last, with that much padding before and after each spatial dimension."""
    shape = (*x.shape[:2], *(size + sum(margin) for size, margin in zip(x.shape[2:], margins, strict=True)))
    dense = layout.channels_last(shape)
    if x.dtype is dtype and layout.canonical(x.layout).is_same(layout.canonical(dense)):
        return x._replace(layout=dense)
    inner = copy = _like(b, x, zero, dense, dtype)
    for dim, (before, after) in enumerate(margins, 2):
        _fill_padding(b, inner.viewed(Slice(dim, 0, before)), zero)
        _fill_padding(b, inner.viewed(Slice(dim, before + x.shape[dim], after)), zero)
        inner = inner.viewed(Slice(dim, before, x.shape[dim]))
    _stage(b, x, zero, inner)
    return copy


def merged(
    b: Builder, x: Array, sweeps: Sequence[Sweep], dtype: DType, zero: Array | None = None
) -> tuple[Array, tuple[Sweep, ...]]:
    """With few channels, a filter row becomes one tap: its pixels are adjacent once the padding is in memory."""
    x = padded(b, x, [sweep.margins for sweep in sweeps], dtype, zero)
    moved = [s._replace(origin=s.origin + s.margins[0], extent=n) for s, n in zip(sweeps, x.shape[2:], strict=True)]
    return x, (*moved[:-1], moved[-1]._replace(taps=1))


def padding(b: Builder, count: int, dtype: DType, zero: Array | None = None) -> Ref:
    """So many elements of what padding stands for."""
    if (zero is None or dtype is DType.int16) and not is_open(count):
        return Ref(Table(np.zeros(count * dtype.size + 1, np.uint8)))
    row = b.temp(layout.contiguous((count + 1,)), dtype, zero is not None and zero.constant)
    _fill_padding(b, row, zero)
    return row.ref


# Weights


def first_sums(b: Builder, w: Array, zero: Array, staged: DType, width: int) -> Array:
    """What the zero point adds to each output, negated: int32 [groups, outputs up to a multiple of `width`]."""
    groups, outputs, *rest = w.shape
    sums = b.temp(layout.contiguous((groups, outputs, *[1] * len(rest))), DType.int32, w.constant)
    add_reduce(b, "sum", Pointwise.copy(DType.int32), [w], [sums])
    starts = _like(b, w, zero, layout.contiguous((groups, ceil_div(outputs, width) * width)), DType.int32)
    shift = byte_shift(zero.dtype, staged)
    op = Pointwise(Formula.trace(lambda total, z: -total * (z + shift), 2), (DType.int32,), DType.int32)
    add_map(b, op, [sums.at(0, (groups, outputs), (outputs, 1)), zero], [starts.viewed(Slice(1, 0, outputs))])
    return starts


def _viewed_as_words(w: Array, arithmetic: Arithmetic) -> Array | None:
    """If the inputs already lie in whole words."""
    per_word, (groups, outputs, inputs, *taps) = arithmetic.per_word, w.shape
    strides = [stride if size > 1 else 0 for size, stride in zip(w.shape, w.strides, strict=True)]
    others = (inputs, *strides[:2], *strides[3:])
    if w.dtype is not arithmetic.weight or strides[2] != 1 or any(number % per_word for number in others):
        return None
    words = Layout((groups, outputs, inputs // per_word, *taps), [ceil_div(stride, per_word) for stride in strides])
    return w._replace(layout=words, dtype=arithmetic.word_dtype)


def _copied_as_words(b: Builder, w: Array, arithmetic: Arithmetic, merge: bool) -> Array:
    """With `merge` the words run along the last taps too. The last word is filled up with zeros."""
    source = w.viewed(Permute((0, 1, *range(3, len(w.shape)), 2)))
    outer, run = source.shape[: -1 - merge], source.shape[-1 - merge :]
    count = math.prod(run)
    words = b.temp(layout.contiguous((*outer, ceil_div(count, arithmetic.per_word))), arithmetic.word_dtype, w.constant)
    room = words.shape[-1] * arithmetic.per_word
    items = words._replace(layout=layout.contiguous((*outer, room)), dtype=arithmetic.weight)
    add_copy(b, source, items.at(0, source.shape, (*items.strides[:-1], *layout.contiguous(run).strides)))
    add_fill(b, items.viewed(Slice(-1, count, room - count)), 0)
    return words.viewed(Permute((0, 1, len(outer), *range(2, len(outer)))))


def word_panels(b: Builder, w: Array, width: int, arithmetic: Arithmetic, merge: bool = False) -> Array:
    """`panels` of [groups, outputs, inputs, *taps], with the inputs in words; with `merge`, the last taps too."""
    if arithmetic.per_word == 1:
        return panels(b, w, width, arithmetic.word_dtype)
    words = None if merge else _viewed_as_words(w, arithmetic)
    if words is None and not merge and w.strides[1] == 1 and w.shape[2] % arithmetic.per_word == 0:
        return panels(b, w, width, arithmetic.weight, arithmetic.per_word)
    return panels(b, words or _copied_as_words(b, w, arithmetic, merge), width, arithmetic.word_dtype)


def panels(b: Builder, w: Array, width: int, dtype: DType, together: int = 1) -> Array:
    """[groups, outputs, depth, *taps] as [groups][panel][*taps][depth][width], the last panel filled up with zeros.

    Runs of `together` along the depth stay adjacent, as one element.
    """
    groups, outputs, depth, *taps = w.shape
    size, whole = math.prod(taps) * depth * width, outputs // width
    count = ceil_div(outputs, width)
    packed = b.temp(layout.contiguous((groups * count * size,)), dtype, w.constant)
    *by_tap, by_depth, _ = layout.contiguous((*taps, depth // together, width * together)).strides
    shape = (groups, count, width, depth // together, together, *taps)
    target = packed._replace(layout=Layout(shape, (count * size, size, together, by_depth, 1, *by_tap)))
    group, output, step = w.strides[:3]
    source = w.at(0, shape, (group, output * width, output, step * together, *w.strides[2:]))
    add_copy(b, source.viewed(Slice(1, 0, whole)), target.viewed(Slice(1, 0, whole)))
    if rest := outputs % width:
        source, target = source.viewed(Slice(1, whole, 1)), target.viewed(Slice(1, whole, 1))
        add_copy(b, source.viewed(Slice(2, 0, rest)), target.viewed(Slice(2, 0, rest)))
        add_fill(b, target.viewed(Slice(2, rest, width - rest)), 0)
    return packed
