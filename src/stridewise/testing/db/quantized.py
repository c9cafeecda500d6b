"""The conversions of PT2E quantisation, and the layers between them, under the compile backend."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.compat.quantized import operators as qd
from stridewise.testing.db.entries import backend
from stridewise.testing.opinfo import HALVES, OpInfo
from stridewise.testing.samples import Make, Sample

_UINT8, _INT8 = (0, 255, torch.uint8), (-128, 127, torch.int8)
_BYTES = (torch.uint8, torch.int8)
_SHAPES = ((2, 19, 5, 7), (3, 1, 4, 1), (37,))


def _whole_range(dtype: torch.dtype) -> tuple[int, int, torch.dtype]:
    return _UINT8 if dtype is torch.uint8 else _INT8


def _steps(make: Make, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    low, high, dtype = _whole_range(dtype or make.dtype)
    return make(*shape, low=low, high=high + 1, dtype=dtype)


def _channels(make: Make, count: int, spread: int = 9) -> tuple[Tensor, Tensor]:
    zeros = make(count, low=-spread, high=spread + 1, dtype=torch.int64)
    return make(count, low=0.01, high=0.05, dtype=torch.float32), zeros


def _as_tensors(make: Make, scale: float, zero: int) -> tuple[Tensor, Tensor]:
    return make.tensor([scale], torch.float64), make.tensor([zero], torch.int64)


def _quantize(tensors: bool, make: Make) -> Iterator[Sample]:
    grids = ((0.021, 117, *_UINT8), (0.013, -3, -127, 127, torch.int8), (1e-4, 0, -32768, 32767, torch.int16))
    for shape, (scale, zero, *rest) in zip(_SHAPES, grids, strict=True):
        yield Sample(make(*shape), *(_as_tensors(make, scale, zero) if tensors else (scale, zero)), *rest)


def _dequantize(tensors: bool, make: Make) -> Iterator[Sample]:
    for shape, zero, dtype in zip(_SHAPES, (117, 0, 5), (None, torch.bfloat16, torch.float32), strict=True):
        factors = _as_tensors(make, 0.021, zero) if tensors else (0.021, zero)
        yield Sample(_steps(make, *shape), *factors, *_whole_range(make.dtype), out_dtype=dtype)


def _quantize_channels(make: Make) -> Iterator[Sample]:
    for shape, axis in zip((*_SHAPES, (4, 3, 5)), (1, 0, 0, -1), strict=True):
        yield Sample(make(*shape), *_channels(make, shape[axis]), axis, *_INT8)


def _dequantize_channels(make: Make) -> Iterator[Sample]:
    for shape, axis in zip((*_SHAPES, (4, 3, 5)), (1, 0, 0, -1), strict=True):
        scales, zeros = _channels(make, shape[axis])
        yield Sample(_steps(make, *shape), scales, None if axis < 0 else zeros, axis, *_whole_range(make.dtype))


def _choices(make: Make) -> Iterator[Sample]:
    yield Sample(make(2, 19, 5, 7), 0, 255, 1e-7, torch.uint8)
    yield Sample(make(37, low=1, high=3), -128, 127, 1e-7, torch.int8)
    yield Sample(make(3, 5) * 1e-3, -127, 127, 2**-12, torch.int8)


def _layer(product: Callable[..., Tensor], x: Tensor, w: Tensor, *operands: Tensor, **settings: Any) -> Tensor:
    scales, zeros, bias = operands
    weight = qd.dequantize_per_channel(w, scales, zeros, 0, *_INT8)
    return product(qd.dequantize_per_tensor(x, 0.021, 97, *_whole_range(x.dtype)), weight, bias.float(), **settings)


def _layer_sample(make: Make, x: tuple[int, ...], w: tuple[int, ...], spread: int = 0, **settings: Any) -> Sample:
    operands = _steps(make, *x), _steps(make, *w, dtype=torch.int8), *_channels(make, w[0], spread)
    return Sample(*operands, make(w[0], dtype=torch.float32), **settings)


def _convolutions(make: Make) -> Iterator[Sample]:
    yield _layer_sample(make, (2, 9, 7, 6), (19, 9, 3, 3), padding=(1, 2), stride=(2, 1))
    yield _layer_sample(make, (1, 18, 7, 7), (18, 1, 3, 3), padding=1, groups=18)
    yield _layer_sample(make, (2, 6, 5, 5), (8, 3, 2, 2), spread=9, padding=1, groups=2, dilation=2)


def _linears(make: Make) -> Iterator[Sample]:
    yield _layer_sample(make, (2, 7, 37), (19, 37))
    yield _layer_sample(make, (5, 16), (3, 16), spread=9)


def _entry(name: str, function: Any, samples: Any, dtypes: tuple[torch.dtype, ...], weights: bool = False) -> OpInfo:
    """Bytes have no NaN and no gradient."""
    return backend(name, function, samples, weights, dtypes=dtypes, differentiable=False, finite=range(5))


_REALS = (torch.float32, *HALVES)
ENTRIES = [
    _entry("quantize_per_tensor", qd.quantize_per_tensor.default, partial(_quantize, False), _REALS),
    _entry("quantize_per_tensor.tensor", qd.quantize_per_tensor.tensor, partial(_quantize, True), _REALS),
    _entry("quantize_per_channel", qd.quantize_per_channel.default, _quantize_channels, _REALS),
    _entry("dequantize_per_tensor", qd.dequantize_per_tensor.default, partial(_dequantize, False), _BYTES),
    _entry("dequantize_per_tensor.tensor", qd.dequantize_per_tensor.tensor, partial(_dequantize, True), _BYTES),
    _entry("dequantize_per_channel", qd.dequantize_per_channel.default, _dequantize_channels, _BYTES),
    _entry("choose_qparams", qd.choose_qparams.tensor, _choices, _REALS[:1]),
    _entry("choose_qparams_symmetric", qd.choose_qparams_symmetric.tensor, _choices, _REALS[:1]),
    _entry("conv2d.quantized", partial(_layer, F.conv2d), _convolutions, _BYTES, weights=True),
    _entry("linear.quantized", partial(_layer, F.linear), _linears, _BYTES, weights=True),
]
