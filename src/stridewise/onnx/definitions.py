"""The standard's own definitions of operators in terms of others, for those that have no rule."""

from collections.abc import Sequence

import onnx
from onnx import defs, helper

from stridewise.ir.graph import Value
from stridewise.onnx.tensors import CODES

DEFINED = (
    *("AffineGrid", "CausalConvWithState", "CenterCropPad", "GroupedMatMul", "LinearAttention"),
    *("MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
)


def definition(node: onnx.NodeProto, opset: int, operands: Sequence[Value | None]) -> onnx.FunctionProto | None:
    """A function that does what this node does."""
    if not defs.has(node.op_type, opset):
        return None
    schema = defs.get_schema(node.op_type, opset)
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:  # type: ignore[attr-defined]
        types = [onnx.TypeProto() if x is None else _type(x) for x in operands]
        arguments = max(versions), node.SerializeToString(), [x.SerializeToString() for x in types]
        text = schema.get_context_dependent_function_with_opset_version(*arguments)  # type: ignore[attr-defined]
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        return None
    function = onnx.FunctionProto.FromString(text)
    del function.output[max(index for index, name in enumerate(node.output, 1) if name) :]
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function if function.node else None


def _type(x: Value) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(CODES[x.dtype], [size if type(size) is int else None for size in x.shape])
