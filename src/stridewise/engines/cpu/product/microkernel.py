"""The product micro-kernel: a tile of accumulators, rows of pixels by vectors of output channels.

Its operands are words: one float, or the 2 or 4 small integers that fill an int32. A pixel's word is broadcast, and the
weights come from a panel, [depth][width] words, that `packing` lays out.
"""

from collections.abc import Callable
from dataclasses import dataclass

from stridewise.codegen import F32, F64, I32, U8, Index, Kernel, Pointer, Target, Type, Value
from stridewise.engines.arrays import TYPES
from stridewise.ir.types import DType

_LATENCY = 8  # accumulators that keep two multiply-add units of four cycles busy


@dataclass(frozen=True)
class Arithmetic:
    """The dtypes that pixels and weights are staged in, and the word that holds them."""

    word: Type
    pixel: DType
    weight: DType

    @staticmethod
    def of(dtype: DType, target: Target) -> "Arithmetic":
        if dtype is not DType.int8:
            return Arithmetic(F64 if dtype is DType.float64 else F32, dtype.accumulator, dtype.accumulator)
        if target.byte_dot is None:  # the byte multiply-add saturates, so widen to pairs of int16
            return Arithmetic(I32, DType.int16, DType.int16)
        return Arithmetic(I32, DType.uint8 if target.byte_dot == "unsigned" else DType.int8, DType.int8)

    @property
    def per_word(self) -> int:
        return self.word.size // self.pixel.size

    @property
    def word_dtype(self) -> DType:
        """A dtype to copy words as."""
        return DType.float64 if self.word is F64 else DType.float32

    @property
    def unroll(self) -> int:
        """LLVM regroups an unrolled chain of integer additions, and then runs out of registers."""
        return 1 if self.pixel is DType.int16 else 4

    def registers(self, rows: int, vectors: int) -> int:
        """The sums, a row of the panel and a pixel; pairs of int16 multiply and add in two steps, and need one more."""
        return rows * vectors + vectors + 1 + (self.pixel is DType.int16)

    def __repr__(self) -> str:
        return str(self.pixel)


class Tile:
    def __init__(
        self, k: Kernel, arithmetic: Arithmetic, rows: int, columns: int, start: Pointer | None = None
    ) -> None:
        """Zeros, or in every row the words at `start`."""
        self.k, self.arithmetic, self.rows = k, arithmetic, rows
        self.lanes = k.target.lanes(arithmetic.word)
        self.offsets = range(0, columns, self.lanes)
        first = [
            k.constant(0, arithmetic.word, self.lanes) if start is None else (start + v).load(self.lanes)
            for v in self.offsets
        ]
        self._sums = [[k.var(value) for value in first] for _ in range(rows)]

    def __getitem__(self, position: tuple[int, int]) -> Value:
        return self._sums[position[0]][position[1] // self.lanes].value

    def accumulate(self, pixel: Callable[[int, int], Pointer], panel: Pointer, width: int, depth: int) -> None:
        """tile[r, v] += sum over c < depth of pixel(r, c) * panel[c, v], unrolled."""
        k = self.k
        for c in range(depth):
            weights = [(panel + (c * width + v)).load(self.lanes) for v in self.offsets]
            for r, sums in enumerate(self._sums):
                word = pixel(r, c).broadcast(self.lanes)
                for total, weight in zip(sums, weights, strict=True):
                    if self.arithmetic.word is I32:
                        total.value = k.dot(total.value, word, weight, TYPES[self.arithmetic.pixel])
                    else:
                        total.value = k.fma(word, weight, total.value)


class Lookahead:
    """Pulls the next panel into L2 while `tiles` tiles use this one. In a whole model the weights are cold.

    Each row of the panel that a tile reads moves it on by that tile's share of a row, and by 1 / `sparsity` at most.
    """

    def __init__(self, k: Kernel, start: Pointer, row_bytes: int, tiles: Index, sparsity: int) -> None:
        self._start, self._row_bytes, self._sparsity = start.cast(U8), row_bytes, sparsity
        self._position = k.var(0)
        self._pace = (row_bytes + tiles - 1) // k.max(tiles, sparsity) if sparsity else 0

    @staticmethod
    def sparsity(tiles: int) -> int:
        """The more tiles share the work, the fewer instructions each needs for it."""
        return 2 if tiles < 4 else 4

    def advance(self, depth: int) -> None:
        """Keep up with `depth` more rows."""
        if self._sparsity:
            for line in range(0, depth * self._row_bytes // self._sparsity, 64):
                (self._start + self._position.value + line).prefetch(2)
            self._position.value += self._pace * depth


def tile_cycles(rows: int, vectors: int) -> float:
    """For one word of depth, on a core with two multiply-add units and two loads a cycle."""
    sums = rows * vectors
    return max(sums, _LATENCY + 0.5, 1.15 * (rows + vectors)) / 2 + 0.15
