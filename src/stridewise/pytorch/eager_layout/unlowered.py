"""The rules of operators that have no lowering. Every other rule lies beside its lowering."""

import torch

from stridewise.layout import Layout, contiguous, elementwise, preserve
from stridewise.pytorch.eager_layout.common import into, iterate, over, preserving, tensor_operands
from stridewise.pytorch.eager_layout.table import SCALAR, Call, all_contiguous, converted, rule

rule(
    "acos acosh asin asinh atan atan2 atanh celu cosh erfc exp2 frac hardshrink lerp logit sinh softshrink tan "
    "hardshrink_backward softshrink_backward"
)(tensor_operands)
rule("special_xlog1py special_zeta")(over(0, 1))
rule("log_sigmoid_forward argmax argmin")(all_contiguous)
rule("zero nan_to_num deg2rad rad2deg frexp log_sigmoid_backward")(preserving)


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
        return into(preserve(x.layout), call, x.layout, exponent.layout)
    if x.dtype.is_floating_point and x.dtype != torch.float32:
        return elementwise(converted(x, call.dtype), iterate([2, exponent], call.dtype))
    return elementwise(converted(x, call.dtype), contiguous(exponent.layout.shape))


@rule("diagonal.default")
def _diagonal(call: Call) -> Layout:
    strides = call[0].layout.strides
    dims = (call["dim1"] or 0) % len(strides), (1 if call["dim2"] is None else call["dim2"]) % len(strides)
    kept = [stride for dim, stride in enumerate(strides) if dim not in dims]
    return Layout(call.shape, [*kept, sum(strides[dim] for dim in dims)])


@rule("unfold")
def _unfold(call: Call) -> Layout:
    strides, dim = list(call[0].layout.strides), call["dimension"]
    if not strides:
        return Layout(call.shape, [1])
    inside = strides[dim]
    strides[dim] *= call["step"]
    return Layout(call.shape, [*strides, inside])
