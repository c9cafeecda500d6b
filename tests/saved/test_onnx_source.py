"""Exporting ONNX files, which needs no torch."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

import stridewise as sw
from stridewise.codegen import host_target

HERE = host_target() and host_target().name
pytestmark = pytest.mark.skipif(HERE is None, reason="no kernels on this platform")


def written(folder, text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def saved(source, example=None, **options):
    sw.export(source, example, source.with_name("net.stridewise"), targets=HERE, **options)
    return sw.load(source.with_name("net.stridewise"))


def test_torch_is_never_imported(tmp_path):
    path = written(tmp_path, "(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([1, 2]))
    script = f"""if True:
        import sys, numpy as np, stridewise as sw
        sw.export({str(path)!r}, None, "net", targets={HERE!r}, c_name="net")
        assert sw.load("net")(np.float32([3, 5])).tolist() == [4, 7]
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            sw.export("net.pt2", None, "net")
        except sw.Error as error:
            print(error)
    """
    assert "stridewise[torch]" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_a_huge_example_is_refused_with_the_limit(tmp_path):
    path = written(tmp_path, "(float[n, m] x) => (float[n, m] y) { y = Relu(x) }")
    one = np.ones((1, 1), np.float32)
    for example, options in ((np.broadcast_to(one, (1 << 20, 1 << 20)), {}), (one, {"batch_sizes": [1 << 50]})):
        with pytest.raises(sw.Error, match="the limit is 16 GiB"):
            saved(path, example, **options)


def test_the_name_of_a_size_is_escaped(tmp_path):
    path = written(tmp_path, "(float[n] x) => (float[n] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n\x1b[31m"
    onnx.save(model, path)
    for example in (None, (), np.zeros(2), np.zeros((2, 2), np.float32)):
        with pytest.raises(sw.Error, match=r"n\\x1b") as caught:
            saved(path, example)
        assert str(caught.value).isprintable()
