"""Exact sums from x86's byte multiply-add, which adds two products in 16 bits and saturates.

Whatever the weights, it cannot saturate on two pixels that add up to 256 or less. After a ReLU nearly all do. So a tile
multiplies as if all did, and then gains what was cut off in the few words that hold a brighter pair.
"""

import functools
import itertools
from collections.abc import Sequence

from stridewise.codegen import I16, I32, Index, Kernel, Pointer
from stridewise.codegen.dots import byte_pairs, widened_sum
from stridewise.engines.cpu.loops import set_bits
from stridewise.engines.cpu.product.microkernel import Tile

LEAST_CHANNELS = 64  # a row is searched a whole vector at a time
SLOWNESS = 1.12  # of the search and the mending, where one word in 40 needs it
_SAFE_PAIR = 256  # times -128, or times 127, fits 16 bits


class Excess:
    """What a tile's sums will lack. It is gathered on the stack before the tile is made, which needs every register."""

    def __init__(self, k: Kernel, rows: int, columns: int) -> None:
        self._k, self._lanes = k, k.target.lanes(I32)
        self._offsets = range(0, columns, self._lanes)
        count = rows * len(self._offsets)
        sums = k.stack(I32, count * self._lanes)
        self._places = [sums + index * self._lanes for index in range(count)]
        for place in self._places:
            place.store(k.constant(0, I32, self._lanes))

    def gather(self, pixels: Sequence[Pointer], panel: Pointer, width: int, start: Index, stop: Index) -> None:
        """For words `start` to `stop` of these rows of pixels."""
        k, lanes = self._k, self._lanes
        ones = k.constant(0x01010101, I32, lanes)
        with k.loop(start, stop, lanes) as at:
            first = k.max(k.min(at, stop - lanes), 0)
            brightest = functools.reduce(k.max, (byte_pairs((row + first).load(lanes), ones) for row in pixels))
            flags = (brightest > _SAFE_PAIR).convert("sext", I16).bitcast(I32).ne(0).bits()
            with set_bits(k, flags) as lane, k.when(((word := first + lane) >= at) & (word < stop)):
                self._add([row + word for row in pixels], panel + word * width)

    def _add(self, pixels: Sequence[Pointer], panel: Pointer) -> None:
        """One pixel of a pair cannot saturate. The excess fits 16 bits, so the sum of the two may wrap on the way."""
        words = [pixel.broadcast(self._lanes) for pixel in pixels]
        vectors = [(panel + offset).load(self._lanes) for offset in self._offsets]
        for place, (word, weights) in zip(self._places, itertools.product(words, vectors), strict=True):
            exact = byte_pairs(word & 0x00FF00FF, weights) + byte_pairs(word & ~0x00FF00FF, weights)
            place.store(widened_sum(place.load(self._lanes), exact - byte_pairs(word, weights)))

    def add_to(self, tile: Tile) -> None:
        for total, place in zip(tile.sums, self._places, strict=True):
            total.value += place.load(self._lanes)
