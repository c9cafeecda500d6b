"""The mask that ATen's `bernoulli_` draws from torch's Mersenne twister, by vectors.

ATen joins two tempered words into a fraction of 53 bits, and compares it with the probability. The first word holds the
upper 21 bits, which settle all but one comparison in two million. So the second is seldom tempered.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import BOOL, I32, I64, Address, Index, Kernel, Pointer, Value

WORDS = 624  # of the twister's state
FRACTION_BITS = 53
_REACH = 397
_CHUNK = 1560  # draws whose words stay in L1
SCRATCH = (2 * _CHUNK + 3 * WORDS) * I32.size


class Drawing(NamedTuple):
    numbers: Address  # three int64: how many to draw, the fraction below which one is true, and the state's words used
    state: Address  # each word in an int64. It and the number used are moved on
    mask: Address


def _tempered(y: Value) -> Value:
    y ^= y >> 11
    y ^= y << 7 & 0x9D2C5680
    y ^= y << 15 & 0xEFC60000
    return y ^ y >> 18


def _upper(word: Value) -> Value:
    return _tempered(word) & (1 << FRACTION_BITS - 32) - 1


def _twist(k: Kernel, words: Pointer, lanes: int) -> None:
    """The words that come a whole state after these."""
    first, second = words.load(lanes), (words + 1).load(lanes)
    joined = first & 0x80000000 | second & 0x7FFFFFFF
    shifted = (words + _REACH).load(lanes) ^ joined >> 1
    (words + WORDS).store(k.select((second & 1).ne(0), shifted ^ 0x9908B0DF, shifted))


@dataclass(frozen=True)
class Bernoulli:
    """One item draws all: each word depends on those a few hundred before it."""

    def emit(self, k: Kernel) -> None:
        a, lanes, words = k.read(Drawing), k.target.lanes(I32), k.scratch(I32)
        numbers, state, mask = a.numbers.cast(I64), a.state.cast(I64), a.mask.cast(BOOL)
        total, limit, used = numbers.load(), (numbers + 1).load(), k.var((numbers + 2).load())
        upper_limit = (limit >> 32).to(I32)
        with k.loop(0, WORDS, lanes) as i:
            (words + i).store((state + i).load(lanes))
        with k.loop(0, total, _CHUNK) as start:
            count, pairs = k.min(total - start, _CHUNK), words + used.value
            end = used.value + 2 * count
            spent = (end - 1) // WORDS * WORDS  # like ATen, make no state before a word of it is needed
            with k.loop(0, spent, lanes) as i:
                _twist(k, words + i, lanes)

            def draw_exactly(first: Index, stop: Index) -> None:
                with k.loop(first, stop) as n:
                    upper, lower = _upper((pairs + 2 * n).load()), _tempered((pairs + 2 * n + 1).load())
                    (mask + start + n).store((upper.to(I64) << 32 | lower.convert("zext", I64)) < limit)

            whole = count // lanes * lanes
            with k.loop(0, whole, lanes) as n:
                upper = _upper((pairs + 2 * n).load(lanes, 2))
                (mask + start + n).store(upper < upper_limit)
                with k.when(upper.eq(upper_limit).any()):
                    draw_exactly(n, n + lanes)
            draw_exactly(whole, count)
            with k.loop(0, WORDS, lanes) as i:
                (words + i).store((words + spent + i).load(lanes))
            used.value = end - spent
        with k.loop(0, WORDS, lanes) as i:
            (state + i).store((words + i).load(lanes).convert("zext", I64))
        (numbers + 2).store(used.value)
