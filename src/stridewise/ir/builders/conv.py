"""Convolutions and their gradients, in 1 to 3 dimensions. `name` is the operator as the user called it."""

from collections.abc import Sequence
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.builders.axes import Ints, per_axis, spatial_rank
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Conv, ConvDgrad, Convolution, ConvWgrad
from stridewise.ir.types import Shape
from stridewise.layout.symbolic import must, must_equal

# A dimension's entry is one amount for both sides, or (before, after). The names are "valid" and "same".
Padding = int | Sequence[Ints] | str


def named_padding(
    name: str, padding: str, weight: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[tuple[int, int]]:
    """(before, after) for each dimension. "same" puts an odd element after."""
    if padding == "valid":
        return [(0, 0)] * len(stride)
    if padding != "same" or list(stride) != [1] * len(stride):
        raise ShapeError(
            f"{name}: padding must be integers, 'valid', or 'same' at stride 1, not {padding!r} at {list(stride)}"
        )
    if len(weight) != len(stride) + 2:
        raise ShapeError(f"{name}: expected a {len(stride) + 2}-D weight, but got {list(weight)}")
    totals = [gap * (taps - 1) for gap, taps in zip(dilation, weight[2:], strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def geometry(
    name: str, x: Value, w: Value, *, stride: Ints = 1, padding: Padding = 0, dilation: Ints = 1, groups: int = 1
) -> Convolution:
    """The settings, checked and spelled out for each dimension. The operator checks that its operands fit them."""
    rank = spatial_rank(name, x.shape)
    if w.ndim != x.ndim:
        raise ShapeError(f"{name}: operands {list(x.shape)} and {list(w.shape)} must have the same rank")
    stride, dilation = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    if min(*stride, *dilation, groups) < 1:
        raise ShapeError(
            f"{name}: stride {list(stride)}, dilation {list(dilation)} and groups {groups} must be positive"
        )
    if isinstance(padding, str):
        padding = named_padding(name, padding, w.shape, stride, dilation)
    pairs = tuple(per_axis(name, "padding", sides, 2) for sides in per_axis(name, "padding", padding, rank))
    if not all(must(amount >= 0) for pair in pairs for amount in pair):
        raise ShapeError(f"{name}: padding {list(pairs)} must not be negative")
    return Convolution(stride, pairs, dilation, groups)


def conv(g: Graph, name: str, x: Value, w: Value, bias: Value | None = None, **settings: Any) -> Value:
    """`settings` are those of `geometry`."""
    form = geometry(name, x, w, **settings)
    return g.apply(Conv(form.stride, form.padding, form.dilation, form.groups), x, w, bias)


def conv_transpose(
    g: Graph, name: str, x: Value, w: Value, bias: Value | None = None, *, output_padding: Ints = 0, **settings: Any
) -> Value:
    """w is [inputs, outputs / groups, *taps]. Padding crops the result, and `output_padding` extends its far side."""
    form = geometry(name, x, w, **settings)
    extra = per_axis(name, "output_padding", output_padding, form.rank)
    if not all(
        must(n >= 0) and must(n < max(gaps)) for n, *gaps in zip(extra, form.stride, form.dilation, strict=True)
    ):
        raise ShapeError(f"{name}: output_padding {list(extra)} must be 0 or more, and less than stride or dilation")
    size = tuple(n + more for n, more in zip(_least_input(form, x, w), extra, strict=True))
    return g.apply(ConvDgrad(form.stride, form.padding, form.dilation, form.groups, size), x, w, bias)


def data_gradient(g: Graph, name: str, form: Convolution, dy: Value, w: Value, size: Shape | None = None) -> Value:
    """The gradient for an input of spatial `size`, by default the smallest that gives dy its shape."""
    size = _least_input(form, dy, w) if size is None else size
    _check_gradient(name, form, size, w.shape[2:], dy)
    return g.apply(ConvDgrad(form.stride, form.padding, form.dilation, form.groups, size), dy, w)


def weight_gradient(g: Graph, name: str, form: Convolution, x: Value, dy: Value, taps: Shape | None = None) -> Value:
    """The gradient for a weight of spatial size `taps`, which is needed where a stride leaves it open."""
    if taps is None:
        axes = zip(x.shape[2:], dy.shape[2:], form.stride, form.padding, form.dilation, strict=True)
        taps = tuple((size + sum(pad) - (n - 1) * step - 1) // gap + 1 for size, n, step, pad, gap in axes)
        smaller = form.output_size(x.shape[2:], tuple(count - 1 for count in taps))
        if any(count > 1 and a == b for count, a, b in zip(taps, smaller, dy.shape[2:], strict=True)):
            raise ShapeError(
                f"{name}: with stride {list(form.stride)}, filters of several sizes fit; give filter_shape"
            )
    _check_gradient(name, form, x.shape[2:], taps, dy)
    return g.apply(ConvWgrad(form.stride, form.padding, form.dilation, form.groups, taps), x, dy)


def _least_input(form: Convolution, y: Value, w: Value) -> Shape:
    axes = zip(y.shape[2:], w.shape[2:], form.stride, form.padding, form.dilation, strict=True)
    return tuple((n - 1) * step + gap * (taps - 1) + 1 - sum(pad) for n, taps, step, pad, gap in axes)


def _check_gradient(name: str, form: Convolution, size: Shape, taps: Shape, dy: Value) -> None:
    if not all(must(n >= 1) for n in (*size, *taps)) or not must_equal(form.output_size(size, taps), dy.shape[2:]):
        raise ShapeError(
            f"{name}: an input of size {list(size)} and a filter of size {list(taps)} give an output of size "
            f"{list(form.output_size(size, taps))}, but loss is {list(dy.shape)}"
        )
