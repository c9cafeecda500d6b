"""The product micro-kernel: a tile of accumulators, rows of pixels by vectors of output channels.

Its operands are words: one float, or the 2 or 4 small numbers that fill an int32. A pixel's word is broadcast, and the
weights come from a panel, [depth][width] words, that `packing` lays out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stridewise.codegen import F32, F64, I8, I16, I32, U8, Index, Kernel, Pointer, Target, Type, Value, Var
from stridewise.codegen.dots import byte_pairs, widened_sum
from stridewise.engines.arrays import TYPES
from stridewise.ir.types import FLOATS, DType

PAIRS_DEFAULT = {"pairs": False}  # the `knob_defaults` of an engine that came to offer `Arithmetic.pair_choices`
_LATENCY = 8  # accumulators that keep two multiply-add units of four cycles busy


@dataclass(frozen=True)
class Arithmetic:
    """The dtypes that pixels and weights are staged in, and the word that holds them."""

    word: Type
    pixel: DType
    weight: DType
    narrow: bool = False  # bytes without VNNI, which are exact for weights of seven bits, or through `saturation`

    @staticmethod
    def of(dtype: DType, target: Target, pairs: bool = False, narrow: bool = False) -> "Arithmetic":
        """With `pairs`, bfloat16 is multiplied as it is, two to a word. Otherwise half types are widened."""
        if pairs:
            return Arithmetic(I32, DType.bfloat16, DType.bfloat16)
        if dtype in FLOATS:
            return Arithmetic(F64 if dtype is DType.float64 else F32, dtype.accumulator, dtype.accumulator)
        if target.byte_dot is None:  # the byte multiply-add saturates on all but `narrow` weights
            return Arithmetic(I32, DType.uint8, DType.int8, True) if narrow and target.pair_dot else INT16_PAIRS
        return Arithmetic(I32, DType.uint8 if target.byte_dot == "unsigned" else DType.int8, DType.int8)

    @staticmethod
    def pair_choices(dtype: DType, target: Target) -> tuple[bool, ...]:
        """The values of `pairs` that an engine should offer."""
        return (False, True) if dtype is DType.bfloat16 and target.half_dot else (False,)

    @property
    def flushes(self) -> bool:
        return self.pixel is DType.bfloat16

    @property
    def notes(self) -> frozenset[str]:
        return frozenset({"flushes_subnormals"} if self.flushes else ())

    @property
    def total(self) -> Type:
        """The type of the sums."""
        return F32 if self.pixel is DType.bfloat16 else self.word

    @property
    def per_word(self) -> int:
        return self.word.size // self.pixel.size

    @property
    def bits(self) -> Type:
        """The type to load the parts of a word as, so that they are not widened."""
        return self.word if self.per_word == 1 else I16 if self.per_word == 2 else I8

    @property
    def word_dtype(self) -> DType:
        """A dtype to copy words as."""
        return DType.float64 if self.word is F64 else DType.float32

    def adds_apart(self, target: Target) -> bool:
        """Only VNNI multiplies pairs of int16 and adds them to a sum in one instruction."""
        return self.narrow or (self.pixel is DType.int16 and target.byte_dot != "unsigned")

    def unroll(self, target: Target) -> int:
        """NEON has too few registers left to unroll pairs of int16."""
        return 1 if self.adds_apart(target) and not target.pair_dot else 4

    def slowness(self, target: Target) -> float:
        """The time of a word's multiply-add, where that of floats is 1. NEON takes two multiplications for a pair."""
        return 1.0 if not self.adds_apart(target) else 1.25 if target.pair_dot and not self.narrow else 2.0

    def registers(self, rows: int, vectors: int) -> int:
        """The sums, a row of the panel and a pixel; a product that is added apart; and ones, to widen it by."""
        return rows * vectors + vectors + 1 + (self.pixel is DType.int16) + 2 * self.narrow

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        """NEON keeps the two halves of each pair of int16 in registers of their own."""
        halves = 2 * vectors if self.pixel is DType.int16 and not target.pair_dot else 0
        return self.registers(rows, vectors) + halves <= target.registers

    def multiply_add(self, total: Value, pixels: Value, weights: Value) -> Value:
        """For vectors of words."""
        if self.per_word == 1:
            return total.k.fma(pixels, weights, total)
        if self.narrow:
            return widened_sum(total, byte_pairs(pixels, weights))
        return total.k.dot(total, pixels, weights, TYPES[self.pixel])

    def words(self, parts: Sequence[Value]) -> Value:
        """Vectors of `bits`, one for each part of a word, as a vector of words. Missing parts count for nothing."""
        if self.per_word == 1:
            return parts[0]
        k, first = parts[0].k, parts[0]
        # Their weights are zero, which cancels any integer, but not an infinity.
        filler = k.constant(0, first.type, first.lanes) if self.total is F32 else parts[-1]
        return k.interleave([*parts, *[filler] * (self.per_word - len(parts))]).bitcast(I32)

    def __repr__(self) -> str:
        return str(self.pixel) + "narrow" * self.narrow


