"""Indexing by tensors, and the positions and masks that go with it."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.testing.db.entries import LEFT_TO_ATEN, backend
from stridewise.testing.opinfo import FLOATS
from stridewise.testing.samples import Make, Sample

_ANY = (*FLOATS, torch.int64, torch.bool)


def _below(make: Make, size: int, *shape: int, low: int = 0, dtype: torch.dtype = torch.int64) -> Tensor:
    return make(*shape, low=low, high=size, dtype=dtype)


def _embedding(make: Make) -> Iterator[Sample]:
    yield Sample(_below(make, 7, 3, 5), make(7, 35))
    yield Sample(_below(make, 4, 19, dtype=torch.int32), make(4, 3), padding_idx=1)
    yield Sample(_below(make, 4, 2, 9), make(4, 16), scale_grad_by_freq=True)
    yield Sample(_below(make, 4), make(4, 5))
    yield Sample(_below(make, 4, 0), make(4, 5))


def _embedding_errors(make: Make) -> list[Sample]:
    return [Sample(make.tensor([0, bad], torch.int64), make(7, 20)) for bad in (7, -1, 2**32 + 1)]


def _index_select(make: Make) -> Iterator[Sample]:
    for dim, size in enumerate((3, 5, 19)):
        yield Sample(make(3, 5, 19), dim, _below(make, size, 7))
    yield Sample(make(3, 4), -1, _below(make, 4, dtype=torch.int32))
    yield Sample(make(), 0, _below(make, 1, 1))


def _gather(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 5, 19), 1, _below(make, 5, 3, 7, 19))
    yield Sample(make(3, 5, 19), -1, _below(make, 19, 2, 4, 30))
    yield Sample(make(2, 6, 33), 1, _below(make, 6, 2, 4, 1).expand(2, 4, 33))
    yield Sample(make(), 0, _below(make, 1))


def _outside(make: Make, *shape: int) -> list[Sample]:
    return [Sample(make(3, 4), 1, torch.full(shape, bad, device=make.device)) for bad in (4, -1)]


def _indexed(x: Tensor, *indices: Tensor | None) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _index(make: Make) -> Iterator[Sample]:
    yield Sample(make(7, 35), _below(make, 7, 3, 5, low=-7))
    yield Sample(make(4, 9), None, _below(make, 9, 5, 6))
    yield Sample(make(2, 5, 6, 3), None, _below(make, 5, 4, 1), _below(make, 6, 7, low=-6, dtype=torch.int32))
    yield Sample(make(5, 3, 6, 2), _below(make, 5, 4), None, _below(make, 6, 4))
    yield Sample(make(5, 3), _below(make, 5, 0))


def _index_add(make: Make) -> Iterator[Sample]:
    yield Sample(make(5, 19), 0, _below(make, 5, 9), make(9, 19))
    yield Sample(
        make(2, 3, 4), -1, _below(make, 4, 6), make(2, 3, 6), alpha=-0.5 if make.dtype.is_floating_point else -2
    )


def _scatter_add(make: Make) -> Iterator[Sample]:
    yield Sample(make(5, 19), 0, _below(make, 5, 9, 19), make(9, 19))
    yield Sample(make(3, 4), 1, _below(make, 4, 2, 6), make(2, 6))


def _positions(x: Tensor) -> list[Tensor]:
    size = x.shape[-1]
    like: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    ramps = [torch.arange(size, **like), torch.arange(2, size + 2, device=x.device), torch.arange(size, 0, -1, **like)]
    fills = [torch.zeros(size, **like), torch.ones(1, size, **like), torch.full((size,), 2.5, **like)]
    return [x + y for y in (*ramps, torch.arange(-1, size / 4 - 1, 0.25, **like), *fills)]


def _truths(x: Tensor) -> list[Tensor]:
    return [f(*dims) for f in ((x > 1).any, (x < 1).all) for dims in ((), (1,), ((0, -1), True))]


def _calls(*calls: tuple[Any, ...]) -> Any:
    return lambda make: [Sample(make(3, 5, 19), *arguments) for arguments in calls]


ENTRIES = [
    backend("embedding", F.embedding, _embedding, weights=True, error_inputs=_embedding_errors, skips=[LEFT_TO_ATEN]),
    backend(
        "index_select",
        torch.index_select,
        _index_select,
        dtypes=_ANY,
        error_inputs=lambda m: _outside(m, 2),
        skips=[LEFT_TO_ATEN],
    ),
    backend(
        "gather",
        torch.gather,
        _gather,
        dtypes=_ANY,
        error_inputs=lambda make: _outside(make, 3, 2),
        skips=[LEFT_TO_ATEN],
    ),
    backend("index", _indexed, _index, dtypes=_ANY, skips=[LEFT_TO_ATEN]),
    backend("index_add", torch.index_add, _index_add, dtypes=(*FLOATS, torch.int32), skips=[LEFT_TO_ATEN]),
    backend("scatter_add", torch.scatter_add, _scatter_add, dtypes=_ANY, skips=[LEFT_TO_ATEN]),
    backend("flip", torch.flip, _calls(((1,),), ((0, -1),), ((),)), dtypes=_ANY, skips=[LEFT_TO_ATEN]),
    backend("tril", torch.tril, _calls((), (2,), (-9,)), dtypes=_ANY),
    backend("triu", torch.triu, _calls((), (-1,), (30,)), dtypes=_ANY),
    backend("cumsum", torch.cumsum, _calls((1,), (-1,)), dtypes=_ANY, skips=[LEFT_TO_ATEN]),
    backend("positions", _positions, _calls(())),
    backend("any_and_all", _truths, _calls(()), differentiable=False),
]
