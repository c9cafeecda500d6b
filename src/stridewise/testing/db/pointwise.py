"""Elementwise operators and activations, under the compile backend."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.testing.db.entries import backend
from stridewise.testing.opinfo import FLOATS
from stridewise.testing.samples import Make, Sample

aten = torch.ops.aten
_SHAPE = (2, 5, 3, 7)
_EDGES = (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 3.0, -3.0, 6.0)  # where functions bend, jump or tie
_WITH_INTEGERS = (*FLOATS, torch.int32, torch.int64)


def _unary(make: Make, options: tuple[dict[str, Any], ...] = (), **bounds: Any) -> Iterator[Sample]:
    yield Sample(make(*_SHAPE, **bounds))
    yield Sample(make(2, 3, 1, 1, **bounds))
    yield Sample(make(**bounds))
    yield Sample(make(0, 3))
    if make.dtype.is_floating_point:
        yield Sample(make.tensor(_EDGES))
        yield Sample(make(67, low=-80, high=80))
        yield Sample(make(67, **bounds) * 1e-3)
    for keywords in options:
        yield Sample(make(*_SHAPE, **bounds) * 3, **keywords)


def _binary(make: Make, numbers: tuple[float, ...] = (), options: tuple[dict[str, Any], ...] = ()) -> Iterator[Sample]:
    x = make(*_SHAPE)
    yield Sample(x, make(*_SHAPE))
    yield Sample(x, make(5, 1, 1))
    yield Sample(make(3, 1), make(2, 1, 1, 19))
    yield Sample(x, make())
    yield Sample(make(0, 3), make(3))
    if make.dtype.is_floating_point:
        yield Sample(x, make(7, dtype=torch.float32))
        yield Sample(make.tensor(_EDGES)[:, None], make.tensor(_EDGES))
    for number in numbers:
        yield Sample(x, number)
    for keywords in options:
        yield Sample(x, make(3, 7), **keywords)


def _power(make: Make) -> Iterator[Sample]:
    yield Sample(make(*_SHAPE, low=0.1, high=3), make(3, 7))
    yield Sample(make(*_SHAPE), make(7).round())
    yield Sample(make.tensor(_EDGES)[:, None], make.tensor(_EDGES))
    yield Sample(1.7, make(*_SHAPE))
    for exponent in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.7):
        yield Sample(make(3, 19), exponent)


def _ternary(make: Make) -> Iterator[Sample]:
    yield Sample(make(*_SHAPE), make(*_SHAPE), make(*_SHAPE, low=0.5, high=2))
    yield Sample(make(5, 1, 1), make(*_SHAPE), make(7, low=0.5, high=2), value=-0.3)


def _clamp(make: Make) -> Iterator[Sample]:
    x = make(*_SHAPE)
    for bounds in ((-1, 1), (None, 0), (0, None), (1, -1), (make(7), make(3, 1)), (None, make(5, 1, 1))):
        yield Sample(x, *bounds)


def _where(make: Make) -> Iterator[Sample]:
    mask = partial(make, dtype=torch.bool)
    yield Sample(mask(*_SHAPE), make(*_SHAPE), make(*_SHAPE))
    yield Sample(mask(7), make(5, 1, 1), make(2, 1, 3, 1))
    yield Sample(mask(*_SHAPE), make(*_SHAPE), 2)


def _masked_fill(make: Make) -> Iterator[Sample]:
    yield Sample(make(*_SHAPE), make(*_SHAPE, dtype=torch.bool), 2)
    yield Sample(make(*_SHAPE), make(3, 1, dtype=torch.bool), make())


def _chain(x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    y = F.gelu(x * scale + shift)
    return y, torch.sigmoid(y) * x


_PLAIN = "exp expm1 sin cos tanh sigmoid erf floor ceil trunc round reciprocal sign sgn isnan atan sinh cosh asinh"
_ACTIVATIONS: dict[str, tuple[dict[str, Any], ...]] = {
    **dict.fromkeys(("relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid", "selu", "softsign"), ()),
    "leaky_relu": ({"negative_slope": 0.2}, {"negative_slope": -1.5}),
    "elu": ({"alpha": 0.3},),
    "gelu": ({"approximate": "tanh"},),
    "hardtanh": ({"min_val": -0.3, "max_val": 2.0},),
    "softplus": ({"beta": 2, "threshold": 3},),
}
_NUMBERS = partial(_binary, numbers=(2, -0.3))
_SCALED = partial(_binary, numbers=(2, -0.3), options=({"alpha": -3},))
_ROUNDINGS = ({"rounding_mode": "floor"}, {"rounding_mode": "trunc"})
# Python's numbers reach an operator's tensor overload; backward formulas call these.
_ON_NUMBERS = [getattr(aten, name).Scalar for name in ("add", "sub", "rsub", "mul", "div")]

ENTRIES = [
    *(backend(name, getattr(torch, name), _unary) for name in _PLAIN.split()),
    *(backend(name, getattr(torch, name), _unary, dtypes=_WITH_INTEGERS) for name in ("neg", "abs")),
    *(
        backend(name, getattr(torch, name), partial(_unary, low=0.01, high=9))
        for name in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt")
    ),
    *(backend(name, getattr(torch, name), partial(_unary, low=-0.9, high=0.9)) for name in ("asin", "acos", "atanh")),
    backend("acosh", torch.acosh, partial(_unary, low=1.1, high=9)),
    *(backend(name, getattr(F, name), partial(_unary, options=options)) for name, options in _ACTIVATIONS.items()),
    backend("threshold", partial(F.threshold, threshold=0.5, value=-2.0), _unary),
    *(backend(name, getattr(torch, name), _SCALED, dtypes=_WITH_INTEGERS) for name in ("add", "sub", "rsub")),
    backend("mul", torch.mul, _NUMBERS, dtypes=_WITH_INTEGERS),
    backend("div", torch.div, partial(_binary, numbers=(2, -0.3), options=_ROUNDINGS)),
    backend(
        "arithmetic.scalar",
        lambda x, n: [*(op(x, n) for op in _ON_NUMBERS), aten.div.Scalar_mode(x, n, rounding_mode="floor")],
        lambda make: [Sample(make(*_SHAPE), 0.75), Sample(make(2, 3, 1, 1), -2)],
    ),
    *(backend(name, getattr(torch, name), _NUMBERS) for name in ("copysign", "fmod", "remainder")),
    backend("floor_divide", torch.floor_divide, _NUMBERS, differentiable=False),
    *(backend(name, getattr(torch, name), _binary, dtypes=_WITH_INTEGERS) for name in ("maximum", "minimum")),
    *(backend(name, getattr(torch, name), partial(_binary, numbers=(0.3,))) for name in ("clamp_min", "clamp_max")),
    backend("clamp", torch.clamp, _clamp, dtypes=_WITH_INTEGERS),
    backend("xlogy", torch.xlogy, lambda make: [Sample(make(*_SHAPE).relu(), make(3, 7, low=0.1, high=3))]),
    backend(
        "dropout.mask",
        aten.native_dropout_backward,
        lambda make: [Sample(make(*_SHAPE), make(*_SHAPE, dtype=torch.bool), 1.25)],
    ),
    backend("pow", torch.pow, _power),
    *(backend(name, getattr(torch, name), _ternary) for name in ("addcmul", "addcdiv")),
    backend("where", torch.where, _where, dtypes=_WITH_INTEGERS),
    backend("masked_fill", torch.masked_fill, _masked_fill, dtypes=_WITH_INTEGERS),
    *(
        backend(name, getattr(torch, name), _NUMBERS, dtypes=_WITH_INTEGERS)
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    ),
    *(
        backend(f"logical_{how}", getattr(torch, f"logical_{how}"), _binary, dtypes=(*FLOATS, torch.bool))
        for how in ("and", "or")
    ),
    backend("logical_not", torch.logical_not, _unary, dtypes=(*FLOATS, torch.bool)),
    backend("pointwise.chain", _chain, lambda make: [Sample(make(*_SHAPE), make(5, 1, 1), make(7))], weights=True),
]
