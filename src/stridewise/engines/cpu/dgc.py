"""Kernels for Deep Gradient Compression.

`Accumulate` is the only pass over whole tensors. Besides updating u and v it records the peak magnitude of every group
of 64 entries. At least k entries reach the k-th largest peak, so `Select` finds the exact top k among the groups that
reach it, which at 99.9% are one in sixteen. Unlike a threshold from a sample, this bound cannot be wrong.

Magnitudes are compared as *keys*: the bits of a float without its sign, which order as integers with NaN on top.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Address,
    Index,
    Int,
    Kernel,
    Pointer,
    Real,
    Type,
    Value,
)

GROUP = 64  # four cache lines: the peaks cost 1/64 of a pass, and a group's comparison fills one 64-bit mask
ITEM = 512 * GROUP  # the entries in one item of parallel work
BLOCK_BITS = 16  # a packet stores the low 16 bits of an index, and where each block of 2¹⁶ indices starts
_PREFETCH_GROUPS = 8


class Squares(NamedTuple):
    numel: Int
    grad: Address
    sums: Address


class Accumulation(NamedTuple):
    numel: Int
    grad: Address
    u: Address
    v: Address
    weight: Address
    peaks: Address
    scale: Real
    momentum: Real
    decay: Real


class Sections(NamedTuple):
    """A packet."""

    numel: Int
    entries: Int
    values: Address
    starts: Address
    offsets: Address


class Selection(NamedTuple):
    packet: Sections
    u: Address
    v: Address
    peaks: Address
    keys: Address
    positions: Address


class Decoding(NamedTuple):
    packet: Sections  # the first
    packets: Int
    packet_stride: Int
    out: Address
    damaged: Address


def _key_type(element: Type) -> Type:
    return I32 if element is F32 else I64


def _key(value: Value) -> Value:
    return abs(value).bitcast(_key_type(value.type))


def _item_range(k: Kernel, numel: Value, step: int, item: int = ITEM) -> tuple[Value, Value, Value]:
    """This item's first entry, the end of its last whole `step` entries, and its end."""
    start = k.item * item
    stop = k.min(start + item, numel)
    return start, stop - stop % step, stop


@dataclass(frozen=True)
class SumOfSquares:
    """sums[item] = Σ grad² over the item's entries, in float64."""

    element: Type

    def emit(self, k: Kernel) -> None:
        a = k.read(Squares)
        grad, lanes = a.grad.cast(self.element), 4 * k.target.lanes(F64)
        start, whole, stop = _item_range(k, a.numel, lanes)
        totals = []
        for begin, end, width in ((start, whole, lanes), (whole, stop, 1)):
            total = k.var(k.constant(0, F64, width))
            with k.loop(begin, end, width) as i:
                g = (grad + i).load(width).to(F64)
                total.value = k.fma(g, g, total.value)
            totals.append(total.value.sum())
        (a.sums.cast(F64) + k.item).store(totals[0] + totals[1])


