"""Stable sorting inside a kernel. An *entry* is two int64s: a key, whose unsigned order counts, and a position."""

from stridewise.codegen import I32, I64, Index, Kernel, Pointer, Value

ENTRY_BYTES = 2 * I64.size
_FEW = 96  # up to here, comparing all pairs beats clearing and summing the counters of a radix sort
_DIGITS = 256


def key_of(x: Value, descending: bool = False) -> Value:
    """Integers of 32 or 64 bits. Both zeros have one key, and every NaN has that of the greatest number."""
    k, whole = x.k, I64 if x.type.size == 8 else I32
    top = 8 * whole.size - 1
    if x.type.is_float:
        bits = k.select(x.eq(0), 0, x.bitcast(whole))
        key = k.select(x.is_nan(), -1, bits ^ (bits.signed_shift(top) | 1 << top))
    else:
        key = x.to(whole) ^ 1 << top
    return ~key if descending else key


def store_entry(entries: Pointer, place: Index, key: Value, position: Index) -> None:
    (entries + 2 * place).store(key if key.type is I64 else key.convert("zext", I64))
    (entries + (2 * place + 1)).store(position)


def position_at(entries: Pointer, place: Index) -> Value:
    return (entries + (2 * place + 1)).load()


def sort_entries(k: Kernel, entries: Pointer, count: Value) -> None:
    """In place. As many entries again after them are overwritten."""
    with k.when(count <= _FEW):
        _by_counting(k, entries, count)
    with k.when(count > _FEW):
        _by_digits(k, entries, count)


def _by_counting(k: Kernel, entries: Pointer, count: Value) -> None:
    """An entry's place is the number that come before it. A vector of entries counts at once, with no branch."""
    copy, lanes = entries + 2 * count, 2 * k.target.lanes(I64)
    keys, places = k.stack(I64, _FEW + lanes), k.stack(I64, _FEW + lanes)
    with k.loop(count) as place:
        (copy + 2 * place).store(entry := (entries + 2 * place).load(2))
        (keys + place).store(entry[0] ^ 1 << 63)  # processors compare signed numbers
    (keys + count).store(k.constant(0, I64, lanes))
    with k.loop(0, count, lanes) as first:
        own, numbers, before = (keys + first).load(lanes), k.iota(I64, lanes) + first, k.var(k.constant(0, I64, lanes))
        with k.loop(count) as other:
            key = (keys + other).load()
            before.value += ((own > key) | own.eq(key) & (numbers > other)).to(I64)
        (places + first).store(before.value)
    with k.loop(count) as place:
        (entries + 2 * (places + place).load()).store((copy + 2 * place).load(2))


def _by_digits(k: Kernel, entries: Pointer, count: Value) -> None:
    """A pass for each byte in which the keys differ, from the lowest, between the two halves of the memory."""
    counters, differing, side = k.stack(I64, _DIGITS), k.var(0), k.var(0)
    first = entries.load()
    with k.loop(count) as place:
        differing.value |= (entries + 2 * place).load() ^ first
    with k.loop(0, 64, 8) as shift, k.when((differing.value >> shift & _DIGITS - 1).ne(0)):
        source, destination = entries + side.value, entries + (2 * count - side.value)

        def counter_of(place: Value) -> Pointer:
            return counters + ((source + 2 * place).load() >> shift & _DIGITS - 1)

        with k.loop(0, _DIGITS, 8) as digit:
            (counters + digit).store(k.constant(0, I64, 8))
        with k.loop(count) as place:
            counter = counter_of(place)
            counter.store(counter.load() + 2)
        total = k.var(0)
        with k.loop(_DIGITS) as digit:
            own = (counters + digit).load()
            (counters + digit).store(total.value)
            total.value += own
        with k.loop(count) as place:
            counter = counter_of(place)
            free = counter.load()
            counter.store(free + 2)
            (destination + free).store((source + 2 * place).load(2))
        side.value = 2 * count - side.value
    with k.when(side.value.ne(0)), k.loop(count) as place:
        (entries + 2 * place).store((entries + 2 * (count + place)).load(2))
