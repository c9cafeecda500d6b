"""Batched products, attention in each of its spellings, RMS norm, and recurrent layers."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.testing.db.entries import LEFT_TO_ATEN, Samples, backend, both
from stridewise.testing.samples import Make, Sample

aten = torch.ops.aten


def _bmm(make: Make) -> Iterator[Sample]:
    for batch, m, k, n in ((3, 7, 19, 33), (2, 50, 140, 70), (1, 5, 3, 2), (4, 1, 6, 1), (2, 3, 0, 4), (0, 2, 3, 4)):
        yield Sample(make(batch, m, k), make(batch, k, n))
    yield Sample(make(1, 9, 17).expand(4, -1, -1), make(4, 33, 17).mT)


def _baddbmm(make: Make) -> Iterator[Sample]:
    yield Sample(make(3, 7, 33), make(3, 7, 19), make(3, 19, 33))
    yield Sample(make(33), make(2, 7, 19), make(2, 19, 33), beta=0.5, alpha=-2)
    yield Sample(make(2, 1, 4), make(2, 3, 5), make(2, 5, 4), beta=0)


def _broadcast(make: Make) -> Iterator[Sample]:
    for a, b in (
        ((2, 3, 7, 19), (2, 3, 19, 20)),
        ((2, 1, 7, 5), (3, 5, 18)),
        ((7, 5), (3, 5, 18)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((19,), (19,)),
    ):
        yield Sample(make(*a), make(*b))


def _heads(make: Make, queries: int = 19, keys: int = 21, key_heads: int = 4) -> list[Tensor]:
    return [make(2, 4, queries, 16), make(2, key_heads, keys, 16), make(2, key_heads, keys, 16)]


def _attention(make: Make) -> Iterator[Sample]:
    yield Sample(*_heads(make, 70, 75))
    yield Sample(*make(2, 19, 3, 4, 16).permute(2, 0, 3, 1, 4), scale=0.3)
    seen = make(19, 21, dtype=torch.bool)
    seen[2] = False
    yield Sample(*_heads(make), seen)
    yield Sample(*_heads(make), make(2, 1, 1, 21))
    yield Sample(*_heads(make), is_causal=True)
    yield Sample(*_heads(make, 21, 5), is_causal=True)
    yield Sample(*_heads(make, key_heads=2), make(1, 4, 19, 21), enable_gqa=True)
    yield Sample(make(3, 5, 8), make(3, 7, 8), make(3, 7, 8))
    yield Sample(make(2, 3, 2, 5, 8), make(2, 3, 2, 7, 8), make(2, 3, 2, 7, 20))
    yield Sample(*_heads(make, 0, 3))


def unsettled(sample: Sample) -> tuple[int, ...]:
    """The arguments in which eager's own kernels disagree about a NaN or an infinity.

    They skip different blocks behind a causal mask. With few keys, the flash kernel turns a query of NaN into zeros.
    """
    if sample.kwargs.get("is_causal") or sample.kwargs.get("use_causal_mask") or any(sample.args[5:6]):
        return 0, 1, 2
    return (0,) if sample.args[1].shape[-2] < 16 else ()


def _attention_errors(make: Make) -> Iterator[Sample]:
    q, k, v = _heads(make)
    yield Sample(q, k[..., 1:], v)
    yield Sample(q, k[:, :3], v[:, :3])
    yield Sample(q, k[:, :3], v[:, :3], enable_gqa=True)
    yield Sample(q, k, v, make(19, 20))
    yield Sample(q, k, v, make(19, 21, dtype=torch.int64))
    yield Sample(q, k, v.long())
    yield Sample(q[0, 0, 0], k, v)


def _written_out(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, hidden: Tensor) -> Tensor:
    scores = (q * 0.25) @ k.transpose(-2, -1) + bias
    return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v


def _biases(make: Make) -> Iterator[Sample]:
    for bias, hidden in (((4, 19, 21), (2, 1, 1, 21)), ((21,), (19, 21))):
        yield Sample(*_heads(make), make(*bias), make(*hidden) > 1)


def _layer(make: Make, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [make(*shape) / 4 for shape in ((48, 16), (48,), (16, 16), (16,), *shapes)]


def _padding(make: Make) -> Tensor:
    return torch.arange(5, device=make.device) >= make.tensor([[5], [3]], torch.int64)


def _multi_head(x: Tensor, *args: Any) -> list[Tensor]:
    y, weights = aten._native_multi_head_attention(x, x, x, 16, 2, *args)
    return [y, weights] if args[5] else [y]


def _multi_head_samples(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 5, 16), *_layer(make), _padding(make), False, True, 1)
    yield Sample(make(2, 5, 16), *_layer(make), None, True, True)


def _encoder_layer(make: Make) -> Iterator[Sample]:
    for first in (False, True):
        weights = _layer(make, *[(16,)] * 4, (24, 16), (24,), (16, 24), (16,))
        mask = (_padding(make), 1) if first else ()
        yield Sample(make(2, 5, 16), 16, 2, *weights[:4], first, first, 1e-5, *weights[4:], *mask)


def _addmm_activation(make: Make) -> list[Sample]:
    return [Sample(make(19), make(7, 5), make(5, 19), use_gelu=gelu) for gelu in (False, True)]


def _rms_norm(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 7, 33), (33,), make(33), 1e-5)
    yield Sample(make(3, 4, 5), (4, 5), None, 0.1)
    yield Sample(make(0, 6), (6,), make(6), 1e-6)


def _recurrent(gates: int) -> Samples:
    """Arguments of `torch.lstm` and its kin. The weights are small, so that rounding errors fade from step to step."""

    def sample(make: Make, shape: tuple[int, ...], hidden: int, layers: int, ways: int, **settings: Any) -> Sample:
        width, has_biases = settings.get("projected", hidden), settings.get("biases", True)
        batch_first, weights = settings.get("batch_first", False), []
        for inputs in [shape[2]] * ways + [ways * width] * (ways * (layers - 1)):
            shapes = [(gates * hidden, inputs), (gates * hidden, width), *[(gates * hidden,)] * (2 * has_biases)]
            weights += [make(*each) / hidden**0.5 / 2 for each in shapes + [(width, hidden)] * (width < hidden)]
        states = [make(layers * ways, shape[not batch_first], size) for size in (width, hidden)]
        hx = states if gates == 4 else states[0]
        return Sample(make(*shape), hx, weights, has_biases, layers, 0.0, False, ways == 2, batch_first)

    def samples(make: Make) -> Iterator[Sample]:
        yield sample(make, (5, 3, 4), 19, 1, 1)
        yield sample(make, (7, 4, 3), 19, 2, 2, batch_first=True)
        yield sample(make, (1, 6, 3), 19, 1, 2, batch_first=True)
        yield sample(make, (1, 1, 5), 8, 2, 1, biases=False)
        yield sample(make, (3, 0, 4), 19, 1, 1)
        if gates == 4:
            yield sample(make, (4, 2, 3), 9, 2, 2, projected=5)

    return samples


ENTRIES = [
    backend("bmm", torch.bmm, _bmm, skips=[LEFT_TO_ATEN]),
    backend("baddbmm", torch.baddbmm, _baddbmm, skips=[LEFT_TO_ATEN]),
    backend("matmul.batched", torch.matmul, _broadcast, skips=[LEFT_TO_ATEN]),
    *both(
        "scaled_dot_product_attention",
        _attention,
        error_inputs=_attention_errors,
        finite=unsettled,
        skips=[LEFT_TO_ATEN],
    ),
    backend("attention.written_out", _written_out, _biases, skips=[LEFT_TO_ATEN]),
    backend(
        "multi_head_attention",
        _multi_head,
        _multi_head_samples,
        weights=True,
        differentiable=False,
        skips=[LEFT_TO_ATEN],
    ),
    backend(
        "transformer_encoder_layer",
        aten._transformer_encoder_layer_fwd,
        _encoder_layer,
        differentiable=False,
        skips=[LEFT_TO_ATEN],
    ),
    backend("addmm_activation", aten._addmm_activation, _addmm_activation, differentiable=False),
    backend("rms_norm", F.rms_norm, _rms_norm, weights=True),
    *(
        backend(name, getattr(torch, name), _recurrent(gates), weights=True, differentiable=False, skips=[LEFT_TO_ATEN])
        for name, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1))
    ),
]
