"""Sampling on a grid, and antialiased resizing."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from stridewise.testing.db.entries import LEFT_TO_ATEN
from stridewise.testing.native import Native
from stridewise.testing.opinfo import OpInfo
from stridewise.testing.samples import Make, Sample


def _grid_sample(make: Make) -> Iterator[Sample]:
    settings = itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True))
    for mode, padding, corners in settings:
        grid = (make(2, 5, 7, 2, low=-3, high=3) * 8).round() / 8  # so that some lie on an edge, or between two pixels
        yield Sample(make(2, 3, 4, 9), grid, mode, padding, corners)
        if mode != "bicubic":
            yield Sample(make(1, 2, 3, 1, 5), make(1, 2, 3, 4, 3, low=-1.5, high=1.5), mode, padding, corners)
    yield Sample(make(0, 3, 4, 5), make(0, 2, 2, 2), align_corners=False)


def _antialiased(make: Make) -> Iterator[Sample]:
    for mode in ("bilinear", "bicubic"):
        yield Sample(make(2, 5, 23, 31), (7, 9), mode=mode)
        yield Sample(make(1, 3, 9, 14), (13, 5), mode=mode, align_corners=True)
        yield Sample(make(1, 2, 10, 11), scale_factor=(1.05, 0.7), mode=mode)
        yield Sample(make(1, 2, 6, 5), (1, 3), mode=mode, align_corners=True)


def _entry(name: str, function: Callable[..., Any], samples: Any, **fields: Any) -> OpInfo:
    ours, dtypes = Native(function, captured=True, aten_backward=True), (torch.float32, torch.float64)
    return OpInfo(name, ours, function, samples=samples, dtypes=dtypes, skips=[LEFT_TO_ATEN], **fields)


ENTRIES = [
    _entry("grid_sample", F.grid_sample, _grid_sample),
    _entry("interpolate.antialias", functools.partial(F.interpolate, antialias=True), _antialiased),
]
