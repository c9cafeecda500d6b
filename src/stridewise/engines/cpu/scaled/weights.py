"""Weights as panels of int16, with all that is needed to multiply by them in floating point instead.

An infinite pixel's product depends on the sign of a weight that rounds to 0, so each weight also has a *kind* of four
bits. Only `floats` reads those. A weight that is not finite is 0 in the panel, and makes its block's scale NaN.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import layout
from stridewise.codegen import F32, F64, I32, I64, Address, Index, Int, Kernel, Pointer, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.product import packing
from stridewise.engines.cpu.scaled.blocks import LARGEST, RANGE, STEP, WEIGHT_NORM, Blocks
from stridewise.ir.types import DType

_POSITIVE, _NEGATIVE, _INFINITE, _KIND_BITS = 1, 2, 4, 4  # NaN is infinite, and of neither sign
_TINY = 1e-200  # has a sign, and adds nothing to any float32
_ROUNDER = 1.5 * 2**52


class Packed(NamedTuple):
    """A *sheet* is one tap of one panel."""

    words: Address  # [sheet][word][width]
    scales: Address  # [sheet][block][2][width]: the one to multiply by, and the one that is never NaN
    kinds: Address  # [sheet][step][width]
    balance: Address  # [channel]
    blocks: Blocks


def words_of(a: Packed, sheet: Index, width: int) -> Pointer:
    return a.words.cast(I32) + sheet * a.blocks.words * width


def scales_of(a: Packed, sheet: Index, block: Index, width: int) -> Pointer:
    return a.scales.cast(F32) + (sheet * a.blocks.number + block) * (2 * width)


def _kinds_of(a: Packed, sheet: Index, channel: Index, width: int) -> Pointer:
    return a.kinds.cast(I32) + (sheet * a.blocks.words * 2 + channel) // STEP * width


def floats(k: Kernel, a: Packed, sheet: Value, channel: Value, column: Index, width: int, lanes: int) -> Value:
    """One channel's weights as float64: rounded, but each with the sign that it had, and as infinite or NaN."""
    words = (words_of(a, sheet, width) + channel // 2 * width + column).load(lanes)
    integers = (words << ((1 - channel % 2) * 16).to(I32)).signed_shift(16)
    scales = (scales_of(a, sheet, channel // a.blocks.size, width) + width + column).load(lanes)
    kinds = (_kinds_of(a, sheet, channel, width) + column).load(lanes) >> (channel % STEP * _KIND_BITS).to(I32)
    signs = (kinds & _POSITIVE).ne(0).to(F64) - (kinds & _NEGATIVE).ne(0).to(F64)
    sizes = k.select((kinds & _INFINITE).ne(0), math.inf, k.constant(_TINY, F64))
    return integers.to(F64) * scales.to(F64) * (a.balance.cast(F32) + channel).load().to(F64) + signs * sizes


class PackArguments(NamedTuple):
    panels: Address  # of float32: [sheet][channel][width]
    sheets: Int
    inverses: Address  # of the balance, in float64
    packed: Packed


def _finite(w: Value) -> Value:
    return w.k.select(abs(w) < math.inf, w, 0.0).to(F64)


@dataclass(frozen=True)
class Balance:
    """An item finds the norms of a step's channels."""

    width: int

    def emit(self, k: Kernel) -> None:
        a, lanes = k.read(PackArguments), k.target.lanes(F32)
        channels = a.packed.blocks.channels
        numbers = [k.min(k.item * STEP + c, channels - 1) for c in range(STEP)]
        sums = [k.var(k.constant(0, F64, lanes)) for _ in numbers]
        with k.loop(a.sheets) as sheet, k.loop(0, self.width, lanes) as column:
            for total, channel in zip(sums, numbers, strict=True):
                w = _finite((a.panels.cast(F32) + (sheet * channels + channel) * self.width + column).load(lanes))
                total.value = k.fma(w, w, total.value)
        for total, channel in zip(sums, numbers, strict=True):
            norm = k.intrinsic("sqrt", total.value.sum())
            limited = k.min(k.max(norm, 1 / RANGE), RANGE).to(F32)
            (a.packed.balance.cast(F32) + channel).store(k.select(norm > 0, limited, 0.0))
            (a.inverses.cast(F64) + channel).store(1.0 / limited.to(F64))


@dataclass(frozen=True)
class Round:
    """An item packs one block of a sheet."""

    width: int

    def emit(self, k: Kernel) -> None:
        a, lanes = k.read(PackArguments), k.target.lanes(F32)
        blocks = a.packed.blocks
        sheet, block = k.unravel(k.item, [blocks.number])
        first, stop = block * blocks.size, k.min((block + 1) * blocks.size, blocks.channels)
        with k.loop(0, self.width, lanes) as column:
            panel = a.panels.cast(F32) + sheet * blocks.channels * self.width + column
            squares, peak = (k.var(k.constant(0, F64, lanes)) for _ in range(2))
            spoilt = k.var(k.constant(0, F32, lanes))
            with k.loop(first, stop) as channel:
                w = (panel + channel * self.width).load(lanes)
                balanced = _finite(w) * (a.inverses.cast(F64) + channel).load()
                squares.value = k.fma(balanced, balanced, squares.value)
                peak.value, spoilt.value = k.max(abs(balanced), peak.value), k.fma(w, 0.0, spoilt.value)
            needed = k.max(k.intrinsic("sqrt", squares.value) / WEIGHT_NORM, peak.value / LARGEST)
            scale, scales = k.max(needed, 2.0**-126).to(F32), scales_of(a.packed, sheet, block, self.width) + column
            scales.store(scale + spoilt.value)
            (scales + self.width).store(scale)
            factor = 1.0 / scale.to(F64)
            with k.loop(first, stop, STEP) as channel:
                self._step(k, a, panel, sheet, channel, column, factor)

    def _step(
        self, k: Kernel, a: PackArguments, panel: Pointer, sheet: Value, first: Value, column: Index, factor: Value
    ) -> None:
        channels, halves, kinds = a.packed.blocks.channels, [], k.constant(0, I32, factor.lanes)
        for c in range(STEP):
            channel = k.min(first + c, channels - 1)
            w = k.select(first + c < channels, (panel + channel * self.width).load(factor.lanes), 0.0)
            balanced = _finite(w) * (a.inverses.cast(F64) + channel).load()
            halves.append(k.fma(balanced, factor, _ROUNDER).bitcast(I64).to(I32))
            for holds, bit in ((w > 0, _POSITIVE), (w < 0, _NEGATIVE), (~(abs(w) < math.inf), _INFINITE)):
                kinds = k.select(holds, kinds | bit << c * _KIND_BITS, kinds)
        words = words_of(a.packed, sheet, self.width) + first // 2 * self.width + column
        for c in range(0, STEP, 2):
            (words + c // 2 * self.width).store(halves[c] & 0xFFFF | halves[c + 1] << 16)
        (_kinds_of(a.packed, sheet, first, self.width) + column).store(kinds)


def pack(b: Builder, w: Array, width: int) -> tuple[Packed, Array]:
    """[1, outputs, inputs, *taps], and its balance."""
    _, outputs, channels, *taps = w.shape
    blocks, sheets = Blocks.of(channels), ceil_div(outputs, width) * math.prod(taps)

    def temp(count: int, dtype: DType) -> Array:
        return b.temp(layout.contiguous((count,)), dtype, w.constant)

    words, kinds = (temp(sheets * rows * width, DType.int32) for rows in (blocks.words, blocks.words * 2 // STEP))
    scales, balance = temp(sheets * blocks.number * 2 * width, DType.float32), temp(channels, DType.float32)
    packed, panels = Packed(words.ref, scales.ref, kinds.ref, balance.ref, blocks), packing.panels(b, w, width, w.dtype)
    arguments = PackArguments(panels.ref, sheets, temp(channels, DType.float64).ref, packed)
    b.launch(Balance(width), arguments, ceil_div(channels, STEP), ahead=w.constant)
    b.launch(Round(width), arguments, sheets * blocks.number, ahead=w.constant)
    return packed, balance
