"""cat and constant padding, as copies into slices."""

from collections.abc import Sequence

from stridewise.engines.arrays import Array
from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.cpu.elementwise.pointwise import add_copy, add_fill
from stridewise.engines.registry import register
from stridewise.ir.ops import Cat, Pad, Slice


def add_pad(b: Builder, source: Array, destination: Array, before: Sequence[int], number: float) -> None:
    """Put `source` into `destination`, `before` elements in along each dimension, and `number` all round it."""
    for dim, (start, count) in enumerate(zip(before, source.shape, strict=True)):
        after = destination.shape[dim] - start - count
        add_fill(b, destination.viewed(Slice(dim, 0, start)), number)
        add_fill(b, destination.viewed(Slice(dim, start + count, after)), number)
        destination = destination.viewed(Slice(dim, start, count))
    add_copy(b, source, destination)


@register
class Movement(CpuEngine):
    name = "cpu.copy"
    ops = (Cat, Pad)

    def add_launches(self, b: Builder) -> None:
        op, (result,) = b.problem.op, b.outputs
        if isinstance(op, Pad):
            add_pad(b, b.inputs[0], result, [before for before, _ in op.padding], op.value)
            return
        assert isinstance(op, Cat)
        start = 0
        for part in b.inputs:
            add_copy(b, part, result.viewed(Slice(op.dim, start, part.shape[op.dim])))
            start += part.shape[op.dim]
