"""Dimensions, and settings that have an entry for each spatial one."""

from collections.abc import Sequence
from typing import Any

from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Op
from stridewise.layout.symbolic import must

Ints = int | Sequence[int]


def wrap(dim: int, ndim: int) -> int:
    """A dimension counted from the front. As in torch, a 0-D tensor accepts 0 and -1."""
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise DimensionError(f"dimension {dim} is out of range for a {ndim}-D tensor")
    return dim % max(ndim, 1)


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """For a check, as `must` is."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(must((a == 1) | (a == b)) for a, b in pairs)


def spatial_rank(name: str, shape: Sequence[int]) -> int:
    if not 3 <= len(shape) <= 5:
        raise ShapeError(f"{name}: expected two sizes and then 1 to 3 spatial ones, but got {list(shape)}")
    return len(shape) - 2


def per_axis(name: str, argument: str, setting: Any, rank: int) -> tuple[Any, ...]:
    """One entry for each of `rank` dimensions, where one may stand for all."""
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,)
    if len(values) not in (1, rank):
        raise ShapeError(f"{name}: {argument} must be one integer or {rank}, but got {list(values)}")
    return values * rank if len(values) == 1 else values


def add_batched(g: Graph, op: Op, rank: int, *operands: Value) -> Sequence[Value]:
    """Add an operator on `rank` spatial dimensions, whose operands may lack the batch dimension."""
    if operands[0].ndim != rank + 1:
        return g.add(op, *operands)
    return [g.reshape(y, y.shape[1:]) for y in g.add(op, *(g.reshape(x, (1, *x.shape)) for x in operands))]
