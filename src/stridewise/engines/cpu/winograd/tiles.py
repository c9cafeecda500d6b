"""How Winograd convolution cuts its result into tiles, and how a kernel finds its way in one."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.codegen import Address, Index, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.product.form import Walk
from stridewise.engines.cpu.product.microkernel import Arithmetic
from stridewise.engines.cpu.winograd.matrices import Filtering

CHUNK = 16  # channels that lie together in transformed pixels: a cache line
SPAN = 64  # channels that one pass of a transform covers, so that a tile's values stay in L1
BYTE = 128  # the largest magnitude of a weight, and of a pixel once it is signed


@dataclass(frozen=True)
class Scheme:
    """A filtering for each dimension, on product tiles of `rows` by `width` within blocks of `columns`."""

    axes: tuple[Filtering, ...]
    rows: int
    width: int
    columns: int
    element: Type  # of x
    arithmetic: Arithmetic

    def words(self, channels: int) -> int:
        return ceil_div(channels, self.arithmetic.per_word)

    @property
    def _scale(self) -> tuple[int, int]:
        """The multiple of the sums that the transforms give, as an odd factor and an exponent of two."""
        scale = math.prod(axis.scale for axis in self.axes)
        twos = (scale & -scale).bit_length() - 1
        return scale >> twos, twos

    def is_exact(self, channels: int) -> bool:
        """For any 8-bit operands: do their transforms fit 16 bits, and their sums the bits that the scale leaves?"""
        growth = max(map(math.prod, zip(*(axis.growth for axis in self.axes), strict=True)))
        largest = channels * math.prod(axis.taps for axis in self.axes) * BYTE**2
        return growth * BYTE < 2**15 and largest << self._scale[1] < 2**31

    def unscaled(self, multiple: Value) -> Value:
        """An odd factor has an inverse modulo 2**32."""
        odd, twos = self._scale
        return (multiple * pow(odd, -1, 2**32)).signed_shift(twos)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def positions(self) -> int:
        return math.prod(self.sizes)

    @property
    def tile_outputs(self) -> int:
        return math.prod(self.outputs)

    @property
    def slabs(self) -> int:
        """In a block of transformed tiles: one for each position, and for floats the room for each output's verdict."""
        return self.positions + ceil_div(self.tile_outputs, CHUNK) * self.element.is_float

    def stride(self, axis: int) -> int:
        """Between neighbouring positions along an axis."""
        return math.prod(self.sizes[axis + 1 :])

    def __repr__(self) -> str:
        return "x".join(map(str, (*self.outputs, self.rows, self.width)))


class Tiles(NamedTuple):
    """The input's tiles, in blocks, and where they lie once transformed."""

    walk: Walk
    zeros: Address
    channels: Int
    counts: tuple[Int, ...]  # along each dimension
    tile_count: Int
    block: Int
    block_stride: Int
    transformed: Address  # or None
    untransformed: Address  # for floats, an int64: must the weights do without the transform? Else None


@contextlib.contextmanager
def lines(k: Kernel, extents: Sequence[Index], scheme: Scheme, axis: int) -> Iterator[tuple[list[Any], Any]]:
    """A loop over the lines along `axis`: their coordinates, 0 on that axis, and their first position."""
    with contextlib.ExitStack() as stack:
        at = [0 if other == axis else stack.enter_context(k.loop(extent)) for other, extent in enumerate(extents)]
        yield at, sum(coordinate * scheme.stride(other) for other, coordinate in enumerate(at))


def locate(k: Kernel, a: Tiles, scheme: Scheme, tile: Index) -> tuple[Any, list[Any]]:
    """A tile's sample, and its first output in each dimension."""
    sample, *at = k.unravel(tile, list(a.counts))
    corner = []
    for axis, (coordinate, outputs) in enumerate(zip(at, scheme.outputs, strict=True)):
        gap = a.walk.axes[axis].gap
        run, phase = k.unravel(coordinate, [gap])
        corner.append(run * (outputs * gap) + phase)
    return sample, corner


def pixel(k: Kernel, a: Tiles, scheme: Scheme, sample: Index, output: Sequence[Index], at: Sequence[Index]) -> Pointer:
    """The channels of the input `at` so many taps after an output's first; `zeros` in the padding."""
    source, inside = a.walk.x.cast(scheme.element) + sample * a.walk.x_sample, True
    for axis, offset in enumerate(at):
        along = a.walk.axes[axis]
        position = output[axis] * scheme.axes[axis].step + along.origin + offset * along.gap
        source, inside = source + position * along.x_stride, position.within(along.extent) & inside
    return k.select(inside, source, a.zeros)


def result_row(a: Tiles, sample: Index, output: Sequence[Index]) -> Index:
    return sum((at * a.walk.axes[axis].row_stride for axis, at in enumerate(output)), sample * a.walk.row_sample)
