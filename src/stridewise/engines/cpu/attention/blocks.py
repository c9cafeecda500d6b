"""Blocks of matrices inside a kernel, of run-time extents: how they are found in a batch, copied and multiplied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.codegen import Index, Int, Kernel, Pointer, Target, Type, Value
from stridewise.engines.arrays import Array, axes_of, broadcast_strides, ceil_div
from stridewise.engines.cpu import loops
from stridewise.engines.cpu.builder import Builder
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill, copied, transposed
from stridewise.engines.cpu.product.microkernel import Arithmetic, Tile, tile_cycles
from stridewise.ir.ops import Slice
from stridewise.ir.types import DType, Shape
from stridewise.layout.symbolic import is_open, known, minimum, same, typical

_WORTH_PACKING = 8  # passes over a head


class Block(NamedTuple):
    """A matrix in a kernel."""

    start: Pointer
    down: Any
    across: Any = 1

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.start + row * self.down + column * self.across

    def shifted(self, row: Index, column: Index = 0) -> "Block":
        return self._replace(start=self.at(row, column))

    @property
    def transposed(self) -> "Block":
        return Block(self.start, self.across, self.down)


class Batch(NamedTuple):
    """Batches of matrices, as a kernel's argument."""

    nest: loops.Nest
    strides: tuple[tuple[Int, Int], ...]


def batch_of(arrays: Sequence[Array], shape: Shape) -> Batch:
    """Arrays whose leading dimensions broadcast to `shape`. Strides of 0 and 1 decide how a matrix is read."""
    full = [broadcast_strides(array, (*shape, 1, 1)) for array in arrays]
    leading = [array.at(0, shape, strides[:-2]) for array, strides in zip(arrays, full, strict=True)]
    inner = [[loops.fixed_among(stride, (0, 1)) for stride in strides[-2:]] for strides in full]
    nest = loops.nest_of(leading, axes_of(leading, shape, len(arrays) - 1))
    return Batch(nest, tuple((down, across) for down, across in inner))


def blocks_at(k: Kernel, batch: Batch, types: Sequence[Type], position: Index) -> list[Block]:
    starts = loops.outer_pointers(k, batch.nest, types, position)
    return [Block(start, *strides) for start, strides in zip(starts, batch.strides, strict=True)]


def unexpanded(array: Array, rank: int | None = None) -> Array:
    """With size 1 in each dimension along which it repeats, or in each such of the first `rank`."""
    repeats = {dim for dim, stride in enumerate(array.strides[:rank]) if known(stride == 0)}
    return array.at(
        0,
        [(1 if is_open(size) else min(size, 1)) if dim in repeats else size for dim, size in enumerate(array.shape)],
        array.strides,
    )


def _dense_copy(b: Builder, array: Array, dtype: DType) -> Array:
    compact = unexpanded(array)
    return copied(b, compact, layout.contiguous(compact.shape), dtype)


def in_dtype(b: Builder, array: Array, dtype: DType) -> Array:
    """For an operand that is read many times, one element at a time."""
    return array if array.dtype is dtype else _dense_copy(b, array, dtype)


def packed_heads(b: Builder, array: Array, passes: int) -> Array:
    """Keys or values that are read so many times over, in the dtype of their sums.

    The rows of a head in a joint projection lie kilobytes apart, where no prefetcher follows them and they share a few
    sets of the caches. A copy pays for itself after a few passes.
    """
    if same(array.strides[-2:], (array.shape[-1], 1)) or passes < _WORTH_PACKING:
        return in_dtype(b, array, array.dtype.accumulator)
    return _dense_copy(b, array, array.dtype.accumulator)


def transposed_copy(b: Builder, array: Array, multiple: int) -> Array:
    """With each matrix stored by columns, whose length is made a `multiple`. What that adds ends in a zero.

    A constant is copied only once.
    """
    *batch, rows, columns = array.shape
    dense = layout.contiguous((*batch, columns, ceil_div(rows, multiple) * multiple))
    result = b.temp(layout.transpose(dense, -2, -1), array.dtype, array.constant)
    if not known(rows == 0):  # whatever the length, so that a new one needs no new kernel
        add_fill(b, result.viewed(Slice(-2, result.shape[-2] - 1, minimum(rows, 1))), 0)
    add_copy(b, array, result.viewed(Slice(-2, 0, rows)))
    return result