@dataclass(frozen=True)
class Accumulate:
    """With G = scale · grad + decay · weight (or its sign, for "l1"), update u and v and write each group's peak key.

        plain      u ← momentum · u + G        v ← v + u
        Nesterov   u ← momentum · (u + G)      v ← v + u + G

    The pass is bound by memory, so it does without fused multiply-adds and rounds exactly as torch operations do.
    """

    element: Type
    nesterov: bool
    regularization: str | None

    def emit(self, k: Kernel) -> None:
        a = k.read(Accumulation)
        state = self.element.computed
        grad, us, vs = a.grad.cast(self.element), a.u.cast(state), a.v.cast(state)
        weight = a.weight.cast(self.element) if self.regularization else None
        peaks, lanes = a.peaks.cast(_key_type(state)), k.target.lanes(state)
        scale, momentum, decay = a.scale.to(state), a.momentum.to(state), a.decay.to(state)

        def update(i: Index, width: int) -> Value:
            g = (grad + i).load(width) * scale
            if weight is not None:
                w = (weight + i).load(width)
                g = g + ((w > 0).to(state) - (w < 0).to(state) if self.regularization == "l1" else w) * decay
            u, v = (us + i).load(width), (vs + i).load(width)
            u = (u + g) * momentum if self.nesterov else u * momentum + g
            v = v + u + g if self.nesterov else v + u
            (us + i).store(u)
            (vs + i).store(v)
            return _key(v)

        start, whole, stop = _item_range(k, a.numel, GROUP)
        with k.loop(start, whole, GROUP) as i:
            keys = update(i, lanes)
            for offset in range(lanes, GROUP, lanes):
                keys = k.max(keys, update(i + offset, lanes))
            (peaks + i // GROUP).store(keys.reduce(k.max))
        with k.when(whole < stop):
            peak = k.var(k.constant(0, peaks.type))
            with k.loop(whole, stop) as i:
                peak.value = k.max(peak.value, update(i, 1))
            (peaks + whole // GROUP).store(peak.value)


def _count_above(k: Kernel, keys: Pointer, count: Value, bound: Value) -> Value:
    """How many of the keys exceed `bound`."""
    lanes = 4 * k.target.lanes(keys.type)
    whole = count - count % lanes
    total: Index = 0
    for begin, end, width in ((0, whole, lanes), (whole, count, 1)):
        found = k.var(k.constant(0, keys.type, width))
        with k.loop(begin, end, width) as i:
            found.value = found.value + ((keys + i).load(width) > bound).to(keys.type)
        total = found.value.to(I64).sum() + total
    assert isinstance(total, Value)
    return total


def _kth_largest(k: Kernel, keys: Pointer, count: Value, rank: Value) -> Value:
    """The greatest key that `rank` of the keys reach, built bit by bit from the top; 0 if there are too few."""
    bits = 8 * keys.type.size - 1
    result = k.var(k.constant(0, keys.type))
    with k.when(count >= rank), k.loop(bits) as bit:
        trial = result.value | k.constant(1 << bits - 1, keys.type) >> bit.to(keys.type)
        result.value = k.select(_count_above(k, keys, count, trial - 1) >= rank, trial, result.value)
    return result.value


def candidate_capacity(numel: int, entries: int) -> int:
    """How many keys and positions `Select` may write: it opens fewer than 2k groups."""
    return min(numel, 2 * entries * GROUP)


@dataclass(frozen=True)
class Select:
    """Encode the `entries` largest magnitudes of v, and zero them in u and v. A tie goes to the lower index.

    One item. Overwrites `peaks`; `keys` and `positions` are workspace of `candidate_capacity` elements.
    """

    state: Type

    def emit(self, k: Kernel) -> None:
        a = k.read(Selection)
        peaks, keys = a.peaks.cast(_key_type(self.state)), a.keys.cast(_key_type(self.state))
        entries, groups = a.packet.entries, (a.packet.numel + (GROUP - 1)) // GROUP
        floor = _kth_largest(k, peaks, groups, entries)
        opened = self._list_groups(k, a, peaks, groups, floor)
        candidates = self._collect(k, a, peaks, opened, floor, keys)
        threshold = _kth_largest(k, keys, candidates, entries)
        self._encode(k, a, keys, candidates, threshold, entries - _count_above(k, keys, candidates, threshold))

    def _list_groups(self, k: Kernel, a: Selection, peaks: Pointer, groups: Value, floor: Value) -> Value:
        """Replace the peaks by the numbers of the groups worth opening, and return how many those are.

        Of the groups whose peak only equals the floor the first k suffice, which keeps an all-zero tensor cheap.
        """
        listed, tied, entries = k.var(0), k.var(0), a.packet.entries
        with k.loop(groups) as group:  # no branch: it could not be predicted
            peak = (peaks + group).load()
            (peaks + listed.value).store(group)
            listed.value = listed.value + ((peak > floor) | (peak.eq(floor) & (tied.value < entries))).to(I64)
            tied.value = tied.value + peak.eq(floor).to(I64)
        return listed.value

    def _collect(self, k: Kernel, a: Selection, listed: Pointer, opened: Value, floor: Value, keys: Pointer) -> Value:
        """Write the key and position of each entry of the listed groups that reaches the floor; return how many."""
        v, positions, numel = a.v.cast(self.state), a.positions.cast(I64), a.packet.numel
        found, tied = k.var(0), k.var(0)

        def append(position: Value) -> None:
            key = _key((v + position).load())
            tied.value = tied.value + key.eq(floor).to(I64)
            (keys + found.value).store(key)
            (positions + found.value).store(position)
            found.value = found.value + 1

        with k.loop(opened) as n:
            ahead = (listed + k.min(n + _PREFETCH_GROUPS, opened - 1)).load().to(I64) * GROUP
            for line in range(0, GROUP, 64 // self.state.size):
                (v + ahead + line).prefetch()
            first = (listed + n).load().to(I64) * GROUP
            bound = floor - (tied.value < a.packet.entries).to(floor.type)  # k ties are enough here too
            with k.when(first + GROUP <= numel):
                mask = k.var((_key((v + first).load(GROUP)) > bound).bits())
                with k.forever() as leave_if:
                    leave_if(mask.value.eq(0))
                    below_lowest = ~mask.value & (mask.value - 1)
                    append(first + k.intrinsic("ctpop", below_lowest))
                    mask.value = mask.value & (mask.value - 1)
            with k.when(first + GROUP > numel), k.loop(first, numel) as position:
                with k.when(_key((v + position).load()) > bound):
                    append(position)
        return found.value

    def _encode(
        self, k: Kernel, a: Selection, keys: Pointer, candidates: Value, threshold: Value, ties_wanted: Value
    ) -> None:
        u, v, values = a.u.cast(self.state), a.v.cast(self.state), a.packet.values.cast(self.state)
        positions, starts, offsets = a.positions.cast(I64), a.packet.starts.cast(I32), a.packet.offsets.cast(I16)
        sent, ties, block = k.var(0), k.var(ties_wanted), k.var(0)

        def advance_to(new_block: Value) -> None:
            with k.loop(block.value, new_block) as passed:
                (starts + passed).store(sent.value)
            block.value = new_block

        with k.loop(candidates) as n:
            key = (keys + n).load()
            with k.when((key > threshold) | (key.eq(threshold) & (ties.value > 0))):
                ties.value = ties.value - key.eq(threshold).to(I64)
                position = (positions + n).load()
                advance_to(position >> BLOCK_BITS)
                (values + sent.value).store((v + position).load())
                (offsets + sent.value).store(position)
                (u + position).store(0)
                (v + position).store(0)
                sent.value = sent.value + 1
        advance_to((a.packet.numel - 1) >> BLOCK_BITS)


class _Received:
    """One of `packets` packets of the same shape, which lie `packet_stride` bytes apart."""

    def __init__(self, k: Kernel, a: Decoding, state: Type, index: Value) -> None:
        self._k, self._a = k, a
        self.last_block = (a.packet.numel - 1) >> BLOCK_BITS
        self.values, self.starts, self._offsets = (
            (section + index * a.packet_stride).cast(element)
            for section, element in ((a.packet.values, state), (a.packet.starts, I32), (a.packet.offsets, I16))
        )

    def start(self, block: Value) -> Value:
        """How many entries lie before `block`, which may be one past the last."""
        k, a = self._k, self._a
        count = k.var(k.select(block > self.last_block, a.packet.entries, 0))
        with k.when((block - 1).within(self.last_block)):
            count.value = (self.starts + (block - 1)).load().to(I64)
        return count.value

    def position(self, block: Value, entry: Value) -> Value:
        return (block << BLOCK_BITS) + ((self._offsets + entry).load().to(I64) & (1 << BLOCK_BITS) - 1)


@dataclass(frozen=True)
class Inspect:
    """Set `damaged` if a packet points outside itself or its tensor: packets come from other machines. One item."""

    state: Type

    def emit(self, k: Kernel) -> None:
        a = k.read(Decoding)
        faults = k.var(0)
        with k.loop(a.packets) as index:
            packet = _Received(k, a, self.state, index)
            with k.loop(packet.last_block + 1) as block:
                faults.value = faults.value + (packet.start(block + 1) < packet.start(block)).to(I64)
            with k.when(faults.value.eq(0)), k.loop(packet.start(packet.last_block), a.packet.entries) as entry:
                faults.value = faults.value + (packet.position(packet.last_block, entry) >= a.packet.numel).to(I64)
        a.damaged.cast(I64).store(faults.value)


@dataclass(frozen=True)
class Decode:
    """Add the packets to `out` in order, unless `damaged` is set. With `mean`, overwrite `out` with their mean.

    An item is one block of indices, which stays in the cache from its zeroing to its division.
    """

    state: Type
    mean: bool

    def emit(self, k: Kernel) -> None:
        a = k.read(Decoding)
        out, block, packets = a.out.cast(self.state), k.item, a.packets
        with k.when(a.damaged.cast(I64).load().eq(0)):
            if self.mean:
                self._overwrite(k, a, out, lambda old: k.constant(0, self.state, old.lanes))
            with k.loop(packets) as index:
                packet = _Received(k, a, self.state, index)
                with k.loop(packet.start(block), packet.start(block + 1)) as entry:
                    target = out + packet.position(block, entry)
                    target.store(target.load() + (packet.values + entry).load())
            if self.mean:
                divisor = packets.to(self.state)
                self._overwrite(k, a, out, lambda old: old / divisor)

    def _overwrite(self, k: Kernel, a: Decoding, out: Pointer, new: Callable[[Value], Value]) -> None:
        lanes = 2 * k.target.lanes(self.state)
        start, whole, stop = _item_range(k, a.packet.numel, lanes, 1 << BLOCK_BITS)
        for begin, end, width in ((start, whole, lanes), (whole, stop, 1)):
            with k.loop(begin, end, width) as i:
                (out + i).store(new((out + i).load(width)))
