"""Plain sums for the pixels that Winograd's method has spoilt, within the item that finds them.

The weights are read where they lie, a tap and a run of channels at a time, so no second packing of them is kept.
A tap in the padding adds nothing, even if its weight is not finite.
"""

import itertools
import math
from typing import NamedTuple

from stridewise.codegen import F32, I64, U8, Address, Index, Int, Kernel, Pointer, Value
from stridewise.engines.cpu.elementwise.epilogue import Epilogue, Matrices
from stridewise.engines.cpu.winograd.tiles import SPAN, Scheme, Tiles, locate, pixel, result_row


class Arguments(NamedTuple):
    w: Address
    panel_stride: Int  # from one output to the one a tile's width on
    output_stride: Int
    input_stride: Int
    tap_strides: tuple[Int, ...]
    start: Int  # of the list in scratch, in bytes


def entry_words(scheme: Scheme) -> int:
    """A pixel in the list is a pointer to its input under the present tap, then its sample and its coordinates."""
    return 2 + len(scheme.axes)


class Pixels:
    """A list of output pixels, empty at first."""

    def __init__(self, k: Kernel, tiles: Tiles, a: Arguments, scheme: Scheme) -> None:
        self._k, self._tiles, self._a, self._scheme, self._count = k, tiles, a, scheme, k.var(0)

    def _entry(self, index: Index) -> Pointer:
        return (self._k.scratch(U8) + self._a.start).cast(I64) + index * entry_words(self._scheme)

    def _place(self, index: Index) -> tuple[Value, list[Value]]:
        sample, *output = ((self._entry(index) + word).load() for word in range(1, entry_words(self._scheme)))
        return sample, output

    def add(self, tile: Index, chosen: Value) -> None:
        """Those outputs of a tile whose bits are set, if they lie within the result."""
        k, scheme, axes = self._k, self._scheme, self._tiles.walk.axes
        with k.when(chosen.ne(0)):
            sample, corner = locate(k, self._tiles, scheme, tile)
            with k.loop(scheme.tile_outputs) as index:
                at, wanted = k.unravel(index, scheme.outputs[1:]), (chosen >> index & 1).ne(0)
                output = [first + offset * axis.gap for first, offset, axis in zip(corner, at, axes, strict=True)]
                for position, axis in zip(output, axes, strict=True):
                    wanted &= position < axis.outputs
                with k.when(wanted):
                    for word, value in enumerate(k.unify(sample, *output), 1):
                        (self._entry(self._count.value) + word).store(value)
                    self._count.value += 1

    def multiply(self, sums: Pointer, column: Value, columns: Value) -> None:
        """sums[pixel, c] = the convolution at channel `column` + c."""
        k, scheme, a, count = self._k, self._scheme, self._a, self._count.value
        taps, lanes, panel = [axis.taps for axis in scheme.axes], k.target.lanes(F32), k.stack(F32, SPAN * scheme.width)
        with k.when(count > 0):
            with k.loop(0, count * scheme.columns, lanes) as start:
                (sums + start).store(k.constant(0, F32, lanes))
            with k.loop(math.prod(taps)) as tap:
                at = k.unravel(tap, taps[1:])
                with k.loop(count) as index:
                    self._entry(index).store_pointer(pixel(k, self._tiles, scheme, *self._place(index), at))
                w = a.w.cast(scheme.element) + sum(i * stride for i, stride in zip(at, a.tap_strides, strict=True))
                with k.loop(0, columns, scheme.width) as left, k.loop(0, self._tiles.channels, SPAN) as first:
                    depth = k.min(SPAN, self._tiles.channels - first)
                    with k.loop(0, scheme.width, lanes) as lane:
                        outputs = [column + k.min(left + lane + i, columns - 1) for i in range(lanes)]
                        places = (k.unravel(output, [scheme.width]) for output in outputs)
                        start = w + first * a.input_stride
                        filters = [start + index * a.panel_stride + rest * a.output_stride for index, rest in places]
                        with k.loop(depth) as c:
                            weights = k.vector([(each + c * a.input_stride).load() for each in filters])
                            (panel + c * scheme.width + lane).store(weights)
                    with k.loop(0, count, scheme.rows) as top:
                        self._accumulate(sums + left, top, panel, first, depth)

    def _accumulate(self, sums: Pointer, top: Value, panel: Pointer, first: Value, depth: Value) -> None:
        """Add one panel's products to the sums of the pixels from `top` that fill the registers."""
        k, scheme, count = self._k, self._scheme, self._count.value
        lanes = k.target.lanes(F32)
        rows, offsets = range(scheme.rows), range(0, scheme.width, lanes)
        pixels = [self._entry(k.min(top + r, count - 1)).load_pointer(scheme.element) for r in rows]
        tile = {place: k.var(k.constant(0, F32, lanes)) for place in itertools.product(rows, offsets)}
        with k.loop(depth) as c:
            weights = {v: (panel + c * scheme.width + v).load(lanes) for v in offsets}
            for r in rows:
                value = (pixels[r] + first + c).broadcast(lanes)
                for v in offsets:
                    tile[r, v].value = k.fma(value, weights[v], tile[r, v].value)
        for r in rows:
            with k.when((top + r < count) & pixels[r].address.ne(self._tiles.zeros.address)):
                for v in offsets:
                    total = sums + (top + r) * scheme.columns + v
                    total.store(total.load(lanes) + tile[r, v].value)

    def finish(self, sums: Pointer, epilogue: Epilogue, matrices: Matrices, column: Value, columns: int) -> None:
        """Put the sums through the epilogue, over what the transform gave."""
        k, lanes = self._k, min(self._k.target.lanes(F32), columns)
        with k.loop(self._count.value) as index:
            row = result_row(self._tiles, *self._place(index))
            with k.loop(0, columns, lanes) as start:
                offset = k.min(start, columns - lanes)
                value = (sums + index * self._scheme.columns + offset).load(lanes)
                epilogue.at(k, matrices, column + offset, lanes)(value, row)
