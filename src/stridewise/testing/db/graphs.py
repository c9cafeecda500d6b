"""The operators of `Graph`, each as a plan of its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad

from stridewise.graph.builder import Graph
from stridewise.ir.formula import ACTIVATIONS
from stridewise.layout import Format, Layout, suggested_format
from stridewise.testing.compare import accumulator
from stridewise.testing.db.attention import unsettled
from stridewise.testing.db.entries import LEFT_TO_ATEN, Samples
from stridewise.testing.native import Native
from stridewise.testing.opinfo import Mark, OpInfo, skip
from stridewise.testing.samples import Make, Sample

_SHAPE = (2, 19, 5, 7)
_NOT_TRACED = skip("a plan runs on real tensors, and is not captured", check=("meta", "compiled"))


def _planned(method: str, /, *args: Any, **kwargs: Any) -> Any:
    graph, sample = Graph(), Sample(*args, **kwargs)
    declared: list[Any] = [graph.tensor_like(x) for x in sample.tensors]
    made = sample.with_tensors(declared)(getattr(graph, method))
    for result in made if isinstance(made, tuple) else [made]:
        graph.output(result)
    results = graph.build().execute(dict(zip(declared, sample.tensors, strict=True)))
    return results if isinstance(made, tuple) else results[0]


def _entry(method: str, ref: Callable[..., Any], samples: Samples, *marks: Mark, **fields: Any) -> OpInfo:
    op = Native(partial(_planned, method))
    return OpInfo(
        f"graph.{method}", op, ref, samples=samples, differentiable=False, skips=[_NOT_TRACED, *marks], **fields
    )


def _by_rank(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return getattr(F, f"{name}{x.ndim - 2}d")(x, *args, **kwargs)


def _dgrad(loss: Tensor, w: Tensor, input_shape: tuple[int, ...], **options: Any) -> Tensor:
    smallest = _by_rank("conv_transpose", loss, w, **options).shape
    extra = [wanted - size for wanted, size in zip(input_shape[2:], smallest[2:], strict=True)]
    return _by_rank("conv_transpose", loss, w, output_padding=extra, **options)


def _wgrad(x: Tensor, loss: Tensor, filter_shape: tuple[int, ...], **options: Any) -> Tensor:
    """In the format that the operands suggest. Eager's follows the weight, which a graph is not given."""
    dw = getattr(grad, f"conv{x.ndim - 2}d_weight")(x, filter_shape, loss, **options)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    last = x.ndim in formats and any(
        suggested_format(Layout(t.shape, t.stride())) is Format.CHANNELS_LAST for t in (x, loss)
    )
    return dw.clone(memory_format=formats[x.ndim] if last else torch.contiguous_format)


def _convolutions(kind: str, make: Make) -> Iterator[Sample]:
    cases: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = [
        ((2, 16, 9, 14), (32, 16, 3, 3), {"padding": 1}),
        ((3, 5, 10, 9), (7, 5, 3, 2), {"stride": 2}),
        ((2, 17, 5, 7), (35, 17, 1, 1), {}),
        ((2, 19, 8, 9), (19, 1, 3, 3), {"groups": 19, "padding": 1, "stride": 2}),
        ((2, 6, 23), (9, 2, 3), {"groups": 3, "dilation": 2}),
        ((1, 3, 5, 6, 7), (4, 3, 2, 3, 3), {"padding": 1}),
    ]
    for image, weight, options in cases:
        loss = _by_rank("conv", *(torch.empty(shape, device="meta") for shape in (image, weight)), **options).shape
        if kind == "fprop":
            yield Sample(make(*image), make(*weight), **options)
        elif kind == "dgrad":
            yield Sample(make(*loss), make(*weight), input_shape=image, **options)
        else:
            yield Sample(make(*image), make(*loss), filter_shape=weight, **options)


def _products(make: Make) -> list[Sample]:
    shapes = (((2, 7, 19), (19, 33)), ((1, 5), (5, 3)), ((2, 3, 7, 19), (3, 19, 33)))
    return [Sample(make(*a), make(*b)) for a, b in shapes]


