"""Fourier transforms of powers of two, by Stockham's passes between two buffers, with a row in each lane."""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import Address, Int, Kernel, Pointer, Type, Value
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.registry import register
from stridewise.ir.ops.fourier import Fft
from stridewise.layout.symbolic import typical

_LONGEST_IN_LANES = 1 << 13  # the buffers of longer rows would leave the cache


class Strided(NamedTuple):
    start: Address
    strides: tuple[Int, ...]


class FftArguments(NamedTuple):
    arrays: tuple[Strided, ...]  # the two parts, the two tables, and the two parts of the result
    rows: Int
    length: Int


@dataclass(frozen=True)
class Stockham:
    """An item is `lanes` rows; past the last, that one is repeated. A point in a buffer is two vectors."""

    element: Type
    lanes: int

    def emit(self, k: Kernel) -> None:
        a, lanes = k.read(FftArguments), self.lanes
        real, imaginary, cosines, sines, *results = a.arrays
        rows = [k.min(k.item * lanes + lane, a.rows - 1) for lane in range(lanes)]

        def place(array: Strided, *position: Value) -> Pointer:
            return array.start.cast(self.element) + sum(
                at * step for at, step in zip(position, array.strides, strict=True)
            )

        def point(index: Value, part: int) -> Pointer:
            return k.scratch(self.element) + (2 * index + part) * lanes

        with k.loop(a.length) as n:
            for part, array in enumerate((real, imaginary)):
                point(n, part).store(k.vector([place(array, row, n).load() for row in rows]))
        source, half, step = k.var(0), k.var(a.length >> 1), k.var(1)
        with k.forever() as leave_if:
            leave_if(half.value.eq(0))
            x, y, s = source.value, a.length - source.value, step.value
            with k.loop(half.value) as p:
                cos, sin = (place(table, p * s).broadcast(lanes) for table in (cosines, sines))
                with k.loop(s) as q:
                    low = [point(x + q + s * p, part).load(lanes) for part in range(2)]
                    high = [point(x + q + s * (p + half.value), part).load(lanes) for part in range(2)]
                    u, v = low[0] - high[0], low[1] - high[1]
                    for part, turned in enumerate((u * cos - v * sin, u * sin + v * cos)):
                        point(y + q + s * 2 * p, part).store(low[part] + high[part])
                        point(y + q + s * (2 * p + 1), part).store(turned)
            source.value, half.value, step.value = y, half.value >> 1, s * 2
        with k.loop(a.length) as n:
            for part, array in enumerate(results):
                vector = point(source.value + n, part).load(lanes)
                for lane, row in enumerate(rows):
                    place(array, row, n).store(vector[lane])


@register
class FourierEngine(CpuEngine):
    name = "cpu.fft"
    ops = (Fft,)

    def add_launches(self, b: Builder) -> None:
        x = b.inputs[0]
        rows, length = x.shape
        lanes = b.target.lanes(x.type) if typical(rows) > 2 and typical(length) <= _LONGEST_IN_LANES else 1
        arrays = tuple(Strided(array.ref, array.strides) for array in b.inputs + b.outputs)
        scratch = 4 * length * lanes * x.dtype.size
        b.launch(Stockham(x.type, lanes), FftArguments(arrays, rows, length), ceil_div(rows, lanes), scratch)
