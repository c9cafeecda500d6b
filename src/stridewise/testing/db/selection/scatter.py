"""Assigning at indices."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stridewise.testing.db.entries import LEFT_TO_ATEN, backend
from stridewise.testing.native import Native
from stridewise.testing.opinfo import FLOATS, OpInfo
from stridewise.testing.samples import Make, Sample

_NUMBERS = (*FLOATS, torch.int64, torch.int8)
_ANY = (*_NUMBERS, torch.bool)


def _below(make: Make, size: int, *shape: int, low: int = 0) -> Tensor:
    return make(*shape, low=low, high=size, dtype=torch.int64)


def _distinct(make: Make, size: int, *shape: int, dim: int = -1) -> Tensor:
    """Eager leaves it open which of two updates of one element counts."""
    full = [size if d == dim % len(shape) else n for d, n in enumerate(shape)]
    return make(*full, dtype=torch.float64).argsort(dim).narrow(dim, 0, shape[dim]).contiguous()


def _assigned(x: Tensor, values: Tensor, *indices: Tensor | None, accumulate: bool = False) -> Tensor:
    return torch.ops.aten.index_put.default(x, indices, values, accumulate)


def _index_put(make: Make) -> Iterator[Sample]:
    yield Sample(make(7, 19), make(3, 19), _distinct(make, 7, 3) - 7)
    yield Sample(make(2, 9, 5), make(2, 1, 3, 1), None, _distinct(make, 9, 6).view(2, 3))
    yield Sample(make(5, 3, 6, 2), make(4, 3, 2), _distinct(make, 5, 4), None, _below(make, 6, 4))
    yield Sample(make(2, 5, 6), make(1, 4, 3), None, _distinct(make, 5, 4)[:, None], _distinct(make, 6, 3))
    yield Sample(make(4, 9), make(), None, _below(make, 9, 12))
    yield Sample(make(4, 9), make(7, 9), _below(make, 4, 7), accumulate=True)
    yield Sample(make(5, 3), make(0, 3), _below(make, 5, 0))


def _masked(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 5, 19), make(), make(3, 5, 19, dtype=torch.bool))
    yield Sample(make(3, 5, 19), make(1, 19), None, make(5, dtype=torch.bool))
    yield Sample(make(3, 5, 19), make(19), make(3, 5, dtype=torch.bool), accumulate=True)


def _index_copy(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 9, 19), 1, _distinct(make, 9, 4), make(2, 4, 19))
    yield Sample(make(3, 4), -1, _distinct(make, 4, 4), make(3, 4))
    yield Sample(make(), 0, _below(make, 1, 1), make())


def _index_fill(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 9, 19), 1, _below(make, 9, 4, low=-9), 1)
    yield Sample(make(3, 4), -1, _below(make, 4), make())


def _scatter(make: Make) -> Iterator[Sample]:
    yield Sample(make(5, 19), 0, _distinct(make, 5, 3, 19, dim=0), make(3, 19))
    yield Sample(make(3, 4, 9), -1, _distinct(make, 9, 2, 3, 5), make(2, 3, 5))
    yield Sample(make(3, 9), 1, _below(make, 9, 3, 4), 1)
    yield Sample(make(), 0, _below(make, 1), make())
    yield Sample(make(3, 4), 1, _below(make, 4, 3, 0), make(3, 0))


def _scatter_with_reduce(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 9), 1, _distinct(make, 9, 2, 4), make(4, 5))
    for how in ("add", "multiply"):
        yield Sample(make(3, 9), 1, _below(make, 9, 2, 12), make(3, 13), reduce=how)
        yield Sample(make(5, 19), 0, _below(make, 5, 4, 19), 2, reduce=how)


def _scatter_reduce(make: Make) -> Iterator[Sample]:
    for how in ("sum", "prod", "mean", "amax", "amin"):
        yield Sample(make(3, 9), 1, _below(make, 9, 2, 12), make(2, 12), how)
        yield Sample(make(5, 19), 0, _below(make, 5, 6, 1).expand(6, 19), make(6, 19), how, include_self=False)


def _outside(make: Make, *shape: int) -> list[Sample]:
    source = make(3, 1)
    return [Sample(make(3, 4), 1, torch.full(shape, bad, device=make.device), source) for bad in (4, -1)]


def _entry(name: str, function: Callable[..., Any], samples: Any, **fields: Any) -> OpInfo:
    return backend(name, function, samples, skips=[LEFT_TO_ATEN], **{"dtypes": _ANY, **fields})


ENTRIES = [
    _entry("index_put", _assigned, _index_put),
    _entry("index_put.mask", _assigned, _masked, differentiable=False),
    _entry("index_copy", torch.index_copy, _index_copy, error_inputs=lambda make: _outside(make, 1)),
    OpInfo(
        "index_fill",
        Native(torch.index_fill, captured=True, aten_backward=True),
        torch.index_fill,
        samples=_index_fill,
        dtypes=_ANY,
        skips=[LEFT_TO_ATEN],
        constant=(3,),
    ),
    _entry("scatter", torch.scatter, _scatter, error_inputs=lambda make: _outside(make, 3, 1)),
    _entry("scatter.reduce", torch.scatter, _scatter_with_reduce, differentiable=False),
    _entry("scatter_reduce", torch.scatter_reduce, _scatter_reduce, dtypes=_NUMBERS),
]
