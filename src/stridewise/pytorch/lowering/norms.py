"""Batch, instance, group, layer and weight norm."""

from collections.abc import Sequence
from typing import Any

from stridewise.errors import ShapeError
from stridewise.ir.builders import norms
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.layout import Format, Layout, contiguous, is_channels_last, is_contiguous, preserve, suggested_format
from stridewise.layout.symbolic import must, same
from stridewise.pytorch.eager_layout.common import follow_first
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.table import Lowering, lowers, not_floating


@lowers("_native_batch_norm_legit_no_training", unless=not_floating)
def batch_norm_inference(
    g: Lowering,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> list[Value]:
    y = norms.batch_norm(g, x, mean, variance, weight, bias, eps)
    return [y, *(g.full((0,), 0, dtype or x.dtype) for dtype in g.dtypes[1:3])]


def _statistics_dtype(captured: DType | None, x: Value, *parameters: Value | None) -> DType:
    """ATen keeps statistics in the parameters' type, which may be float32 beside an input of half precision.

    On a CPU capture gives them the input's type even then, and a mean so rounded would spoil the gradients.
    """
    own = next((parameter.dtype for parameter in parameters if parameter is not None), x.dtype)
    return own if captured is None or own.size > captured.size else captured


@lowers("_native_batch_norm_legit_functional", unless=not_floating)
def batch_norm(
    g: Lowering,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """y, the batch's mean and 1 / sqrt(variance + eps), then the new running statistics if there are any."""
    running = [] if running_mean is None or running_var is None else [running_mean, running_var]
    if not training:
        if not running:
            raise ShapeError("batch_norm: running_mean and running_var are needed outside training")
        return [*batch_norm_inference(g, x, weight, bias, running[0], running[1], momentum, eps), *running]
    y, mean, factor, *running = norms.batch_norm_training(g, x, running, weight, bias, momentum, eps)
    dtype = _statistics_dtype(g.dtypes[1], x, weight, bias, *running)
    return [y, g.cast(mean, dtype), g.cast(factor, dtype), *running]


@lowers("_native_batch_norm_legit.no_stats", unless=not_floating)
def _batch_norm_untracked(g: Lowering, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> list[Value]:
    return batch_norm(g, x, weight, bias, None, None, *rest)


def packed_format(layout: Layout) -> Format | None:
    if is_contiguous(layout):
        return Format.CONTIGUOUS
    return Format.CHANNELS_LAST if layout.ndim in (4, 5) and is_channels_last(layout) else None


@rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional"
)
def _batch_norm_strides(call: Call) -> list[Layout]:
    input = call["input"].layout
    updates = len(call.results) == 5  # then it works on copies of the running statistics, and returns them
    vectors = [call["weight"], call["bias"]] + ([] if updates else [call["running_mean"], call["running_var"]])
    fast = packed_format(input) if all(v is None or is_contiguous(v.layout) for v in vectors) else None
    layouts = [(fast or suggested_format(input))(input.shape), *map(contiguous, call.shapes[1:3])]
    if updates:
        layouts += [preserve(call["running_mean"].layout), preserve(call["running_var"].layout)]
    return layouts


@lowers("native_group_norm", unless=not_floating)
def _group_norm(
    g: Lowering, x: Value, weight: Value | None, bias: Value | None, n: int, c: int, area: int, groups: int, eps: float
) -> list[Value]:
    if not must(x.numel == n * c * area):
        raise ShapeError(f"group_norm: input {list(x.shape)} is not {n} samples of {c} channels of {area} elements")
    source = x if same(x.shape[:2], (n, c)) else g.reshape(x, (n, c, area))
    y, mean, factor = norms.group_norm(g, source, groups, weight, bias, eps)
    dtype = _statistics_dtype(g.dtypes[1], x, weight, bias)
    return [g.reshape(y, x.shape), *(g.reshape(g.cast(s, dtype), (n, groups)) for s in (mean, factor))]


rule("native_group_norm")(follow_first)


@lowers("_weight_norm_interface", unless=not_floating)
def _weight_norm(g: Lowering, v: Value, gain: Value, dim: int = 0) -> list[Value]:
    w, norm = norms.weight_norm(g, v, gain, dim)
    return [w, g.reshape(g.cast(norm, g.dtypes[1] or norm.dtype), gain.shape)]


@rule("_weight_norm_interface")
def _weight_norm_strides(call: Call) -> list[Layout]:
    return [contiguous(call.shape), call["g"].layout]


@lowers("native_layer_norm", unless=not_floating)
def _layer_norm(
    g: Lowering, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    y, *statistics = norms.layer_norm(g, x, shape, weight, bias, eps)
    kept = (*x.shape[: x.ndim - len(shape)], *[1] * len(shape))
    dtypes = [
        _statistics_dtype(dtype or s.dtype, x, weight, bias) for s, dtype in zip(statistics, g.dtypes[1:], strict=True)
    ]
    return [y, *(g.reshape(g.cast(s, dtype), kept) for s, dtype in zip(statistics, dtypes, strict=True))]
