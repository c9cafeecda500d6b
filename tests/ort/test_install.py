"""`install` changes the whole process, so each test has its own."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

from stridewise.codegen import host_target
from tests.onnx.support import model_of, node
from tests.ort.test_session import net

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")
PRELUDE = """
import sys, warnings
import numpy as np
import stridewise as sw
import stridewise.ort

x = np.ones((3, 4), np.float32)

def raises(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError("it did not raise")

def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    (warning,) = caught
    return result, str(warning.message)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "net.onnx").write_bytes(net())
    words = model_of([node("Identity", "x")], {"x": np.array(["a"], object)})
    (tmp_path / "words.onnx").write_bytes(words.SerializeToString())
    return lambda script: subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)], check=True, timeout=120, cwd=tmp_path
    )


def test_it_stands_in_where_there_is_no_real_one(run):
    run("""
    sys.modules["onnxruntime"] = None
    stridewise.ort.install(), stridewise.ort.install()
    import importlib.util, onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NotImplemented

    assert onnxruntime is stridewise.ort and importlib.util.find_spec("onnxruntime")
    session = onnxruntime.InferenceSession("net.onnx")
    assert session.run(["q"], {"x": x, "b": 2 * x, "i": [0]})[0].sum() == 24
    raises(InvalidArgument, lambda: session.run(None, {"x": x[0], "b": x, "i": [0]}))
    raises(NotImplemented, lambda: onnxruntime.InferenceSession("words.onnx"))
    """)


@pytest.mark.parametrize("first", ["", "import onnxruntime"])
def test_what_is_refused_goes_to_the_real_one(run, first):
    run(f"""
    {first}
    stridewise.ort.install()
    import onnxruntime as ort

    ort.disable_telemetry_events()
    ours = ort.InferenceSession("net.onnx", providers=ort.get_available_providers())
    assert ("onnxruntime.capi._pybind_state" in sys.modules) == {bool(first)}

    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, 4
    options.optimized_model_filepath = "optimised.onnx"
    session, why = warned(lambda: ort.InferenceSession("net.onnx", options))
    assert "optimized_model_filepath" in why and open("optimised.onnx") and isinstance(session, ort.InferenceSession)
    feed, y = dict(x=x, b=x, i=np.array([0])), np.zeros_like(x)
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value))
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding, ort.RunOptions())
    assert np.array_equal(y, ours.run(["y"], feed)[0])
    for each in (ours, session):
        error = raises(sw.Error, lambda: each.run(["k"], feed))
        assert isinstance(error, ort.capi.onnxruntime_pybind11_state.InvalidArgument)

    session, why = warned(lambda: ort.InferenceSession("words.onnx"))
    assert "string" in why and session.get_inputs()[0].type == "tensor(string)"
    from onnxruntime import datasets
    from onnxruntime.datasets import get_example
    assert datasets.get_example is get_example and ort.OrtDevice
    """)


def test_a_gpu_that_the_real_one_has_goes_to_it(run):
    run("""
    import onnxruntime as real
    from onnxruntime.capi import build_and_package_info

    build_and_package_info.package_name = "onnxruntime-gpu"
    real.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    real.InferenceSession = lambda path, options, providers, _: type('Session', (), {'asked': providers})()
    stridewise.ort.install()
    import onnxruntime as ort

    session, why = warned(lambda: ort.InferenceSession("net.onnx", providers=ort.get_available_providers()))
    assert "CUDA" in why and session.asked == real.get_available_providers()
    """)
