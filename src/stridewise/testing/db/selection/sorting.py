"""Sorting."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stridewise.testing.db.entries import LEFT_TO_ATEN, backend
from stridewise.testing.opinfo import FLOATS
from stridewise.testing.samples import Make, Sample

_NUMBERS = (*FLOATS, torch.int64, torch.int8)


def _sort(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 19), stable=True)
    yield Sample(make(2, 130, 3), dim=1, descending=True, stable=True)
    yield Sample(make(), 0)
    yield Sample(make(4, 0))


def _topk(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 100), 5)
    yield Sample(make(2, 19, 3), 19, 1, largest=False)
    yield Sample(make(), 1)
    yield Sample(make(4, 3), 0)


def greatest(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Eager leaves it open which of equal elements it takes."""
    return x.topk(*args, **kwargs).values


_FIELDS: dict[str, Any] = {"skips": [LEFT_TO_ATEN], "differentiable": False}
ENTRIES = [
    backend("sort", torch.sort, _sort, dtypes=(*_NUMBERS, torch.bool), **_FIELDS),
    backend("argsort", torch.argsort, _sort, dtypes=_NUMBERS, **_FIELDS),
    backend("topk", greatest, _topk, dtypes=_NUMBERS, error_inputs=lambda make: [Sample(make(3), 4)], **_FIELDS),
]
