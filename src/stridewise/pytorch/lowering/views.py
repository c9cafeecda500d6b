"""Views, and the operators that copy, fill or join."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from stridewise import layout
from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.builders.axes import wrap
from stridewise.ir.graph import Value
from stridewise.ir.ops import AsStrided, Cat
from stridewise.layout import Layout, cat, is_overlapping, preserve, reshape, unsqueeze
from stridewise.layout.sizes import HUGE
from stridewise.layout.symbolic import Size, holds, known, must, select
from stridewise.pytorch.eager_layout.common import preserving
from stridewise.pytorch.eager_layout.deciding import deciding
from stridewise.pytorch.eager_layout.table import Call, requested, rule
from stridewise.pytorch.lowering.table import Lowering, lowers, pins_memory, rule_of


@lowers("alias", "detach", "lift_fresh", view=True)
def _alias(g: Lowering, x: Value) -> Value:
    return x


@rule("alias detach lift_fresh")
def _alias_strides(call: Call) -> Layout:
    return call[0].layout


@lowers("view", "_unsafe_view", "reshape", view=True)
def _view(g: Lowering, x: Value, shape: Sequence[int]) -> Value:
    return g.reshape(x, layout.view(layout.contiguous(x.shape), shape).shape)


@rule("view.default _unsafe_view _reshape_alias reshape")
def _view_strides(call: Call) -> Layout:
    # Capture turns `reshape` into `view` where FakeTensor's strides allow it, and eager's may not.
    return layout.reshape(call[0].layout, call.shape)


@lowers("permute", view=True)
def _permute(g: Lowering, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, [wrap(dim, x.ndim) for dim in dims])


@rule("permute")
def _permute_strides(call: Call) -> Layout:
    return layout.permute(call[0].layout, call[1])


@lowers("transpose.int", "t", view=True)
def _transpose(g: Lowering, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {wrap(first, x.ndim): wrap(second, x.ndim), wrap(second, x.ndim): wrap(first, x.ndim)}
    return g.permute(x, [swapped.get(dim, dim) for dim in range(x.ndim)])


@rule("transpose.int")
def _transpose_strides(call: Call) -> Layout:
    return layout.transpose(call[0].layout, call[1], call[2])


@rule("t")
def _t_strides(call: Call) -> Layout:
    return layout.transpose(call[0].layout, 0, -1)


@lowers("expand", view=True)
def _expand(g: Lowering, x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    return g.expand(x, layout.expand(layout.contiguous(x.shape), shape).shape)


@rule("expand")
def _expand_strides(call: Call) -> Layout:
    return layout.expand(call[0].layout, call.shape)


@lowers("unsqueeze", view=True)
def _unsqueeze(g: Lowering, x: Value, dim: int) -> Value:
    dim = wrap(dim, x.ndim + 1)
    return g.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@rule("unsqueeze")
def _unsqueeze_strides(call: Call) -> Layout:
    return layout.unsqueeze(call[0].layout, call[1])


@lowers("squeeze", "squeeze.dim", "squeeze.dims", view=True)
def _squeeze(g: Lowering, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    dims = range(x.ndim) if dim is None else [wrap(d, x.ndim) for d in ([dim] if isinstance(dim, int) else dim)]
    return g.reshape(x, [size for d, size in enumerate(x.shape) if d not in dims or size != 1])


@rule("squeeze")
def _squeeze_strides(call: Call) -> Layout:
    return layout.squeeze(call[0].layout, call["dim"])


def extent(size: Size, start: Size, end: Size, step: Size = 1) -> tuple[Size, Size]:
    """Where `[start:end:step]` starts in a dimension, and how many elements it takes."""
    start = None if type(start) is int and start <= -HUGE else start
    end = None if type(end) is int and end >= HUGE else end  # torch's way to leave it out
    line = layout.contiguous((size,))
    with deciding():  # as capture has done, so that sizes keep the plain spelling that it gave them
        start, end = (size if bound is not None and known(bound > size) else bound for bound in (start, end))
        (count,), (rest,) = layout.slice(line, 0, start, end, step).shape, layout.slice(line, 0, start).shape
    return 0 if known(count == 0) else size - rest, count


def position(name: str, shape: Sequence[Size], dim: int, index: Size) -> Size:
    """An index counted from the front."""
    if not (must(index >= -shape[dim]) and must(index < shape[dim])):
        raise DimensionError(f"{name}: index {index} is out of range for dimension {dim} of {list(shape)}")
    return select(index < 0, index + shape[dim], index)


@lowers("slice.Tensor", view=True)
def _slice(
    g: Lowering, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    dim = wrap(dim, x.ndim)
    first, count = extent(x.shape[dim], start, end, step)
    return g.slice(x, dim, first, count, 1 if known(count <= 1) else step)


@rule("slice.Tensor")
def _slice_strides(call: Call) -> Layout:
    return Layout(call.shape, layout.slice(call[0].layout, call["dim"] or 0, step=call["step"] or 1).strides)


@lowers("select.int", view=True)
def _select(g: Lowering, x: Value, dim: int, index: int) -> Value:
    dim = wrap(dim, x.ndim)
    return g.reshape(g.slice(x, dim, position("select", x.shape, dim, index), 1), x.shape[:dim] + x.shape[dim + 1 :])


@rule("select.int")
def _select_strides(call: Call) -> Layout:
    return layout.select(call[0].layout, call[1], call[2])


@lowers("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes", view=True)
def _split(g: Lowering, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    dim = wrap(dim, x.ndim)
    fits = True
    if not isinstance(sizes, Sequence):  # capture has fixed the number of parts
        whole = len(g.dtypes) - 1
        rest = x.shape[dim] - whole * sizes
        fits = must(rest <= sizes) and must(rest >= min(whole, 1))
        sizes = [*[sizes] * whole, rest]
    if not (fits and must(sum(sizes) == x.shape[dim])):
        raise ShapeError(f"split: sizes {list(sizes)} do not add up to dimension {dim} of {list(x.shape)}")
    return [g.slice(x, dim, stop - size, size) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split_strides(call: Call) -> list[Layout]:
    return [Layout(shape, call[0].layout.strides) for shape in call.shapes]


@lowers("unbind.int", view=True)
def _unbind(g: Lowering, x: Value, dim: int = 0) -> list[Value]:
    return [_select(g, x, dim, index) for index in range(x.shape[wrap(dim, x.ndim)])]


@rule("unbind.int")
def _unbind_strides(call: Call) -> Layout | list[Layout]:
    return layout.select(call[0].layout, call["dim"] or 0) if call.results else []


def _may_reach_outside(node: Node) -> str | None:
    """`as_strided` addresses a storage, and we know the whole of that only for a tensor that one of our rules made."""
    source = node.args[0]
    assert isinstance(source, Node)
    rule = rule_of(source) or (rule_of(source.all_input_nodes[0]) if source.name.startswith("getitem") else None)
    return None if rule and not rule.is_view else "it may address memory outside its input"


@lowers("as_strided", view=True, unless=_may_reach_outside)
def _as_strided(
    g: Lowering, x: Value, shape: Sequence[int], strides: Sequence[int], storage_offset: int | None = None
) -> Value:
    source, result = g.arguments[0].eager, Layout(shape, strides)
    if not storage_offset and layout.canonical(result).is_same(layout.canonical(source)):
        return x
    return g.apply(AsStrided(source, result, storage_offset or 0), x)


@rule("as_strided empty_strided new_empty_strided")
def _as_strided_strides(call: Call) -> Layout:
    return Layout(call.shape, call["stride"])


@lowers("clone", "_to_copy", "lift_fresh_copy", unless=pins_memory)
def _clone(g: Lowering, x: Value, **_: Any) -> Value:
    """Only a region's outputs have a layout and memory of their own, so a copy within it is free."""
    return g.cast(x, g.dtype)


