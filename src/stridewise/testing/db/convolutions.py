"""Convolutions: plain, transposed, fused, and inside the blocks that the backend fuses."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise import functional
from stridewise.ir.formula import ACTIVATIONS
from stridewise.testing.db.entries import backend, both
from stridewise.testing.native import Native
from stridewise.testing.opinfo import FLOATS, HALVES, OpInfo, skip
from stridewise.testing.samples import ErrorInput, Make, Sample

_SIZES = {1: (23,), 2: (9, 14), 3: (5, 6, 7)}
_UNEQUAL = (2, 1, 3)


def _call(
    make: Make, rank: int, transposed: bool, ins: int, outs: int, taps: Any, batch: Any = (2,), **options: Any
) -> Sample:
    taps = (taps,) * rank if isinstance(taps, int) else taps[-rank:]
    groups, size, has_bias = options.get("groups", 1), options.pop("size", _SIZES[rank]), options.pop("bias", True)
    w = make(ins, outs // groups, *taps) if transposed else make(outs, ins // groups, *taps)
    return Sample(make(*batch, ins, *size[-rank:]), w, make(outs) if has_bias else None, **options)


def _shared(call: Callable[..., Sample], rank: int) -> Iterator[Sample]:
    """Channel counts fall below, on and above a vector's width, and include primes."""
    yield call(3, 8, 3, padding=1)
    yield call(16, 32, 3, padding=1, bias=False)
    yield call(17, 35, 1)
    yield call(8, 67, 1, stride=2, batch=(1,))
    yield call(5, 7, _UNEQUAL, stride=_UNEQUAL[:rank], padding=(1, 0, 1)[:rank])
    yield call(4, 6, 2, dilation=(2, 3, 1)[:rank], padding=1)
    yield call(6, 9, 3, groups=3, stride=2, padding=1)
    yield call(32, 32, 3, groups=2, padding=1, batch=(1,))
    yield call(19, 19, 3, groups=19, padding=1)
    yield call(16, 16, 5, groups=16, stride=2, padding=2, bias=False)
    yield call(5, 15, 3, groups=5, dilation=2, padding=2)
    yield call(3, 16, 4, stride=4)
    yield call(1, 1, 3)
    yield call(4, 5, 3, batch=())
    yield call(4, 5, 3, batch=(0,))
    yield call(9, 4, 3, padding=1, size=(1, 1, 1), batch=(3,))


def _conv(rank: int, make: Make) -> Iterator[Sample]:
    call = partial(_call, make, rank, False)
    yield from _shared(call, rank)
    yield call(3, 4, 3, padding="same", dilation=2)
    yield call(3, 4, (4, 3, 2), padding="same")
    yield call(6, 6, 2, padding="same", groups=6, batch=())
    yield call(3, 4, 3, padding="valid", stride=2)
    yield call(3, 4, 2, padding=3)  # some windows hold only padding
    yield call(3, 4, _SIZES[rank])
    yield call(32, 48, 3, padding=1, size=(3, 13, 18), batch=(1,))


def _conv_transpose(rank: int, make: Make) -> Iterator[Sample]:
    call = partial(_call, make, rank, True)
    yield from _shared(call, rank)
    yield call(16, 8, 2, stride=2)
    yield call(4, 3, 3, stride=2, padding=1, output_padding=1)
    yield call(4, 6, 2, stride=3, output_padding=(2, 0, 1)[:rank], groups=2)  # some outputs get only the bias
    yield call(4, 3, 2, dilation=3, output_padding=2)
    yield call(4, 3, 1, stride=2, padding=2)


def _errors(rank: int, transposed: bool, make: Make) -> Iterator[Sample]:
    x, w = make(2, 4, *_SIZES[rank]), make(4, 4, *[3] * rank)
    yield Sample(x[:, :3], w)
    yield Sample(x, w, make(5))
    yield Sample(x, w, make(4, 1))
    yield Sample(x, w[0])
    yield Sample(x[None], w)
    yield Sample(x, w.to(torch.float32 if w.dtype is torch.float64 else torch.float64))
    yield Sample(x, w, stride=0)
    yield Sample(x, w, stride=(1,) * (rank + 1))
    yield Sample(x, w, stride=1.5)
    yield Sample(x, w, padding=-1)
    yield Sample(x, w, dilation=0)
    yield Sample(x, w, groups=0)
    yield Sample(x, w, groups=3)
    yield Sample(x[..., :0], w)
    yield Sample(x, w[..., :0])
    yield Sample(x, None)
    if transposed:
        yield Sample(x, w, stride=2, output_padding=2)
        yield Sample(x, w, padding=20)
        yield Sample(x, w, padding="same")
    else:
        yield Sample(x[..., :2], w)
        yield Sample(x, w, padding="full")
        yield Sample(x, w, padding="same", stride=2)


