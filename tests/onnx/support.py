"""Builds small ONNX files, and runs them on our kernels and on ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

import stridewise as sw
from stridewise.engines import registered
from stridewise.engines.dtypes import TO_TORCH
from stridewise.ir.arrays import NUMPY
from stridewise.ir.passes.pipeline import optimized
from stridewise.linking.constants import is_constant
from stridewise.onnx import OnnxModel
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable

KERNELS = sw.Policy(fallback=False)
# The operators' references: as good a test of a rule, with nothing to compile.
REFERENCES = sw.Policy(exclude_engines=[engine.name for engine in registered() if engine.name != "aten"])


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by commas, and an empty one skips an input."""
    return helper.make_node(op, inputs.split(",") if inputs else [], outputs.split(","), **attributes)


def model_of(nodes, inputs, opset=17, outputs=None, functions=(), **constants):
    """By default the outputs are all that no node reads. Python's floats are stored as float32."""
    read = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        map(helper.make_empty_tensor_value_info, outputs or [y for n in nodes for y in n.output if y not in read]),
        [
            numpy_helper.from_array(np.asarray(x, np.float32 if isinstance(x, float) else None), name)
            for name, x in constants.items()
        ],
    )
    opsets = {"": opset} | {each.domain: 1 for each in nodes if each.domain}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports, functions=functions)


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def _tensor(array, dtype):
    wide = array.astype(np.float32) if dtype == "bfloat16" else array.copy()
    return torch.from_numpy(wide).to(TO_TORCH[dtype]).reshape(array.shape)


def _array(tensor, dtype):
    return (tensor.float() if dtype == "bfloat16" else tensor).numpy().astype(NUMPY[dtype])


def planned(path, inputs, policy=KERNELS):
    traced = OnnxModel(path).trace([x.shape for x in inputs.values()])
    return traced, Executable(optimized(traced.graph), policy)


def steps(path, inputs):
    """The problems that a call solves."""
    return [p.problem for p in planned(path, inputs)[1].planned if not is_constant(p.step)]


def run(path, inputs, policy=KERNELS):
    traced, executable = planned(path, inputs, policy)
    given = [value for value in traced.graph.inputs if not value.constant]
    tensors = [_tensor(x, value.dtype) for x, value in zip(inputs.values(), given, strict=True)]
    weights = WeightSet([_tensor(array, value.dtype) for value, array in traced.weights.items()])
    results = executable.run(tensors, weights)
    return [_array(y, value.dtype) for y, (value, _) in zip(results, traced.graph.outputs, strict=True)]


def on_onnxruntime(path, inputs):
    """Unoptimised, so that each node means what it says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)


def assert_close(results, expected, tolerance=1e-5):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def agrees(model, inputs, folder, policy=KERNELS, tolerance=1e-5):
    """Check the model against ONNX Runtime, and give its path."""
    path = saved(model, folder)
    assert_close(run(path, inputs, policy), on_onnxruntime(path, inputs), tolerance)
    return path