INT16_PAIRS = Arithmetic(I32, DType.int16, DType.int16)


class Tile:
    def __init__(
        self,
        k: Kernel,
        arithmetic: Arithmetic,
        rows: int,
        columns: int,
        start: Pointer | None = None,
        is_first: Value | bool = True,
    ) -> None:
        """Zeros, or in every row the sums at `start` if this `is_first` of the tiles that `carry` adds up."""
        self.k, self.arithmetic, self.rows = k, arithmetic, rows
        self.lanes = k.target.lanes(arithmetic.word)
        self.offsets = range(0, columns, self.lanes)
        zero = k.constant(0, arithmetic.total, self.lanes)
        first = [
            zero if start is None else k.select(is_first, (start + v).load(self.lanes), zero) for v in self.offsets
        ]
        self._sums = [[k.var(value) for value in first] for _ in range(rows)]

    def __getitem__(self, position: tuple[int, int]) -> Value:
        return self._sums[position[0]][position[1] // self.lanes].value

    @property
    def sums(self) -> list[Var]:
        return [total for row in self._sums for total in row]

    def accumulate(self, pixel: Callable[[int, int], Pointer], panel: Pointer, width: int, depth: int) -> None:
        """tile[r, v] += sum over c < depth of the word at pixel(r, c) * panel[c, v], unrolled."""
        word = self.arithmetic.word
        for c in range(depth):
            self._add(lambda r: pixel(r, c).cast(word).load(), panel + c * width)  # noqa: B023

    def accumulate_short(self, pixel: Callable[[int], Pointer], panel: Pointer, parts: int) -> None:
        """The same for one word, of which only the first `parts` may be read. The panel has zeros for the others."""
        size = self.arithmetic.bits.size * parts

        def word(r: int) -> Value:
            start = pixel(r).cast(U8)
            if size == 3:
                return start.cast(I16).load().convert("zext", I32) | (start + 2).load().to(I32) << 16
            repeated = start.cast(I8 if size == 1 else I16).broadcast(self.lanes * I32.size // size).bitcast(I32)
            return repeated >> 16 if self.arithmetic.total is F32 else repeated

        self._add(word, panel)

    def carry(self, totals: Pointer, width: int, is_first: Value, is_last: Value) -> None:
        """Add the sums to rows of totals, which the first call sets. After the last, those are the sums."""
        places = [totals + (r * width + offset) for r in range(self.rows) for offset in self.offsets]
        pairs, k, is_wide = list(zip(places, self.sums, strict=True)), self.k, totals.type is not self.arithmetic.total
        with k.when(~is_first):
            for place, total in pairs:
                whole = place.load(self.lanes) + total.value.to(totals.type)
                total.value = whole.to(self.arithmetic.total)
                if is_wide:
                    place.store(whole)
        with k.when(is_first if is_wide else ~is_last):
            for place, total in pairs:
                place.store(total.value)

    def pin(self) -> None:
        """Have the sums so far computed here, and not mixed into the code that follows."""
        for total in self.sums:
            total.value = self.k.pinned(total.value)

    def _add(self, pixel: Callable[[int], Value], panel: Pointer) -> None:
        weights = [(panel + v).load(self.lanes) for v in self.offsets]
        # LLVM would regroup an unrolled chain of integer additions, and then run out of registers.
        pins = self.arithmetic.adds_apart(self.k.target) and self.k.target.pair_dot
        for r, sums in enumerate(self._sums):
            word = pixel(r).splat(self.lanes)
            for total, weight in zip(sums, weights, strict=True):
                total.value = self.arithmetic.multiply_add(total.value, word, weight)
                total.value = self.k.pinned(total.value) if pins else total.value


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