def _scores(q: Tensor, k: Tensor, attn_scale: float = 0.25, bias: Any = 0, use_causal_mask: bool = False) -> Tensor:
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * attn_scale + bias
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1) & use_causal_mask, -torch.inf)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return torch.empty_like(q).copy_(_scores(q, k, **options).softmax(-1) @ v.repeat_interleave(4 // v.shape[1], 1))


def _sdpa_backward(q: Tensor, k: Tensor, v: Tensor, o: Tensor, do: Tensor, stats: Tensor, **options: Any) -> Any:
    weights = (_scores(q, k, **options) - stats).exp().to(q.dtype)
    keys, values = (x.repeat_interleave(4 // x.shape[1], 1) for x in (k, v))
    slopes = weights * (do @ values.mT - (do * o).sum(-1, keepdim=True)) * options.get("attn_scale", 0.25)
    pairs = ((q, slopes @ keys), (k, slopes.mT @ q), (v, weights.mT @ do))
    return [torch.empty_like(x).copy_(dx.unflatten(1, (x.shape[1], -1)).sum(2)) for x, dx in pairs]


def _heads(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 4, 19, 16), make(2, 4, 21, 16), make(2, 4, 21, 16), attn_scale=0.5, bias=make(4, 19, 21))
    yield Sample(make(1, 4, 7, 16), make(1, 2, 7, 16), make(1, 2, 7, 16), use_causal_mask=True)


def _heads_and_results(make: Make) -> Iterator[Sample]:
    for sample in _heads(make):
        q, k, _ = sample.args
        stats = _scores(q, k, **sample.kwargs).logsumexp(-1, keepdim=True).to(accumulator(q.dtype))
        yield Sample(*sample.args, sample(_sdpa), make(*q.shape), stats, **sample.kwargs)


def _pools(make: Make) -> list[Sample]:
    return [Sample(make(*shape), 3) for shape in (_SHAPE, (2, 3, 20), (1, 4, 5, 6, 7))]


def _unary(make: Make) -> list[Sample]:
    return [Sample(make(*_SHAPE) * 3), Sample(make(2, 3, 1, 1))]


def _binary(make: Make) -> list[Sample]:
    return [Sample(make(*_SHAPE), other) for other in (make(*_SHAPE), make(19, 1, 1), 0.75)]


def _per_channel(combine: Callable[..., Tensor], x: Tensor, operand: Tensor) -> Tensor:
    return combine(x, operand.reshape(-1, *[1] * (x.ndim - 2)), out=torch.empty_like(x))


def _channels(make: Make) -> list[Sample]:
    return [Sample(make(*_SHAPE), make(19)), Sample(make(2, 3, 9), make(3))]


ENTRIES = [
    _entry("conv_fprop", partial(_by_rank, "conv"), partial(_convolutions, "fprop"), finite=(1,)),
    _entry("conv_dgrad", _dgrad, partial(_convolutions, "dgrad"), finite=(1,)),
    _entry("conv_wgrad", _wgrad, partial(_convolutions, "wgrad"), finite=(1,)),
    _entry("matmul", torch.matmul, _products),
    _entry("sdpa", _sdpa, _heads, LEFT_TO_ATEN, finite=unsettled),
    # The statistics must be those of the scores, so neither may be changed alone.
    _entry("sdpa_backward", _sdpa_backward, _heads_and_results, LEFT_TO_ATEN, finite=(0, 1, 5, "bias")),
    *(
        _entry(f"{kind}_pool", partial(_by_rank, f"{kind}_pool"), _pools)
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
    ),
    *(_entry(name, getattr(torch, name), _binary) for name in ("add", "sub", "mul", "div")),
    _entry("bias", partial(_per_channel, torch.add), _channels),
    _entry("scale", partial(_per_channel, torch.mul), _channels),
    _entry(
        "cast",
        lambda x, dtype: x.to(dtype),
        lambda make: [Sample(make(*_SHAPE), torch.bfloat16 if make.dtype is torch.float16 else torch.float16)],
    ),
    *(_entry(name, getattr(F, name), _unary) for name in ACTIVATIONS),
]
