"""What the weight-gradient engines share: a product that sums over pixels, and its partial results.

dw[output, tap, input] = sum over pixels of dy[pixel, output] * x[pixel + tap, input]. The pixels are cut into splits,
each with a private result, and those are added in order. So the result does not depend on which thread did what.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise import layout
from stridewise.codegen import Index, Kernel, Pointer, Target, Value
from stridewise.engines.arrays import Array, ceil_div
from stridewise.engines.cpu.builder import Builder, candidate
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill
from stridewise.engines.cpu.elementwise.reduce import add_reduce
from stridewise.engines.cpu.product.form import Form, Sweep
from stridewise.engines.cpu.product.microkernel import Arithmetic, Tile, tile_cycles
from stridewise.engines.protocol import Candidate, Declined, Problem
from stridewise.ir.ops import ConvWgrad, Pointwise
from stridewise.ir.types import FLOATS
from stridewise.layout import Layout
from stridewise.layout.symbolic import has_elements, pinned, same

STRIP = 16  # outputs that lie together in packed dy
UNROLL = 4  # packed operands are filled up with zeros to a multiple of so many pixels


def gradient_form(problem: Problem) -> Form:
    """The convolution whose weight gradient this is."""
    op, x, dy = problem.anchor, problem.inputs[0].shape, problem.inputs[1].shape
    assert isinstance(op, ConvWgrad)
    axes = zip(dy[2:], x[2:], op.taps, op.stride, op.padding, op.dilation, strict=True)
    sweeps = tuple(Sweep(size, extent, taps, -pad, step, gap) for size, extent, taps, step, (pad, _), gap in axes)
    return Form(x[0], op.groups, pinned(x[1]) // op.groups, pinned(dy[1]) // op.groups, [sweeps], 1, dy[2:])


def is_pointwise(sweeps: Sequence[Sweep]) -> bool:
    """Whether each pixel of dy pairs with the same pixel of x, and with no other."""
    return all(same((s.taps, s.outputs, s.origin, s.step), (1, s.extent, 0, 1)) for s in sweeps)


def require_floats(problem: Problem) -> None:
    if problem.inputs[0].dtype not in FLOATS:
        raise Declined("it needs floating-point tensors")
    if any(spec.layout.numel == 0 for spec in problem.inputs):
        raise Declined("an operand is empty")
    if problem.inputs[0].constant or problem.inputs[1].constant:
        raise Declined("an operand is a constant")


def gradient_candidate(
    problem: Problem, add_launches: Callable[..., None], knobs: dict[str, Any], **fields: Any
) -> Candidate:
    """`add_launches` may count on pixels: a sum over none is zero."""

    def add_sums(b: Builder, **knobs: Any) -> None:
        if has_elements((*b.inputs[0].shape, *b.inputs[1].shape)):
            add_launches(b, **knobs)
        else:
            add_fill(b, b.outputs[0], 0)

    return candidate(problem, add_sums, knobs, **fields)


@dataclass(frozen=True)
class Multiplier:
    """Multiplies a strip of dy, [depth][STRIP], by a panel of x, [depth][width], in tiles of at most `rows` outputs."""

    arithmetic: Arithmetic
    rows: int
    width: int

    @property
    def heights(self) -> list[int]:
        tiles = ceil_div(STRIP, self.rows)
        return [len(range(first, STRIP, tiles)) for first in range(tiles)]

    def cycles(self, target: Target) -> float:
        """For one pixel."""
        return sum(tile_cycles(rows, self.width // target.lanes(self.arithmetic.word)) for rows in self.heights)

    def multiply(
        self,
        k: Kernel,
        strip: Pointer,
        panel: Pointer,
        depth: Value,
        outputs: Index,
        finish: Callable[[Tile, Index], None],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """`finish(tile, first output)` for the tiles that cover `outputs`; `meanwhile()` every UNROLL pixels."""
        start = 0
        for rows, equal in itertools.groupby(self.heights):
            stop = start + rows * len(list(equal))
            with k.loop(start, k.min(stop, outputs), rows) as first:
                tile, words = Tile(k, self.arithmetic, rows, self.width), strip + first
                with k.loop(0, depth, UNROLL) as pixel:
                    meanwhile()
                    at = words + pixel * STRIP
                    tile.accumulate(lambda r, c: at + (c * STRIP + r), panel + pixel * self.width, self.width, UNROLL)  # noqa: B023
                finish(tile, first)
            start = stop


def store_tile(tile: Tile, destination: Pointer, stride: Index, add: bool = False) -> None:
    for row, offset in itertools.product(range(tile.rows), tile.offsets):
        at = destination + stride * row + offset
        at.store(tile[row, offset] + at.load(tile.lanes) if add else tile[row, offset])


def partial_results(b: Builder, splits: int, dense: Layout | None = None) -> Array:
    """Memory for `splits` consecutive results, `dense` or else channels last, whose sum becomes the step's."""
    (dw,) = b.outputs
    dense, wide = dense or layout.channels_last(dw.shape), dw.dtype.accumulator
    total = dw
    if dw.dtype is not wide or layout.canonical(dw.layout) != layout.canonical(dense):
        total = b.temp(dense, wide)
        b.defer(lambda: add_copy(b, total, dw))
    if splits == 1:
        return total
    parts = b.temp(layout.contiguous((splits, dense.numel)), wide)
    b.defer(lambda: add_reduce(b, "sum", Pointwise.copy(wide), [parts], [total.at(0, (1, dense.numel), (0, 1))]))
    return parts
