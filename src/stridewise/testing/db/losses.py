"""Losses, under the compile backend."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from stridewise.testing.db.entries import backend
from stridewise.testing.opinfo import skip
from stridewise.testing.samples import Make, Sample

_SHAPE = (2, 5, 3, 7)
_REDUCTIONS = ("mean", "sum", "none")


def _distances(make: Make, **option: Any) -> Iterator[Sample]:
    for reduction in _REDUCTIONS:
        yield Sample(make(*_SHAPE), make(*_SHAPE), reduction=reduction)
    yield Sample(make(3, 19), make(3, 19), **option)


def _probabilities(make: Make, logits: bool) -> Iterator[Sample]:
    def pair() -> tuple[torch.Tensor, torch.Tensor]:
        x = make(*_SHAPE) * 3 if logits else make(*_SHAPE, low=0.05, high=0.95)
        return x, make(*_SHAPE, low=0.05, high=0.95)

    for reduction in _REDUCTIONS:
        yield Sample(*pair(), reduction=reduction)
    yield Sample(*pair(), weight=make(7, low=0.5, high=2))
    if logits:
        yield Sample(*pair(), pos_weight=make(7, low=0.5, high=2))


def _classes(make: Make) -> Iterator[Sample]:
    def labels(*shape: int) -> torch.Tensor:
        return make(*shape, low=0, high=4.99, dtype=torch.float32).long()

    for reduction in _REDUCTIONS:
        yield Sample(make(19, 5), labels(19), reduction=reduction)
    yield Sample(make(*_SHAPE), labels(2, 3, 7), ignore_index=2)
    yield Sample(make(*_SHAPE), labels(2, 3, 7), weight=make(5, low=0.5, high=2))
    yield Sample(make(5), labels())


def _distributions(make: Make) -> Iterator[Sample]:
    for reduction in ("batchmean", "sum", "none"):
        yield Sample(make(3, 19), make(3, 19, low=0.05, high=1), reduction=reduction)
    yield Sample(make(3, 19), make(3, 19), reduction="sum", log_target=True)


_WEIGHTS = ("weight", "pos_weight")
_CHECKED = [skip("on a GPU it stays on ATen, whose kernel checks its operands with no synchronisation", device="cuda")]

ENTRIES = [
    *(backend(name, getattr(F, name), _distances) for name in ("mse_loss", "l1_loss")),
    backend("smooth_l1_loss", F.smooth_l1_loss, partial(_distances, beta=0.4)),
    backend("huber_loss", F.huber_loss, partial(_distances, delta=0.4)),
    # Eager raises on a probability that is not finite.
    backend(
        "binary_cross_entropy",
        F.binary_cross_entropy,
        partial(_probabilities, logits=False),
        constant=(1, *_WEIGHTS),
        finite=(0, 1),
        skips=_CHECKED,
    ),
    backend(
        "binary_cross_entropy_with_logits",
        F.binary_cross_entropy_with_logits,
        partial(_probabilities, logits=True),
        constant=(1, *_WEIGHTS),
    ),
    *(
        backend(name, getattr(F, name), _classes, constant=_WEIGHTS, skips=_CHECKED)
        for name in ("nll_loss", "cross_entropy")
    ),
    backend("kl_div", F.kl_div, _distributions),
]
