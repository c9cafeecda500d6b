"""Reductions, softmax, layer and batch norm, and matrix products, under the compile backend."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.testing.db.entries import LEFT_TO_ATEN, RUNNING, backend
from stridewise.testing.native import Native
from stridewise.testing.opinfo import FLOATS, HALVES, OpInfo, skip
from stridewise.testing.samples import Make, Sample

aten = torch.ops.aten
_NUMBERS = (*FLOATS, torch.int64, torch.int32, torch.uint8)
_ORDERED = {"cpu": (*_NUMBERS, torch.bool), "cuda": FLOATS}


def _whole(make: Make) -> Iterator[Sample]:
    for shape in ((2, 19, 5, 7), (1,), (), (5003,)):
        yield Sample(make(*shape))


def _over_dims(make: Make) -> Iterator[Sample]:
    x = make(2, 19, 5, 7)
    yield Sample(x, (2, 3), keepdim=True)
    yield Sample(x, (0, 2, 3))
    yield Sample(x, 1, keepdim=True)
    yield Sample(x, -1)
    yield Sample(make(3, 1, 4), 1)
    yield Sample(make(0, 3, 4), 2)
    yield Sample(make(2, 6000, low=0.7, high=0.8), 1)  # too long a sum for a half-precision accumulator


def _any_dims(make: Make) -> Iterator[Sample]:
    yield from _whole(make)
    yield from _over_dims(make)


def _extremes(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 19, 5, 7), 1, keepdim=True)
    yield from _whole(make)
    yield Sample(_with_ties(make(3, 37)), -1)
    yield Sample(_with_ties(make(2, 5003)), 1)
    yield Sample(make(), 0)
    yield Sample(make(0, 3), 1)
    if make.dtype is torch.int64:  # no float tells these apart
        yield from (Sample(make(3, 37) + far, 1) for far in (1 << 62, -1 << 62))


def _with_ties(x: Tensor) -> Tensor:
    return x.round() if x.is_floating_point() else x


def _products(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 4))
    yield Sample(make(2, 5, 19), 1, keepdim=True)
    yield Sample(make(3, 7), -1, dtype=torch.float64)
    yield Sample(make(3, 0), 1)
    yield Sample(make())
    if make.dtype not in HALVES:
        yield Sample(make(2, 3000, low=0.99, high=1.01) if make.dtype.is_floating_point else make(2, 3000), 1)


def _log_sum_exp(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 19, 5, 7), (1, 3), True)
    yield Sample(make(3, 1000) * 30, -1)
    yield Sample(make(3, 0), 1)
    yield Sample(make(), 0)


def _vector_norm(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 19, 5, 7), 2, (2, 3), True)
    yield Sample(make(3, 37))
    for order in (0, 1, 3, -1.5, torch.inf, -torch.inf):
        yield Sample(make(3, 19), order, 1)


def _norm(make: Make) -> Iterator[Sample]:
    for options in ({}, {"dtype": torch.float64}):
        yield Sample(make(3, 19), 2, **options)
        yield Sample(make(2, 19, 5), 2, [0, 2], True, **options)


def _totals(make: Make) -> Iterator[Sample]:
    yield from _any_dims(make)
    yield Sample(make(3, 0), 1)
    yield Sample(make(3, 17), 1, dtype=torch.float64)


def _spreads(make: Make) -> Iterator[Sample]:
    yield from _any_dims(make)
    if make.dtype not in HALVES:  # the entry `var.large_mean` has those
        yield Sample(make(3, 40) + 100, 1, correction=0)
    yield Sample(make(3, 4), 1, correction=2.5)


def _var_and_mean(x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> tuple[Tensor, Tensor]:
    return torch.var(x, dim, keepdim=keepdim, **options), torch.mean(x, dim, keepdim=keepdim)


def _softmax(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 19, 5, 7), 1)
    yield Sample(make(3, 1000) * 30, -1)
    yield Sample(make(4, 3, 1), 0)
    yield Sample(make(), 0)
    yield Sample(make(0, 3), 1)
    yield Sample(make(3, 9), 1, dtype=torch.float64)


def _layer_norm(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 5, 7, 96), (96,), make(96), make(96))
    yield Sample(make(3, 19), (19,))
    yield Sample(make(2, 3, 5, 7), (5, 7), make(5, 7), None, 0.1)
    yield Sample(make(4, 33) + 50, (33,), None, make(33))
    yield Sample(make(7), (7,))
    yield Sample(make(3, 1), (1,), make(1), make(1))
    yield Sample(make(0, 4), (4,), make(4), make(4))


def _batch_norm(make: Make) -> Iterator[Sample]:
    for shape in ((2, 19, 5, 7), (3, 8), (2, 5, 9), (1, 4, 2, 3, 5), (2, 3, 1, 1)):
        channels = shape[1]
        yield Sample(make(*shape), make(channels), make(channels, low=0.5, high=2), make(channels), make(channels))
    yield Sample(make(2, 4, 3, 3), make(4), make(4, low=0.5, high=2), eps=0.1)
    yield Sample(make(3, 19, 5, 7), make(19), make(19, low=0.5, high=2), make(19), make(19), training=True)
    yield Sample(make(5, 3) + 3, make(3), make(3, low=0.5, high=2), training=True, momentum=0.3)
    yield Sample(make(2, 4, 9), None, None, make(4), training=True)
    if make.dtype is not torch.float64:
        yield Sample(make(2, 4, 3, 3), *(make(4, low=0.5, high=2, dtype=torch.float32) for _ in range(4)))


def _linear(make: Make) -> Iterator[Sample]:
    yield Sample(make(1, 64), make(100, 64), make(100))
    yield Sample(make(13, 37), make(19, 37))
    yield Sample(make(2, 3, 5, 16), make(48, 16), make(48))
    yield Sample(make(2, 7, 9), make(1, 9), make(1))
    yield Sample(make(9), make(4, 9), make(4))
    yield Sample(make(0, 9), make(4, 9), make(4))
    yield Sample(make(3, 0), make(4, 0), make(4))
    yield Sample(make(2, 3000, low=0.7, high=0.8), make(3, 3000, low=0.7, high=0.8))


def _addmm(make: Make) -> Iterator[Sample]:
    a, b = make(7, 19), make(19, 33)
    yield Sample(make(33), a, b)
    yield Sample(make(7, 33), a, b, beta=0.5, alpha=-2)
    yield Sample(make(7, 1), a, b)
    yield Sample(make(33), a, b, beta=0)


def _mlp(x: Tensor, scale: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """On the channels of an image, so that permutes, a norm and two products meet in one region."""
    y = F.layer_norm(x.permute(0, 2, 3, 1), scale.shape, scale)
    return x + F.linear(F.gelu(F.linear(y, up)), down).permute(0, 3, 1, 2)


ENTRIES = [
    *(backend(name, getattr(torch, name), _totals) for name in ("sum", "mean")),
    *(backend(name, getattr(torch, name), _any_dims, dtypes=_ORDERED) for name in ("amax", "amin")),
    *(backend(name, getattr(torch, name), _extremes, dtypes=_ORDERED, skips=[LEFT_TO_ATEN]) for name in ("max", "min")),
    *(
        backend(name, getattr(torch, name), _extremes, dtypes=_NUMBERS, differentiable=False, skips=[LEFT_TO_ATEN])
        for name in ("argmax", "argmin")
    ),
    OpInfo(
        "prod",
        Native(torch.prod, captured=True, aten_backward=True),
        torch.prod,
        samples=_products,
        dtypes=_NUMBERS,
        skips=[LEFT_TO_ATEN],
    ),
    backend("logsumexp", torch.logsumexp, _log_sum_exp, skips=[LEFT_TO_ATEN]),
    backend("norm", aten.norm, _norm),
    backend("linalg.vector_norm", torch.linalg.vector_norm, _vector_norm),
    *(backend(name, getattr(torch, name), _spreads) for name in ("var", "std")),
    # Eager's running mean turns an infinity into NaN unless it comes last, so `mean` itself is the reference.
    OpInfo("var_mean", Native(torch.var_mean, captured=True), _var_and_mean, samples=_spreads),
    *(backend(name, getattr(torch, name), _softmax) for name in ("softmax", "log_softmax")),
    backend("layer_norm", F.layer_norm, _layer_norm, weights=True),
    # Eager has two formulas, chosen by layout, and they disagree on where an infinite parameter gives NaN.
    backend("batch_norm", F.batch_norm, _batch_norm, weights=True, mutates=RUNNING, finite=(1, 3)),
    backend("linear", F.linear, _linear, weights=True),
    backend("mm", torch.mm, lambda make: [Sample(make(7, 19), make(19, 33)), Sample(make(1, 5), make(5, 1))]),
    backend(
        "bmm.shared",
        lambda a, b: a.bmm(b.expand(len(a), -1, -1)),
        lambda make: [Sample(make(3, 7, 19), make(19, 9))],
        constant=(1,),
    ),
    backend("addmm", torch.addmm, _addmm),
    backend(
        "linear.block",
        _mlp,
        lambda make: [Sample(make(2, 12, 5, 7), make(12), make(48, 12), make(12, 48))],
        weights=True,
    ),
    backend(
        "var.large_mean",
        lambda x: [torch.var(x, 1, correction=0), torch.std(x, 1, correction=0), *torch.var_mean(x, 1, correction=0)],
        lambda make: [Sample(make(3, 40) + 100)],
        dtypes=HALVES,
        finite=(0,),
        skips=[skip("torch's backward formula rounds a mean this large too coarsely", check="gradients")],
    ),
]
