"""The same calls on `stridewise.ort` and on ONNX Runtime give the same results, and errors that are caught alike."""

import pickle
import queue
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import stridewise as sw
from stridewise import ort
from stridewise.codegen import host_target
from tests.onnx.support import assert_close, model_of, node, random

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")
X = random(3, 4)
FEED = {"x": X, "i": np.array([2, 0]), "b": random(3, 4, seed=1)}


def net():
    """`w` is an initializer that a call may override."""
    model = model_of([node("Add", "x,w", "y"), node("Gather", "w,i", "z"), node("Mul", "x,b", "q")], {}, w=X[0])
    shapes = {"x": ["n", 4], "i": [None], "b": ["n", 4], "w": [4], "y": ["n", 4], "z": [None], "q": ["n", 4]}
    infos = [
        helper.make_tensor_value_info(name, TensorProto.INT64 if name == "i" else TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    ]
    del model.graph.output[:]
    model.graph.input.extend(infos[:4])
    model.graph.output.extend(infos[4:])
    model.producer_name, model.doc_string, model.graph.doc_string = "tests", "a model", "a graph"
    helper.set_model_props(model, {"characters": "a\nß"})
    return model.SerializeToString()


def mystery():
    return model_of([node("Mystery", "x", domain="own")], {"x": X}).SerializeToString()


def options(module, **values):
    result = module.SessionOptions()
    for name, value in {"log_severity_level": 4, **values}.items():
        setattr(result, name, value)
    return result


@pytest.fixture(scope="module")
def sessions():
    return {m: m.InferenceSession(net(), options(m), providers=["CPUExecutionProvider"]) for m in (ort, onnxruntime)}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        assert_close([ours], [theirs])
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def terminating(m):
    result = m.RunOptions()
    result.terminate = True
    return result


def tuned(m):
    result = options(
        m,
        intra_op_num_threads=1,
        inter_op_num_threads=2,
        enable_cpu_mem_arena=False,
        use_deterministic_compute=True,
        execution_mode=m.ExecutionMode.ORT_PARALLEL,
        graph_optimization_level=m.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    )
    result.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return result


def sized(m):
    result = options(m)
    result.add_free_dimension_override_by_name("n", 3)
    return m.InferenceSession(net(), result)


def bound(m, session, rows=3):
    """Run twice, with a write to the input in between."""
    x, y, q, binding = X.copy(), np.zeros((rows, 4), np.float32), np.zeros((3, 4), np.float32), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("i", FEED["i"])
    binding.bind_ortvalue_input("b", m.OrtValue.ortvalue_from_numpy(FEED["b"]))
    binding.bind_output("z")
    binding.bind_ortvalue_output("y", m.OrtValue.ortvalue_from_numpy(y))
    binding.bind_output("q", "cpu", 0, np.float32, q.shape, q.ctypes.data)
    session.run_with_iobinding(binding)
    x *= 2
    session.run_with_iobinding(binding)
    return y, q, binding.copy_outputs_to_cpu(), [value.shape() for value in binding.get_outputs()]


def value_facts(m, _):
    value, blank = m.OrtValue.ortvalue_from_numpy(x := X.copy()), m.OrtValue.ortvalue_from_shape_and_type([2], np.int64)
    value.update_inplace(-X)
    facts = "shape data_type element_type device_name is_tensor tensor_size_in_bytes"
    return x, value.numpy(), [getattr(v, fact)() for v in (value, blank) for fact in facts.split()]


def later(m, _):
    session, results = m.InferenceSession(net(), options(m, intra_op_num_threads=2)), queue.Queue()
    session.run_async(["y"], FEED, lambda *given: results.put(given), "mine")
    return results.get(timeout=60)


def defaults(kind):
    names = getattr(ort, kind)._DEFAULTS
    return lambda m, _: [getattr(value := getattr(getattr(m, kind)(), name), "name", value) for name in names]


def feeding(**changes):
    return lambda m, s: s.run(None, FEED | changes)


ANSWERS = {
    "all": feeding(),
    "named": lambda m, s: [s.run(names, FEED) for names in (["q", "y"], ("z",), [], ["z", "z"])],
    "keywords": lambda m, s: s.run(output_names=["y"], input_feed=FEED, run_options=m.RunOptions()),
    "lists": feeding(x=X.tolist(), i=[1.5], b=list(X.astype(float))),
    "empty": feeding(x=X[:0], i=[], b=X[:0]),
    "strided": feeding(x=random(4, 3).T, b=X[::-1]),
    "one name, two sizes": feeding(b=X[:1]),
    "overridden": lambda m, s: (s.run(None, FEED | {"w": X[1]}), s.run(None, FEED)),
    "a value as input": lambda m, s: s.run(None, FEED | {"x": m.OrtValue.ortvalue_from_numpy(X)}),
    "values": lambda m, s: [
        y.numpy() for y in s.run_with_ort_values(["q"], {k: m.OrtValue.ortvalue_from_numpy(x) for k, x in FEED.items()})
    ],
    "value facts": value_facts,
    "bound": bound,
    "later": later,
    "ports": lambda m, s: [
        (x.name, x.type, x.shape, str(x)) for x in s.get_inputs() + s.get_outputs() + s.get_overridable_initializers()
    ],
    "metadata": lambda m, s: [getattr(s.get_modelmeta(), n) for n in dir(onnxruntime.ModelMetadata) if n[0] != "_"],
    "providers": lambda m, s: (s.get_providers(), s.get_provider_options(), m.get_available_providers()[-1]),
    "session defaults": defaults("SessionOptions"),
    "run defaults": defaults("RunOptions"),
    "tuned": lambda m, s: m.InferenceSession(net(), tuned(m), [("CPUExecutionProvider", {})]).run(None, FEED),
    "entry": lambda m, s: tuned(m).get_session_config_entry("session.intra_op.allow_spinning"),
    "sized": lambda m, s: (sized(m).get_inputs()[0].shape, sized(m).run(None, FEED)),
}
ERRORS = {
    "missing input": lambda m, s: s.run(None, {"x": X}),
    "misnamed input": lambda m, s: s.run(None, {"x": X, "b": X, "k": X}),
    "extra input": feeding(k=X),
    "none": feeding(x=None),
    "dtype": feeding(x=X.astype(float)),
    "strings": feeding(x=X.astype(str)),
    "rank": feeding(x=X[0]),
    "size": feeding(x=X[:, :2]),
    "overridden size": feeding(w=X[0, :2]),
    "no broadcast": feeding(b=X[:2]),
    "index": feeding(i=np.array([9])),
    "tuple": feeding(i=(1,)),
    "number": feeding(i=np.int64(1)),
    "ragged": feeding(x=[[1], [1, 2]]),
    "no dictionary": lambda m, s: s.run(None, [X, X, X]),
    "output": lambda m, s: s.run(["x"], FEED),
    "one name": lambda m, s: s.run("y", FEED),
    "terminated": lambda m, s: s.run(None, FEED, terminating(m)),
    "sized": lambda m, s: sized(m).run(None, FEED | {"x": X[:2], "b": X[:2]}),
    "bound size": lambda m, s: bound(m, s, rows=2),
    "bound name": lambda m, s: s.io_binding().bind_cpu_input("k", X),
    "nothing bound": lambda m, s: s.run_with_iobinding(s.io_binding()),
    "no file": lambda m, s: m.InferenceSession("no such file.onnx"),
    "no model": lambda m, s: m.InferenceSession(b"junk"),
    "no bytes": lambda m, s: m.InferenceSession(b""),
    "proto": lambda m, s: m.InferenceSession(onnx.load_from_string(net())),
    "operator": lambda m, s: m.InferenceSession(mystery(), options(m)),
    "option's name": lambda m, s: options(m, threads=1),
    "option's type": lambda m, s: options(m, intra_op_num_threads="2"),
    "level": lambda m, s: options(m, graph_optimization_level=1),
    "entry": lambda m, s: options(m).get_session_config_entry("absent"),
    "pickle": lambda m, s: pickle.dumps(s),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_results_agree(sessions, name):
    assert_same(*(ANSWERS[name](*pair) for pair in sessions.items()))


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_caught_alike(sessions, name):
    with pytest.raises(Exception) as theirs:
        ERRORS[name](onnxruntime, sessions[onnxruntime])
    with pytest.raises(theirs.type) as ours:
        ERRORS[name](ort, sessions[ort])
    own = getattr(ort.capi.onnxruntime_pybind11_state, theirs.type.__name__, theirs.type)
    for error in (ours.value, pickle.loads(pickle.dumps(ours.value))):
        assert isinstance(error, sw.Error)
        assert isinstance(error, own)


@pytest.mark.parametrize("values", [{"enable_profiling": True}, {"optimized_model_filepath": "out.onnx"}])
def test_an_option_that_cannot_be_honoured_is_an_error(values):
    with pytest.raises(sw.Error, match=next(iter(values))):
        ort.InferenceSession(net(), options(ort, **values))


def test_a_provider_that_is_not_there_costs_a_warning(sessions, tmp_path):
    (tmp_path / "net").write_bytes(net())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ort.InferenceSession(tmp_path / "net", providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert [("CUDA" in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    assert_same(session.run(None, FEED), sessions[onnxruntime].run(None, FEED))