def _fused_reference(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    side_input: Tensor | None = None,
    conv_scale: Tensor | float = 1.0,
    side_scale: float = 1.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """The definition, in float64, rounded once into the layout of torch's convolution."""
    rank = w.ndim - 2
    conv, per_channel = getattr(F, f"conv{rank}d"), (-1, *[1] * rank)
    scale = conv_scale.reshape(per_channel) if isinstance(conv_scale, Tensor) else conv_scale
    y = conv(x.double(), w.double(), **options) * scale
    if side_input is not None and side_scale != 0:
        y = y + side_scale * side_input.double()
    y = y if bias is None else y + bias.reshape(per_channel)
    y = getattr(F, activation)(y) if activation else y
    dtype = out_dtype or x.dtype
    plain = conv(x, w, **options) if x.is_floating_point() else conv(x.float(), w.float(), **options)
    return torch.empty_like(plain, dtype=dtype).copy_(y.round().clamp(-128, 127) if dtype is torch.int8 else y)


def _fused(make: Make) -> Iterator[Sample]:
    quantised = make.dtype is torch.int8
    wide = torch.float64 if make.dtype is torch.float64 else torch.float32
    scale = 2.0**-4 if quantised else 0.3

    def operands(ins: int, outs: int, groups: int = 1, size: tuple[int, ...] = (6, 9)) -> tuple[Tensor, ...]:
        bias = make(outs, dtype=wide if quantised else None)
        return make(2, ins, *size), make(outs, ins // groups, *[3] * len(size)), bias, make(2, outs, *size)

    for activation in (None, *ACTIVATIONS):
        yield Sample(*operands(4, 19), conv_scale=scale, side_scale=0.5, activation=activation, padding=1)
    yield Sample(*operands(16, 16)[:2], stride=2)
    yield Sample(*operands(18, 18, 18), conv_scale=scale, activation="relu", padding=1, groups=18)
    yield Sample(*operands(6, 4, 2, (11,)), conv_scale=scale, padding=2, dilation=2, groups=2)
    yield Sample(*operands(3, 5, 1, (3, 4, 5)), conv_scale=scale, activation="relu", padding="same")
    x, w, _, side = operands(8, 12)
    yield Sample(x, w, make(12, dtype=wide), side, conv_scale=scale, side_scale=0.0, padding=1)
    yield Sample(x, w, conv_scale=make(12, low=0.01, high=0.3, dtype=wide), padding=1)
    if quantised:
        yield Sample(x, w, make(12, dtype=wide), conv_scale=scale, activation="relu", out_dtype=torch.float32)
        yield Sample(make(1, 33, 5, 5, low=-128, high=128), make(9, 33, 3, 3, low=-128, high=128), conv_scale=2.0**-9)


def _fused_errors(make: Make) -> Iterator[ErrorInput]:
    x, w = make(2, 4, 6, 6), make(5, 4, 3, 3)
    yield ErrorInput(Sample(x, w, activation="swoosh"), ValueError, "swoosh")
    yield ErrorInput(Sample(x, w, side_input=make(2, 5, 6, 6)), RuntimeError, "side")
    yield ErrorInput(Sample(x, w, side_input=make(2, 5, 4, 4, dtype=torch.int32)), RuntimeError, "side")
    yield ErrorInput(Sample(x, w, conv_scale=make(3, dtype=torch.float32)), RuntimeError, "scale")
    yield ErrorInput(Sample(x, w[:, :3]), RuntimeError, "channels")


def _padded(x: Tensor, w: Tensor, mode: str, **options: Any) -> Tensor:
    """What the modules do for a `padding_mode`."""
    rank = w.ndim - 2
    return getattr(F, f"conv{rank}d")(F.pad(x, (2, 1, 1, 1, 0, 1)[: 2 * rank], mode), w, **options)


def _padded_samples(make: Make) -> Iterator[Sample]:
    for rank, size in _SIZES.items():
        for mode in ("constant", "reflect", "replicate", "circular"):
            yield Sample(make(2, 5, *size), make(7, 5, *[3] * rank), mode, stride=1 + rank % 2)


def _block(x: Tensor, w: Tensor, *norm: Any, activation: str, residual: bool = False, **options: Any) -> Tensor:
    y = F.batch_norm(F.conv2d(x, w, padding=w.shape[-1] // 2, **options), *norm)
    return getattr(F, activation)(y + x if residual else y)


def _block_samples(make: Make) -> Iterator[Sample]:
    for channels, taps, groups, activation, residual in (
        (32, 3, 1, "relu", True),
        (19, 1, 1, "silu", False),
        (24, 3, 24, "relu6", False),
        (16, 7, 16, "gelu", True),
        (12, 3, 3, "hardswish", True),
    ):
        norm = make(channels), make(channels, low=0.5, high=2), make(channels), make(channels)
        x, w = make(2, channels, 12, 13), make(channels, channels // groups, taps, taps)
        yield Sample(x, w, *norm, activation=activation, residual=residual, groups=groups)


def _padded_weight(sample: Sample) -> tuple[int | str, ...]:
    """Whether padding times a NaN weight is NaN depends, in eager, on the dtype and the machine."""
    padded = sample.kwargs.get("padding", 0) not in (0, "valid") or len(sample.args) > 4
    return (1, "weight") if padded else ()


ENTRIES = [
    OpInfo(
        "fused_conv",
        Native(functional.fused_conv),
        _fused_reference,
        samples=_fused,
        error_inputs=_fused_errors,
        dtypes=(*FLOATS, torch.int8),
        traceable=True,
        finite=_padded_weight,
    ),
    OpInfo(
        "conv_transpose.nonfinite_weight",
        Native(functional.conv_transpose1d),
        F.conv_transpose1d,
        samples=lambda make: [Sample(make(2, 16, 23), make(16, 32, taps)) for taps in (2, 3, 4)],
        dtypes={"cpu": [torch.float32]},
        finite=(0,),
    ),
    backend("conv.padding_mode", _padded, _padded_samples, weights=True, finite=(1,)),
    backend(
        "conv.block",
        _block,
        _block_samples,
        weights=True,
        constant=(2, 3),
        finite=(1, 2, 4),
        skips=[
            skip("as in eager, a saved activation is rounded, and may cross a kink", check="gradients", dtype=HALVES)
        ],
    ),
]
for _rank in _SIZES:
    ENTRIES += both(
        f"conv{_rank}d", partial(_conv, _rank), error_inputs=partial(_errors, _rank, False), finite=_padded_weight
    )
    ENTRIES += both(
        f"conv_transpose{_rank}d",
        partial(_conv_transpose, _rank),
        error_inputs=partial(_errors, _rank, True),
        finite=(1,),
    )
