"""Builds small ONNX files, and runs them on our kernels and on ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.ir.passes.pipeline import optimized
from stridewise.linking.constants import is_constant
from stridewise.onnx import OnnxModel
from stridewise.planning.choice import Planner
from stridewise.planning.filters import Settings
from stridewise.planning.schedule import Schedule

onnxruntime.disable_telemetry_events()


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


def steps(path, inputs):
    """The problems that a call solves."""
    return planned(OnnxModel(path).trace([x.shape for x in inputs.values()]).graph)


def planned(graph):
    schedule = Schedule(optimized(graph), Planner(sw.Policy(fallback=False), Settings(2)), 2)
    return [p.problem for p in schedule.planned if not is_constant(p.step)]


def run(path, inputs):
    """As a saved model, which gives bfloat16 as float32."""
    result = Path(path).with_suffix(".stridewise")
    sw.export(path, inputs, result, targets=host_target().name, threads=2)
    outputs = sw.load(result, threads=2)(**inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def session_of(source):
    """ONNX Runtime's for a path or a model: unoptimised, so that each node means what it says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def on_onnxruntime(path, inputs):
    return session_of(path).run(None, inputs)


def assert_close(results, expected, tolerance=1e-5):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def agrees(model, inputs, folder, tolerance=1e-5):
    """Check the model against ONNX Runtime, and give its path."""
    path = saved(model, folder)
    assert_close(run(path, inputs), on_onnxruntime(path, inputs), tolerance)
    return path
