"""Views, and the operators that copy, fill or join, under the compile backend."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stridewise.testing.db.entries import backend, read
from stridewise.testing.native import Native
from stridewise.testing.opinfo import FLOATS, OpInfo, skip
from stridewise.testing.samples import Make, Sample

aten = torch.ops.aten
_SHAPE = (2, 6, 1, 7)


def _calls(calls: tuple[tuple[Any, ...], ...], make: Make) -> list[Sample]:
    return [Sample(make(*_SHAPE), *arguments) for arguments in calls]


def _cat(make: Make) -> Iterator[Sample]:
    yield Sample([make(2, 16, 3, 5), make(2, 3, 3, 5), make(2, 1, 3, 5)], 1)
    yield Sample([make(2, 3, 4), make(2, 3, 19)], -1)
    yield Sample([make(2, 3, 1, 1), make(1, 3, 1, 1)])
    yield Sample([make(2, 0, 4), make(0), make(2, 3, 4)], 1)
    yield Sample([make(2, 3), make(2, 4, dtype=torch.float32)], 1)
    yield Sample([make(2, 3, 4, 5)], 2)


def _stack(make: Make) -> Iterator[Sample]:
    for shape, dim in (((2, 3, 4), 1), ((2, 3, 4, 5), -1), ((), 0)):
        yield Sample([make(*shape) for _ in range(3)], dim)


def _conversions(make: Make) -> Iterator[Sample]:
    for dtype in (*FLOATS, torch.int32, torch.int64, torch.bool):
        yield Sample(make(*_SHAPE) * 3, dtype)


def _formats(make: Make) -> Iterator[Sample]:
    for memory_format in (torch.preserve_format, torch.contiguous_format, torch.channels_last):
        yield Sample(make(2, 19, 5, 7), memory_format=memory_format)


def _fills(x: Tensor) -> list[Tensor]:
    return [
        torch.zeros_like(x),
        torch.ones_like(x),
        torch.full_like(x, 2.5),
        torch.fill(x, -3),
        x + x.new_full((7,), 1.5) * x.new_ones(6, 1, 1),
    ]


def _writes(x: Tensor, part: Tensor) -> list[Tensor]:
    return [x.slice_scatter(part, 1, 2, 5), x.select_scatter(part[:, 0], 1, -2)]


VIEWS: dict[str, tuple[Callable[..., Any], tuple[tuple[Any, ...], ...]]] = {
    "reshape": (torch.reshape, (((2, -1),), ((2, 3, 2, 7),), ((7, 12),), ((-1,),))),
    "permute": (torch.permute, (((0, 2, 3, 1),), ((-1, 0, 1, 2),))),
    "transpose": (torch.transpose, ((1, 3), (0, -2), (1, 1))),
    "t": (lambda x: x[0, :, 0].t(), ((),)),
    "expand": (Tensor.expand, (((2, 6, 5, 7),), ((3, -1, -1, 1, -1),))),
    "unsqueeze": (torch.unsqueeze, ((0,), (2,), (-1,))),
    "squeeze": (torch.squeeze, ((), (2,), (1,), ((0, 2),))),
    "slice": (aten.slice.Tensor, ((1, 1, 4), (3, -5, None, 2), (1, 4, 2), (0, 0, 99))),
    "select": (torch.select, ((1, 4), (-1, -2))),
    "split": (torch.split, ((4, 1), ([1, 0, 6], -1))),
    "unbind": (torch.unbind, ((), (2,))),
    "alias": (lambda x: aten.alias(x) + x.detach(), ((),)),
}
_AS_STRIDED = read(torch.as_strided)

ENTRIES = [
    *(backend(name, read(view), partial(_calls, calls)) for name, (view, calls) in VIEWS.items()),
    OpInfo(
        "as_strided",
        Native(_AS_STRIDED, captured=True, aten_backward=True),  # overlapping windows need a scatter
        _AS_STRIDED,
        samples=partial(_calls, (((4, 5), (7, 2)), ((3, 3), (1, 1), 5), ((12, 7), (1, 12)))),
    ),
    backend("cat", torch.cat, _cat, dtypes=(*FLOATS, torch.int64, torch.bool)),
    backend("stack", torch.stack, _stack),
    backend("repeat", Tensor.repeat, partial(_calls, (((1, 2, 3, 1),), ((2, 1, 1, 1, 2),)))),
    backend("roll", torch.roll, partial(_calls, ((3,), (-2, 1), ((1, 9), (0, 3))))),
    backend("clone", torch.clone, _formats),
    backend("to", lambda x, dtype: x.to(dtype, copy=True), _conversions, finite=(0,)),
    backend("copy", lambda x, y: x.clone().copy_(y), lambda make: [Sample(make(*_SHAPE), make(6, 1, 1))]),
    backend("scatter.slices", _writes, lambda make: [Sample(make(*_SHAPE), make(2, 3, 1, 7))]),
    backend("fill", _fills, partial(_calls, ((),))),
    backend(
        "mul.scalar_tensor",
        lambda x: x * torch.tensor(2.0),
        partial(_calls, ((),)),
        skips=[skip("ATen takes a CPU scalar as an argument of its kernel, and we would copy it", device="cuda")],
    ),
]
