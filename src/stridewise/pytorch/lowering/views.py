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
from stridewise.layout import Layout
from stridewise.pytorch.lowering.table import Lowering, lowers, rule_of


@lowers("alias", "detach", "lift_fresh", view=True)
def _alias(g: Lowering, x: Value) -> Value:
    return x


@lowers("view", "_unsafe_view", "reshape", view=True)
def _view(g: Lowering, x: Value, shape: Sequence[int]) -> Value:
    return g.reshape(x, layout.view(layout.contiguous(x.shape), shape).shape)


@lowers("permute", view=True)
def _permute(g: Lowering, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, [wrap(dim, x.ndim) for dim in dims])


@lowers("transpose.int", "t", view=True)
def _transpose(g: Lowering, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {wrap(first, x.ndim): wrap(second, x.ndim), wrap(second, x.ndim): wrap(first, x.ndim)}
    return g.permute(x, [swapped.get(dim, dim) for dim in range(x.ndim)])


@lowers("expand", view=True)
def _expand(g: Lowering, x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    return g.expand(x, layout.expand(layout.contiguous(x.shape), shape).shape)


@lowers("unsqueeze", view=True)
def _unsqueeze(g: Lowering, x: Value, dim: int) -> Value:
    dim = wrap(dim, x.ndim + 1)
    return g.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@lowers("squeeze", "squeeze.dim", "squeeze.dims", view=True)
def _squeeze(g: Lowering, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    dims = range(x.ndim) if dim is None else [wrap(d, x.ndim) for d in ([dim] if isinstance(dim, int) else dim)]
    return g.reshape(x, [size for d, size in enumerate(x.shape) if size != 1 or d not in dims])


@lowers("slice.Tensor", view=True)
def _slice(
    g: Lowering, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    dim = wrap(dim, x.ndim)
    taken = range(x.shape[dim])[start:end:step]
    return g.slice(x, dim, taken.start if taken else 0, len(taken), step if len(taken) > 1 else 1)


@lowers("select.int", view=True)
def _select(g: Lowering, x: Value, dim: int, index: int) -> Value:
    dim = wrap(dim, x.ndim)
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise DimensionError(f"select: index {index} is out of range for dimension {dim} of {list(x.shape)}")
    return g.reshape(g.slice(x, dim, index % x.shape[dim], 1), x.shape[:dim] + x.shape[dim + 1 :])


@lowers("split.Tensor", "split_with_sizes", view=True)
def _split(g: Lowering, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    dim = wrap(dim, x.ndim)
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes or 1)] or [0]
    if sum(sizes) != x.shape[dim]:
        raise ShapeError(f"split: sizes {list(sizes)} do not add up to dimension {dim} of {list(x.shape)}")
    return [g.slice(x, dim, stop - size, size) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


@lowers("unbind.int", view=True)
def _unbind(g: Lowering, x: Value, dim: int = 0) -> list[Value]:
    return [_select(g, x, dim, index) for index in range(x.shape[wrap(dim, x.ndim)])]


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
    if not storage_offset and layout.canonical(result) == layout.canonical(source):
        return x
    return g.apply(AsStrided(source, result, storage_offset or 0), x)


def _pins_memory(node: Node) -> str | None:
    return "it pins memory" if node.kwargs.get("pin_memory") else None


@lowers("clone", "_to_copy", "lift_fresh_copy", unless=_pins_memory)
def _clone(g: Lowering, x: Value, **_: Any) -> Value:
    """Only a region's outputs have a layout and memory of their own, so a copy within it is free."""
    return g.cast(x, g.dtype)


@lowers("copy")
def _copy(g: Lowering, destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return g.expand(g.cast(source, destination.dtype), destination.shape)


@lowers("full_like", "fill.Scalar", unless=_pins_memory)
def _full_like(g: Lowering, x: Value, number: float, **_: Any) -> Value:
    return g.full(x.shape, number, g.dtype)


lowers("zeros_like", unless=_pins_memory)(lambda g, x, **_: _full_like(g, x, 0))
lowers("ones_like", unless=_pins_memory)(lambda g, x, **_: _full_like(g, x, 1))
lowers("scalar_tensor", unless=_pins_memory)(lambda g, number, **_: g.literal(number, g.dtype))


@lowers("cat")
def _cat(g: Lowering, tensors: Sequence[Value], dim: int = 0) -> Value:
    # ATen ignores 1-D empty tensors, whatever the others' rank.
    parts = [g.cast(x, g.dtype) for x in [x for x in tensors if x.shape != (0,)] or tensors]
    return parts[0] if len(parts) == 1 else g.apply(Cat(wrap(dim, parts[0].ndim)), *parts)


@lowers("stack")
def _stack(g: Lowering, tensors: Sequence[Value], dim: int = 0) -> Value:
    return _cat(g, [_unsqueeze(g, x, dim) for x in tensors], dim)
