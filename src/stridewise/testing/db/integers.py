"""Division, remainders and bitwise operators on integers."""

import operator
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from stridewise.testing.db.entries import LEFT_TO_ATEN, backend
from stridewise.testing.samples import Make, Sample

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_entry = partial(backend, dtypes=_INTEGERS, differentiable=False, skips=[LEFT_TO_ATEN])


def _edges(make: Make) -> Tensor:
    """None is zero, or the least number, on which eager's division by -1 would trap."""
    most = torch.iinfo(make.dtype).max
    return make.tensor([1, -1, 2, 3, -3, 7, -8, 31, 32, 63, 64, 65, most - 1, most, -most], torch.int64).to(make.dtype)


def _pairs(make: Make, first: bool = True) -> Iterator[Sample]:
    """With `first`, a number may be the first operand."""
    if make.dtype is torch.bool:
        yield from (Sample(make(3, 19), make(19)), Sample(make(3, 19), True))
        return
    yield Sample(_edges(make)[:, None], _edges(make))
    yield Sample(make(2, 5, 3, 7), make(5, 1, 1, low=1))
    yield Sample(make(3, 67), make(3, 67, low=1, dtype=torch.uint8))
    yield Sample(make(3, 19), make.tensor(259, torch.int64))
    yield Sample(make(0, 3), make(3) * 0)
    yield from (Sample(_edges(make), number) for number in (3, -1, -4, 8))
    if first:
        yield Sample(100, _edges(make))


def _by_zero(make: Make) -> list[Sample]:
    return [Sample(make(3), make.tensor([2, 0, 1])), Sample(make(3), 0)]


def _shifts(x: Tensor, bits: Tensor | int) -> list[Tensor]:
    return [operator.lshift(x, bits), operator.rshift(x, bits)]


_tensor_first = partial(_pairs, first=False)
_DIVISIONS: dict[str, Callable[..., Tensor]] = {
    "floor_divide": torch.floor_divide,
    "fmod": torch.fmod,
    "div.trunc": partial(torch.div, rounding_mode="trunc"),
    "div.floor": partial(torch.div, rounding_mode="floor"),
}

ENTRIES = [
    *(_entry(f"{name}.integers", divide, _tensor_first, error_inputs=_by_zero) for name, divide in _DIVISIONS.items()),
    _entry("remainder.integers", torch.remainder, _pairs, error_inputs=_by_zero),
    *(
        _entry(f"bitwise_{how}", getattr(torch, f"bitwise_{how}"), _pairs, dtypes=(*_INTEGERS, torch.bool))
        for how in ("and", "or", "xor")
    ),
    _entry("bitwise_not", torch.bitwise_not, lambda make: [Sample(make(3, 19))], dtypes=(*_INTEGERS, torch.bool)),
    *(_entry(name, getattr(torch, name), _pairs) for name in ("bitwise_left_shift", "bitwise_right_shift")),
    _entry("shifts", _shifts, _tensor_first),
]
