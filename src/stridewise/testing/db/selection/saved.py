"""Sizes from data and Fourier transforms, which only a saved model runs on our kernels."""

import importlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stridewise.saved.export.api import export
from stridewise.saved.loading import load
from stridewise.testing.db.entries import Samples
from stridewise.testing.opinfo import OpInfo, skip
from stridewise.testing.samples import Make, Sample, tensors_in

_NOT_OF_FILES = skip("a saved model gives contiguous arrays", check=("strides", "meta", "compiled", "engines"))


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], sample: Sample) -> None:
        super().__init__()
        self._function, self._sample = function, sample

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return tensors_in(self._sample.with_tensors(tensors)(self._function))


def _entry(name: str, function: Callable[..., Any], samples: Samples, **fields: Any) -> OpInfo:
    def saved(*args: Any, **kwargs: Any) -> list[Tensor]:
        sample = Sample(*args, **kwargs)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            export(_Call(function, sample), tuple(sample.tensors), path := Path(folder, "entry.stridewise"))
            results = load(path)(*(x.numpy() for x in sample.tensors))
        return [torch.tensor(y) for y in (results if isinstance(results, tuple) else [results])]

    dtypes = {"cpu": (torch.float32, torch.float64)}
    return OpInfo(
        name, saved, function, samples=samples, dtypes=dtypes, skips=[_NOT_OF_FILES], differentiable=False, **fields
    )


def _repeating(make: Make) -> Iterator[Sample]:
    for shape in ((3, 19), (200,), (1,)):
        yield Sample(make(*shape, low=-2, high=2).round())


def _signals(make: Make) -> Iterator[Sample]:
    for length in (64, 100, 37):  # a power of two, mixed radices, and a prime
        yield Sample(make(3, length))


def _spectrogram(x: Tensor) -> Tensor:
    window = torch.ones(16, dtype=x.dtype)
    return torch.view_as_real(torch.stft(x, 16, 4, window=window, return_complex=True))


def _boxes(make: Make, count: int) -> Tensor:
    corners = make(count, 2, low=0, high=8)
    return torch.cat([corners, corners + make(count, 2, low=1, high=6)], 1)


def _suppression(make: Make) -> Iterator[Sample]:
    for count in (1, 70):
        yield Sample(_boxes(make, count), make(count), 0.4)


def _regions(make: Make) -> Iterator[Sample]:
    boxes = _boxes(make, 5)
    for aligned in (False, True):
        yield Sample(make(1, 19, 9, 11), torch.cat([0 * boxes[:, :1], boxes], 1), (3, 2), 0.8, 2 * aligned, aligned)


def _of_torchvision(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module("torchvision.ops"), name)(*args)


ENTRIES = [
    _entry("nonzero", torch.nonzero, _repeating),
    _entry("masked_select", lambda x: x.masked_select(x > 0), _repeating),
    _entry("unique", lambda x: x.unique(return_inverse=True, return_counts=True), _repeating),
    _entry("unique_consecutive", lambda x: x.unique_consecutive(return_counts=True), _repeating),
    # Where a transform puts NaN for an infinity depends on its factors.
    _entry("fft", lambda x: torch.view_as_real(torch.fft.fft(x)), _signals, finite=(0,)),
    _entry("irfft", lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2, x.shape[-1]), _signals, finite=(0,)),
    _entry("stft", _spectrogram, _signals, finite=(0,)),
]
if importlib.util.find_spec("torchvision"):
    ENTRIES += [
        _entry("nms", _of_torchvision("nms"), _suppression),
        _entry("roi_align", _of_torchvision("roi_align"), _regions, finite=(1,)),
    ]
