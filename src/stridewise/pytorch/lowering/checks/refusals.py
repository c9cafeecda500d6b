"""What eager refuses, we refuse.

Capture checks shapes, but not all that a real kernel does: that a number fits its dtype, or that two dtypes go
together. So an unusual call is put to ATen once, on tensors of a few zeros.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stridewise.compat.capture import unwatched
from stridewise.compat.schemas import Operator, operator_name
from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import ArgumentError, DimensionError, DTypeError, ShapeError, UnsupportedError
from stridewise.ir.graph import Value
from stridewise.ir.types import FLOATS, DType, Shape
from stridewise.layout.symbolic import holds, substituted, typical

_FITS_EVERY_FLOAT = 65504
_NARROW = {DType.int8, DType.uint8, DType.int16, DType.float16}
_LIMITS = (-65505, -32769, -129, -1, 127, 255, 32767, 65504)
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")  # these get ones, since integers do not divide by zero
_OURS = {NotImplementedError: UnsupportedError, IndexError: DimensionError, ValueError: ArgumentError}


class _Zeros(NamedTuple):
    shape: Shape
    dtype: DType


class _Number(NamedTuple):
    """As a key, it tells 1 from 1.0 and True."""

    kind: type
    value: Any


def _small(sizes: Sequence[int]) -> Shape:
    """One element would not do: ATen fills that without a check."""
    return tuple(max(min(size, 2), 0) for size in typical(tuple(sizes)))


def _resized(args: Sequence[Any]) -> Sequence[Any]:
    return args[0], _small(args[1]), *args[2:]


def _regrouped(args: Sequence[Any]) -> Sequence[Any]:
    shape = _small(args[0].shape)
    return *args[:3], *shape[:2], torch.Size(shape[2:]).numel(), 1, *args[7:]


# Beside the pointwise operators: how the arguments of each are made to fit small tensors.
_FITTED: dict[str, Callable[[Sequence[Any]], Sequence[Any]]] = {
    **dict.fromkeys(("full_like", "fill", "scalar_tensor", "masked_fill", "where", "addmm", "baddbmm"), tuple),
    **dict.fromkeys(("elu_backward", "leaky_relu_backward", "_prelu_kernel", "linalg_vector_norm"), tuple),
    **dict.fromkeys(("mse_loss", "huber_loss", "smooth_l1_loss", "nll_loss_forward", "nll_loss2d_forward"), tuple),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits", "_weight_norm_interface"), tuple),
    **dict.fromkeys(("_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional"), tuple),
    **dict.fromkeys(("_native_batch_norm_legit", "threshold", "hardtanh", "leaky_relu", "elu", "softplus"), tuple),
    **dict.fromkeys(("new_full", "constant_pad_nd", "native_layer_norm"), _resized),
    "native_group_norm": _regrouped,
}


def _is_usual(arguments: Sequence[Any]) -> bool:
    dtypes = {x.dtype for x in arguments if isinstance(x, Value)}
    numbers = (n for n in arguments if isinstance(n, int | float))
    return len(dtypes) == 1 and dtypes <= FLOATS and all(0 <= n <= _FITS_EVERY_FLOAT for n in numbers)


def _stand_in(number: Any, is_narrow: bool) -> Any:
    """For an open number. Only a narrow dtype could refuse another of its values."""
    for limit in _LIMITS if is_narrow else ():
        holds(number > limit)
    return number.example


def _described(argument: Any) -> Any:
    if isinstance(argument, Value):
        return _Zeros(_small(argument.shape), argument.dtype)
    if isinstance(argument, int | float):
        return _Number(float if isinstance(argument, float) else type(argument), argument)
    return tuple(argument) if isinstance(argument, list) else argument


@functools.lru_cache(maxsize=1024)
def _refusal(op: Operator, device: str, names: tuple[str, ...], *described: Any) -> tuple[type, str] | None:
    divides = operator_name(op).partition(".")[0] in _DIVISIONS

    def made(argument: Any) -> Any:
        if isinstance(argument, _Zeros):
            return torch.full(argument.shape, int(divides), dtype=TO_TORCH[argument.dtype], device=device)
        return argument.kind(argument.value) if isinstance(argument, _Number) else argument

    with unwatched(), torch.autocast(torch.device(device).type, enabled=False):
        arguments, count = list(map(made, described)), len(described) - len(names)
        try:
            op(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))
        except (RuntimeError, IndexError, ValueError) as error:
            kind = _OURS.get(type(error), DTypeError if "type" in str(error) else ShapeError)
            return kind, str(error).partition("\n")[0]
    return None


def check_with_aten(
    op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], dtypes: Sequence[DType | None], device: str
) -> None:
    """Raise what eager would for these dtypes and numbers. Tensors are values; `dtypes` are the results'."""
    name = operator_name(op).partition(".")[0]
    if op.namespace != "aten" or (name not in _FITTED and torch.Tag.pointwise not in op.tags):
        return
    if _is_usual([*args, *kwargs.values()]) and "dtype" not in kwargs:
        return
    if device != "cpu" and not torch.cuda.is_available():  # a plan that is only looked at
        return
    arguments = (*_FITTED.get(name, tuple)(args), *kwargs.values())
    is_narrow = name in _FITTED and not _NARROW.isdisjoint(dtypes)
    arguments = substituted(arguments, lambda number: _stand_in(number, is_narrow))
    if refusal := _refusal(op, device, tuple(kwargs), *map(_described, arguments)):
        raise refusal[0](f"{name.lstrip('_')}: {refusal[1]}")