lowers("prims::convert_element_type.default")(lambda g, x, dtype: g.cast(x, g.dtype))  # only symbolic sizes bring it
rule("prims::convert_element_type")(preserving)


@rule("clone _to_copy empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def _like_strides(call: Call) -> Layout:
    return requested(call[0].layout, call["memory_format"])


@lowers("copy")
def _copy(g: Lowering, destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return g.expand(g.cast(source, destination.dtype), destination.shape)


@rule("copy slice_scatter select_scatter diagonal_scatter as_strided_scatter")
def _destination_strides(call: Call) -> Layout:
    """These stand for writes in place, so even the gaps in the destination's strides survive."""
    layout = call[0].layout
    return preserve(layout) if is_overlapping(layout) else layout


@lowers("full_like", "fill.Scalar", unless=pins_memory)
def _full_like(g: Lowering, x: Value, number: float, **_: Any) -> Value:
    return g.full(x.shape, number, g.dtype)


rule("fill")(preserving)


lowers("zeros_like", unless=pins_memory)(lambda g, x, **_: _full_like(g, x, 0))
lowers("ones_like", unless=pins_memory)(lambda g, x, **_: _full_like(g, x, 1))
lowers("scalar_tensor", unless=pins_memory)(lambda g, number, **_: g.literal(number, g.dtype))


@lowers("cat")
def _cat(g: Lowering, tensors: Sequence[Value], dim: int = 0) -> Value:
    # ATen ignores 1-D empty tensors, whatever the others' rank.
    is_empty = holds if any(x.ndim > 1 for x in tensors) else known
    kept = [x for x in tensors if not (x.ndim == 1 and is_empty(x.numel == 0))]
    parts = [g.cast(x, g.dtype) for x in kept or tensors]
    return parts[0] if len(parts) == 1 else g.apply(Cat(wrap(dim, parts[0].ndim)), *parts)


@rule("cat")
def _cat_strides(call: Call) -> Layout:
    return cat([tensor.layout for tensor in call[0]], call["dim"] or 0)


@lowers("stack")
def _stack(g: Lowering, tensors: Sequence[Value], dim: int = 0) -> Value:
    return _cat(g, [_unsqueeze(g, x, dim) for x in tensors], dim)


@rule("stack")
def _stack_strides(call: Call) -> Layout:
    """Eager joins the inputs along a dimension that they have, and splits that in two. A last one is added first."""
    layouts, dim = [tensor.layout for tensor in call[0]], (call["dim"] or 0) % len(call.shape)
    if dim == layouts[0].ndim:
        return cat([unsqueeze(layout, dim) for layout in layouts], dim)
    return reshape(cat(layouts, dim), call.shape)
