"""Average, maximum and adaptive pools."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from stridewise.testing.db.entries import both
from stridewise.testing.samples import ErrorInput, Make, Sample

_SIZES = {1: (37,), 2: (9, 20), 3: (5, 6, 11)}


def _windows(rank: int, make: Make) -> Iterator[Sample]:
    size = _SIZES[rank]
    yield Sample(make(2, 19, *size), 2)
    yield Sample(make(2, 16, *size), 3, 2, 1)
    yield Sample(make(1, 3, *size), 3, 1, 1)
    yield Sample(make(2, 5, *size), (3, 1, 2)[:rank], (2, 3, 1)[:rank], (1, 0, 1)[:rank], ceil_mode=True)
    yield Sample(make(2, 4, *size), 2, 3, 1, ceil_mode=True)  # a last window that would start in the padding
    yield Sample(make(2, 4, *size), 4, 3, ceil_mode=True)
    yield Sample(make(2, 33, *size), size)
    yield Sample(make(2, 1, *size), 1)
    yield Sample(make(3, *size), 2)
    yield Sample(make(0, 3, *size), 2)


def _avg(rank: int, make: Make) -> Iterator[Sample]:
    yield from _windows(rank, make)
    x = make(2, 9, *_SIZES[rank])
    yield Sample(x, 3, 2, 1, count_include_pad=False)
    yield Sample(x, 4, 3, 2, ceil_mode=True, count_include_pad=False)
    yield Sample(make(1, 2, *[3000 if rank == 1 else 40 // (rank - 1)] * rank, low=0.7, high=0.8), 20)
    if rank > 1:
        yield Sample(x, 3, 2, 1, divisor_override=5)
        yield Sample(x, 2, ceil_mode=True, divisor_override=-3)


def _max(rank: int, make: Make) -> Iterator[Sample]:
    for position, sample in enumerate(_windows(rank, make)):
        yield Sample(*sample.args, **sample.kwargs, return_indices=position % 2 == 1)
    size = _SIZES[rank]
    yield Sample(make(2, 9, *size), 2, 1, 1, (3, 2, 1)[:rank], return_indices=True)
    yield Sample(make(2, 9, *size), 3, 2, 0, 2, ceil_mode=True)
    yield Sample(make(2, 17, *size).round(), 3, 2, 1, return_indices=True)  # ties: the first wins
    yield Sample(make(2, 3, *size, low=-9, high=-1), 3, 2, 1)  # padding is not zero
    yield Sample(make(1, 2, *size).fill_(-torch.inf), 3, 2, 1, return_indices=True)


def _adaptive(rank: int, make: Make) -> Iterator[Sample]:
    size = _SIZES[rank]
    yield Sample(make(2, 19, *size), 1)
    yield Sample(make(2, 16, *size), 3)
    yield Sample(make(1, 5, *size), (4, 7, 2)[:rank])
    yield Sample(make(2, 3, *[3] * rank), (7, 4, 5)[:rank])
    yield Sample(make(2, 4, *size), size)
    yield Sample(make(2, 8, *[8] * rank), 4)
    yield Sample(make(3, *size), 2)
    yield Sample(make(3, *size), 1)
    yield Sample(make(0, 3, *size), 2)
    yield Sample(make(1, 2, *[4000 if rank == 1 else 40 // (rank - 1)] * rank, low=0.7, high=0.8), 2)
    if rank > 1:
        yield Sample(make(2, 3, *size), (None, 3, None)[:rank])


def _adaptive_max(rank: int, make: Make) -> Iterator[Sample]:
    for position, sample in enumerate(_adaptive(rank, make)):
        yield Sample(*sample.args, return_indices=position % 2 == 0)
    yield Sample(make(2, 17, *_SIZES[rank]).round(), 3, return_indices=True)


def _any_errors(rank: int, make: Make) -> Iterator[Sample | ErrorInput]:
    x = make(2, 3, *_SIZES[rank])
    yield Sample(x[None], 2)
    yield Sample(x[0, 0], 2)
    yield Sample(x, -1)
    yield Sample(x, 1.5)
    yield Sample(x, (2,) * (rank + 1))
    yield Sample(x[..., :0], 2)
    yield ErrorInput(Sample(None, 2), TypeError)


def _window_errors(rank: int, kind: str, make: Make) -> Iterator[Sample | ErrorInput]:
    yield from _any_errors(rank, make)
    x = make(2, 3, *_SIZES[rank])
    yield Sample(x, 0)
    yield Sample(x, 50)
    yield Sample(x, 2, 0)
    yield Sample(x, 2, 2, 2)
    yield Sample(x, 2, 2, -1)
    yield Sample(x[:, :0], 2)
    if kind == "max":
        yield Sample(x, 2, dilation=0)
    elif rank > 1:
        yield Sample(x, 2, divisor_override=0)


def _max_pool(rank: int) -> Callable[..., Any]:
    """Where a window holds only -inf, some of eager's channels-last kernels give an index outside it: the CPU's in 3-D,
    and CUDA's, which starts from index 0. So the right indices are those of a contiguous input.
    """

    def reference(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        pool = getattr(F, f"max_pool{rank}d")
        results = pool(x, *args, **kwargs)
        if not isinstance(results, tuple):
            return results
        _, indices = pool(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)
        return results[0], torch.empty_like(results[1]).copy_(indices)

    return reference


ENTRIES = []
for _rank in _SIZES:
    for _name, _samples, _errors in (
        ("avg", _avg, partial(_window_errors, _rank, "avg")),
        ("max", _max, partial(_window_errors, _rank, "max")),
        ("adaptive_avg", _adaptive, partial(_any_errors, _rank)),
        ("adaptive_max", _adaptive_max, partial(_any_errors, _rank)),
    ):
        _ref = _max_pool(_rank) if _name == "max" else None
        ENTRIES += both(f"{_name}_pool{_rank}d", partial(_samples, _rank), ref=_ref, error_inputs=_errors)
