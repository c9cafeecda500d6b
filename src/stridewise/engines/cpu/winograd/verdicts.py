"""Finds, from the values, the results of Winograd's method that cannot be trusted.

Each result of a tile carries an error of about 1e-6 of the tile's largest, even from inputs outside its own window.
So each output pixel is judged twice. The peaks of the inputs give it a *verdict*, a factor for its results: 0 if its
window holds only zeros, NaN if the window is faint beside the tile, and otherwise 1. Then the results themselves show
what the weights have made faint, and what is not finite. The weights are judged once, for the whole layer.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F32, I32, I64, Address, Index, Int, Kernel, Pointer, Value
from stridewise.engines.cpu.winograd.tiles import Scheme, lines

FAINT = 16  # times smaller than its neighbours. A power of two
_MAGNITUDE = 0x7FFFFFFF  # these bits of a float order it by size, with NaN above all
_FINE_DIGITS = (1 << 17) - 1  # all but a float's first seven significant bits


def each_reduced(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A lane for each vector. Side by side they take fewer shuffles than one by one."""
    k, count = vectors[0].k, len(vectors)
    if vectors[0].lanes % count or vectors[0].lanes.bit_count() > 1:
        return k.vector([vector.reduce(combine) for vector in vectors])
    held = 1  # lanes that belong to different vectors
    while len(vectors) > 1:
        lanes = vectors[0].lanes
        low = [lane - lane % (2 * held) + lane % held + lanes * (lane // held % 2) for lane in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(low, b), a.shuffle([lane + held for lane in low], b)) for a, b in pairs]
        held *= 2
    whole = vectors[0]
    while (half := whole.lanes // 2) >= count:
        whole = combine(whole.shuffle(range(half)), whole.shuffle(range(half, 2 * half)))
    return whole


class Peaks:
    """The largest magnitude at each input pixel of a tile, as a vector of bits whose lanes are yet to be combined."""

    def __init__(self, k: Kernel, scheme: Scheme) -> None:
        self._k, self._scheme, self._lanes = k, scheme, k.target.lanes(F32)
        self._peaks = k.stack(I32, scheme.positions * self._lanes)

    def _at(self, position: Index) -> Pointer:
        return self._peaks + position * self._lanes

    @contextlib.contextmanager
    def watch(self, positions: Sequence[Index], first: Value) -> Iterator[Callable[[Sequence[Value]], None]]:
        """For a loop over the channels from `first`, which shows a vector for each of these positions at a time."""
        k = self._k
        peaks = [k.var(k.constant(0, I32, self._lanes)) for _ in positions]
        with k.when(first > 0):
            for peak, position in zip(peaks, positions, strict=True):
                peak.value = self._at(position).load(self._lanes)

        def see(values: Sequence[Value]) -> None:
            for peak, value in zip(peaks, values, strict=True):
                peak.value = k.max(peak.value, value.bitcast(I32) & _MAGNITUDE)

        yield see
        for peak, position in zip(peaks, positions, strict=True):
            self._at(position).store(peak.value)

    def judge(self, verdicts: Pointer) -> None:
        """Write each output's verdict. This is a max pool, one dimension after the other."""
        k, scheme, last = self._k, self._scheme, len(self._scheme.axes) - 1
        windows, top = verdicts.cast(I32), k.var(k.constant(0, I32, scheme.outputs[last]))
        for axis, (outputs, taps, step, _) in enumerate(scheme.axes):
            with lines(k, [*scheme.outputs[:axis], *scheme.sizes[axis:]], scheme, axis) as (at, position):
                slots = [self._at(position + point * scheme.stride(axis)) for point in range(scheme.sizes[axis])]
                peaks = [slot.load(self._lanes) for slot in slots]
                pooled = [functools.reduce(k.max, peaks[o * step : o * step + taps]) for o in range(outputs)]
                if axis < last:
                    for slot, peak in zip(slots, pooled, strict=False):
                        slot.store(peak)
                    continue
                line = each_reduced(pooled, k.max)
                (windows + sum(i * math.prod(scheme.outputs[d + 1 :]) for d, i in enumerate(at))).store(line)
                top.value = k.max(top.value, line)
        least = top.value.reduce(k.max) - (int(math.log2(FAINT)) << 23)
        with k.loop(0, scheme.tile_outputs, scheme.outputs[last]) as start:
            line = (windows + start).load(scheme.outputs[last])
            factors = k.select(line < least, math.nan, k.constant(1, F32))
            (verdicts + start).store(k.select(line.eq(0), 0.0, factors))


def is_sound(size: Value, neighbours: Value) -> Value:
    """Whether a sum of magnitudes is finite, and not faint beside another."""
    return (size * FAINT >= neighbours) & (size < math.inf)


def spoilt(k: Kernel, scheme: Scheme, sizes: Pointer, verdicts: Pointer) -> Value:
    """A bit for each output of a tile that must be computed again, given the sums of its results' magnitudes."""
    count, starts = scheme.outputs[-1], range(0, scheme.tile_outputs, scheme.outputs[-1])
    found = [(sizes + start).load(count) for start in starts]  # as they were stored, or the loads would have to wait
    top = functools.reduce(k.max, found, k.constant(0, F32, count)).reduce(k.max)
    return (~is_sound(k.join(found), top * verdicts.load(scheme.tile_outputs))).bits()


class ScreenArguments(NamedTuple):
    panels: Address
    panel_count: Int
    channels: Int
    untransformed: Address


def _used_bits(
    k: Kernel, start: Pointer, count: Index, stride: Index, lanes: int, enough: Callable[[Value], Value]
) -> Value:
    """The bits that are set in any of so many vectors, or in enough of them."""
    bits, at = k.var(k.constant(0, I32, lanes)), k.var(0)
    with k.forever() as leave_if:
        bits.value |= (start + at.value * stride).load(lanes) & _MAGNITUDE
        at.value += 1
        leave_if((at.value >= count) | enough(bits.value))
    return bits.value


@dataclass(frozen=True)
class Screen:
    """The one item finds whether panels of weights, [panel][tap][channel][width], must do without the transform.

    They must if a tap is zero throughout one output's filter, or throughout one input's, and the others are not. That
    is a mask, and what lies under it may not move a result by one bit. They must if a filter reads only half of the
    inputs, for then a pixel's verdict is not about its window. And they must if a filter has only round numbers: it
    counts, and a plain sum of such products is exact. Each search ends early on ordinary weights.
    """

    taps: int
    width: int

    def emit(self, k: Kernel) -> None:
        a = k.read(ScreenArguments)
        lanes, found, inputs = k.target.lanes(F32), k.var(0), k.var(0)
        panel_size = a.channels * self.width * self.taps
        with k.loop(a.channels) as channel:
            live = k.var(0)
            with k.loop(self.taps) as tap:
                start = a.panels.cast(I32) + (tap * a.channels + channel) * self.width
                bits = _used_bits(k, start, a.panel_count, panel_size, self.width, lambda bits: bits.ne(0).any())
                live.value += bits.ne(0).any().to(I64)
            found.value |= ((live.value > 0) & (live.value < self.taps)).to(I64)
            inputs.value += (live.value > 0).to(I64)
        with k.loop(a.panel_count) as panel, k.loop(0, self.width, lanes) as lane:
            found.value |= self._filters(k, a.panels.cast(I32) + panel * panel_size + lane, a.channels, inputs.value)
        a.untransformed.cast(I64).store(found.value)

    def _filters(self, k: Kernel, start: Pointer, channels: Value, inputs: Value) -> Value:
        """A bit for each of a vector of filters that needs plain sums. `inputs` is how many any filter reads."""
        lanes, tap_size = k.target.lanes(F32), channels * self.width
        every, masked = k.var(k.constant(0, I32, lanes)), k.var(0)
        with k.loop(self.taps) as tap:
            bits = _used_bits(k, start + tap * tap_size, channels, self.width, lanes, lambda b: ~_is_round(b).any())
            every.value |= bits
            masked.value |= bits.eq(0).bits()
        read, channel, live = k.var(k.constant(0, I32, lanes)), k.var(0), every.value.ne(0)

        def is_narrow() -> Value:
            return live & (read.value * 2 <= inputs.to(I32))

        with k.forever() as leave_if:
            leave_if((channel.value >= channels) | ~is_narrow().any())
            kernel = start + channel.value * self.width
            bits = _used_bits(k, kernel, self.taps, tap_size, lanes, lambda b: ~(live & b.eq(0)).any())
            read.value += bits.ne(0).to(I32)
            channel.value += 1
        return live.bits() & (masked.value | (_is_round(every.value) | is_narrow()).bits())


def _is_round(bits: Value) -> Value:
    return (bits & _FINE_DIGITS).eq(0)