def in_pairs(b: Builder, array: Array, dim: int) -> Array:
    """bfloat16 as words of two neighbours along `dim`: -1, which must be of even size, or -2."""
    array = unexpanded(array, array.layout.ndim - 2)
    if dim == -2:
        array = transposed_copy(b, array, 2)
    elif not known(array.strides[-1] == 1) or not all(
        known(n <= 1) or known(s % 2 == 0) for n, s in zip(array.shape[:-1], array.strides, strict=False)
    ):
        array = copied(b, array, layout.contiguous(array.shape))
    shape, strides = list(array.shape), [stride // 2 for stride in array.strides]
    shape[dim], strides[dim] = shape[dim] // 2, 1
    return array.at(0, shape, strides)._replace(dtype=DType.float32)


def _is_unit(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 1


def copy(k: Kernel, source: Block, destination: Block, rows: Index, columns: Index) -> None:
    """By vectors where both blocks have a unit stride, through squares in registers if those cross."""
    lanes = k.target.lanes(source.start.type)
    if not _is_unit(source.across):
        source, destination, rows, columns = source.transposed, destination.transposed, columns, rows
    rows, columns = k.unify(rows, columns)
    by_vectors = k.unify(0)[0].ne(0)
    if _is_unit(source.across) and _is_unit(destination.across):
        by_vectors = columns >= lanes
        with k.when(by_vectors), k.loop(rows) as row, k.loop(0, columns, lanes) as start:
            column = k.min(start, columns - lanes)
            destination.at(row, column).store(source.at(row, column).load(lanes))
    elif _is_unit(source.across) and _is_unit(destination.down):
        by_vectors = (rows >= lanes) & (columns >= lanes)
        with k.when(by_vectors), k.loop(0, rows, lanes) as top, k.loop(0, columns, lanes) as left:
            corner = k.min(top, rows - lanes), k.min(left, columns - lanes)
            read, written = source.shifted(*corner), destination.shifted(*corner)
            for column, vector in enumerate(transposed([read.at(row).load(lanes) for row in range(lanes)])):
                written.at(0, column).store(vector)
    with k.when(~by_vectors), k.loop(rows) as row, k.loop(columns) as column:
        destination.at(row, column).store(source.at(row, column).load())


def clear(k: Kernel, start: Pointer, count: Index) -> None:
    """Zeros, in whole vectors."""
    lanes = k.target.lanes(start.type)
    with k.loop(0, count, lanes) as offset:
        (start + offset).store(k.constant(0, start.type, lanes))


def pack(k: Kernel, source: Block, panel: Block, rows: Index, columns: Index) -> None:
    """Copy, and fill up each row's last vector with zeros: what lay there before could be subnormal, and so slow."""
    lanes = k.target.lanes(panel.start.type)
    with k.when(k.unify(columns % lanes)[0].ne(0)), k.loop(rows) as row:
        panel.at(row, columns // lanes * lanes).store(k.constant(0, panel.start.type, lanes))
    copy(k, source, panel, rows, columns)


class NextHead:
    """Pulls rows of the next head's matrices into L2, one row of each at a call.

    In a projection a head has a line or two in every few kilobytes, which the processor's prefetchers do not follow.
    """

    def __init__(self, k: Kernel, blocks: Sequence[Block], columns: int, first: Index, stop: Index) -> None:
        self._k, self._blocks, self._columns = k, [block for block in blocks if _is_unit(block.across)], columns
        self._row, self._stop = k.var(first), stop

    def __call__(self) -> None:
        with self._k.when(self._row.value < self._stop):
            for block in self._blocks:
                for column in range(0, self._columns, 64 // block.start.type.size):
                    block.at(self._row.value, column).prefetch(2)
            self._row.value += 1


def prefetched_columns(*widths: int) -> int:
    """For `NextHead`. Processors follow longer rows by themselves."""
    return min(ceil_div(max(map(typical, widths)), 16) * 16, 64)


@dataclass(frozen=True)
class Tiling:
    """Products whose right operand is a panel in scratch: rows of `width`, of which 1 to `vectors` vectors count."""

    arithmetic: Arithmetic
    lanes: int
    rows: int
    vectors: int

    @staticmethod
    def of(dtype: DType, target: Target, pairs: bool = False) -> "Tiling":
        arithmetic = Arithmetic.of(dtype, target, pairs)
        return Tiling(arithmetic, target.lanes(arithmetic.word), *target.tiles[0])

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def element(self) -> Type:
        """Of the sums. Words of two bfloat16 are moved about as this type too."""
        return self.arithmetic.total

    def rows_for(self, extent: int) -> int:
        """The height of tile that wastes least on an extent that does not change with the input."""
        return min(range(self.rows, 3, -1), key=lambda rows: ceil_div(extent, rows) * tile_cycles(rows, self.vectors))

    def cycles(self, count: int) -> float:
        """For so many multiply-adds."""
        return count / (self.rows * self.width * self.arithmetic.per_word) * tile_cycles(self.rows, self.vectors)

    def parts(self, columns: Any) -> Any:
        """Into how many panels so many columns are cut."""
        return ceil_div(columns, self.width)

    def part(self, k: Kernel, columns: Value, index: Index) -> tuple[Value, Value]:
        """The first column of a panel, and how many it has. They are nearly equal, since narrow tiles are slow."""
        vectors, parts = ceil_div(columns, self.lanes), self.parts(columns)
        first, stop = (vectors * i // parts * self.lanes for i in (index, index + 1))
        return first, k.min(stop, columns) - first

    def branches(self, k: Kernel, columns: Value) -> Iterator[range]:
        """Branch on how many vectors the columns fill. The body of the caller's `for` gets their offsets."""
        for vectors in range(1, self.vectors + 1):
            with k.when(ceil_div(columns, self.lanes).eq(vectors)):
                yield range(0, vectors * self.lanes, self.lanes)

    def panels(self, k: Kernel, *heights: Index) -> list[Block]:
        """Blocks of so many rows in this thread's scratch. Each has room for a last tile that sticks out."""
        start, found = k.scratch(self.element), []
        for height in heights:
            found.append(Block(start, self.width))
            start += (height + self.rows) * self.width
        return found

    def scratch(self, *heights: int) -> int:
        """The bytes that `panels` needs."""
        return sum(height + self.rows for height in heights) * self.width * self.element.size

    def multiply(
        self,
        k: Kernel,
        left: Block,
        panel: Block,
        extents: tuple[Index, Index, range],
        finish: Callable[[Value, Index, int], None],
        height: int | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """`finish(vector, row, offset)` over left [rows, depth] times panel [depth, offsets].

        `left` is read where it lies. A last tile that sticks out repeats the last row, and finishes those rows too.
        """
        (rows, depth, offsets), height = extents, height or self.rows
        with k.loop(0, rows, height) as top:
            meanwhile()
            tile = Tile(k, self.arithmetic, height, len(offsets) * self.lanes)
            lines = [left.at(k.min(top + r, rows - 1)) for r in range(height)]
            with k.loop(depth) as c:
                words = panel.at(c).cast(self.arithmetic.word)
                tile.accumulate(lambda r, _: lines[r] + c * left.across, words, self.width, 1)
            for r in range(height):
                for offset in offsets:
                    finish(tile[r, offset], top + r, offset)


def storing(block: Block) -> Callable[[Value, Index, int], None]:
    return lambda vector, row, offset: block.at(row, offset).store(vector)


def adding(block: Block) -> Callable[[Value, Index, int], None]:
    """Each product starts from zero and is added whole, so that a long sum does not drift."""
    return lambda vector, row, offset: block.at(row, offset).store(block.at(row, offset).load(vector.lanes) + vector)
