"""Pooling."""

from collections.abc import Sequence

from stridewise.ir.builders.axes import Ints, add_batched, per_axis
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Pool, Window


def windows(
    rank: int, taps: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1, ceil_mode: bool = False
) -> tuple[Window, ...]:
    """The axes of a `MaxPool` or an `AvgPool`. With no stride, or an empty one, the windows lie side by side."""
    stride = taps if stride in (None, [], ()) else stride
    settings = {"kernel_size": taps, "stride": stride, "padding": padding, "dilation": dilation}
    columns = [per_axis("pooling", argument, setting, rank) for argument, setting in settings.items()]
    return tuple(Window(n, step, pad, gap, ceil_mode) for n, step, pad, gap in zip(*columns, strict=True))


def pool(g: Graph, op: Pool, x: Value) -> Sequence[Value]:
    """The result, and the indices if `op` gives them. x may lack the batch dimension."""
    return add_batched(g, op, len(op.axes), x)
