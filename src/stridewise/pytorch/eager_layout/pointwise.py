"""Elementwise operators, copies and factories."""

from collections.abc import Sequence
from typing import Any

import torch

from stridewise.compat.schemas import tensor_positions
from stridewise.layout import Layout, contiguous, elementwise, is_dense, is_empty, is_overlapping, preserve
from stridewise.pytorch.eager_layout.table import (
    SCALAR,
    Call,
    Rule,
    TensorMeta,
    all_contiguous,
    as_format,
    converted,
    requested,
    rule,
)


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    stand_ins = [
        torch.empty((0,) * min(x.layout.ndim, 1), dtype=x.dtype, device="meta") if isinstance(x, TensorMeta) else x
        for x in operands
    ]
    return torch.result_type(stand_ins[0], stand_ins[-1])


def _iterate(operands: Sequence[Any], dtype: torch.dtype) -> Layout:
    """One pass over `operands`. The CPU first copies those of another dtype, which can change their strides."""
    return elementwise(
        *(
            SCALAR if not isinstance(x, TensorMeta) else converted(x, dtype) if x.device.type == "cpu" else x.layout
            for x in operands
        )
    )


def _over(*positions: int) -> Rule:
    """The rule of an operator that iterates over these arguments, in this order."""
    return lambda call: _iterate([call[i] for i in positions if call[i] is not None], call.dtype)


def tensor_operands(call: Call) -> Layout:
    """The rule of every pointwise operator without one of its own."""
    return _iterate([call[i] for i in tensor_positions(call.op)], call.dtype)


# Those that we lower are named, because which operators have the tag `pointwise` differs between torch's releases.
rule(
    "acos acosh addcdiv addcmul asin asinh atan atan2 atanh bitwise_not ceil celu clamp clamp_max clamp_min cos cosh "
    "elu erf erfc exp exp2 expm1 floor frac gelu hardshrink hardsigmoid leaky_relu lerp log log10 log1p log2 logit "
    "maximum minimum mish neg pow reciprocal relu round rsqrt sgn sigmoid sign silu sin sinh softplus softshrink sqrt "
    "tan tanh threshold trunc gelu_backward sigmoid_backward tanh_backward "
    "hardswish elu_backward hardsigmoid_backward hardshrink_backward softshrink_backward softplus_backward "
    "hardtanh_backward hardswish_backward mish_backward silu_backward"
)(tensor_operands)
rule(
    "add sub mul div floor_divide copysign fmod remainder xlogy bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift __lshift__ __rshift__ special_xlog1py special_zeta"
)(_over(0, 1))
rule("rsub threshold_backward leaky_relu_backward")(_over(1, 0))
rule("clamp.Tensor")(_over(0, 1, 2))
rule("masked_fill pow.Scalar log_sigmoid_forward")(all_contiguous)


@rule("eq ne lt le gt ge logical_and logical_or logical_xor")
def _comparison(call: Call) -> Layout:
    operands = call[0], call[1]
    if all(is_dense(x.layout) for x in operands if isinstance(x, TensorMeta)):  # then a copy changes nothing
        return _iterate(operands, call.dtype)
    return _iterate(operands, _common_dtype(operands))


@rule("isnan isposinf isneginf signbit logical_not abs")
def _unconverted(call: Call) -> Layout:
    return elementwise(call[0].layout)


@rule("where.self")
def _where(call: Call) -> Layout:
    return elementwise(call[0].layout, converted(call[1], call.dtype), converted(call[2], call.dtype))


@rule("clone _to_copy empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def _like(call: Call) -> Layout:
    return requested(call[0].layout, call["memory_format"])


@rule("hardtanh fill zero nan_to_num deg2rad rad2deg frexp flip log_sigmoid_backward")
def _preserving(call: Call) -> Layout:
    return preserve(call[0].layout)


@rule("isinf")
def _isinf(call: Call) -> Layout:
    x = call[0]
    return elementwise(elementwise(x.layout), SCALAR) if x.dtype.is_floating_point else preserve(x.layout)


@rule("complex polar")
def _from_parts(call: Call) -> Layout:
    return elementwise(call[0].layout, call[1].layout)


@rule("ldexp.Tensor")
def _ldexp(call: Call) -> Layout:
    x, exponent = call[0], call[1]
    if x.dtype.is_floating_point and not exponent.dtype.is_floating_point:
        return _into(preserve(x.layout), call, x.layout, exponent.layout)
    if x.dtype.is_floating_point and x.dtype != torch.float32:
        return elementwise(converted(x, call.dtype), _iterate([2, exponent], call.dtype))
    return elementwise(converted(x, call.dtype), contiguous(exponent.layout.shape))


def _into(output: Layout, call: Call, *operands: Layout) -> Layout:
    """A pass that writes to `output`, which eager replaces if broadcasting has made the result larger."""
    return output if output.shape == call.shape else elementwise(*operands)


@rule("_prelu_kernel")
def _prelu(call: Call) -> Layout:
    return _into(preserve(call[0].layout), call, call[0].layout, call[1].layout)


rule("_prelu_kernel_backward")(_over(1, 2, 0))


@rule("native_dropout")
def _dropout(call: Call) -> list[Layout]:
    input = call[0].layout
    mask = preserve(input)
    return [input if is_empty(input) else elementwise(input, mask), mask]


@rule("native_dropout_backward")
def _dropout_backward(call: Call) -> Layout:
    return elementwise(_iterate([call[0], call[1]], call.dtype), SCALAR)


@rule("copy slice_scatter select_scatter diagonal_scatter as_strided_scatter")
def _destination(call: Call) -> Layout:
    """These stand for writes in place, so even the gaps in the destination's strides survive."""
    layout = call[0].layout
    return preserve(layout) if is_overlapping(layout) else layout


@rule("empty zeros ones full rand randn arange scalar_tensor new_empty new_zeros new_ones new_full")
def _factory(call: Call) -> Layout:
    return as_format(call["memory_format"])(call.shape)
