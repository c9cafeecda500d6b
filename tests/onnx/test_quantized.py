"""Files as ONNX Runtime's quantiser writes them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from stridewise.ir.ops import Conv, Linear
from tests.onnx.support import model_of, node, on_onnxruntime, random, run, steps

INPUTS = {"x": random(2, 8, 10, 10)}


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    nodes = [
        node("Conv", "x,w1,b1", "a", pads=[1, 1, 1, 1]),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "c,w2", "d"),
        node("Sigmoid", "d", "gate"),
        node("Mul", "d,gate", "e"),
        node("Add", "c,e", "f"),
        node("AveragePool", "f", "g", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        node("LeakyRelu", "g", "h", alpha=0.1),
        node("Concat", "f,h", "i", axis=1),
        node("GlobalAveragePool", "i", "j"),
        node("Flatten", "j", "k"),
        node("Gemm", "k,w3,b3", "l", transB=1),
        node("MatMul", "l,w4", "m"),
        node("Softmax", "m", "y"),
    ]
    shapes = {"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (12, 32), "b3": (12,), "w4": (12, 6)}
    model = model_of(nodes, INPUTS, outputs=["m", "y"], **{name: random(*shape) / 6 for name, shape in shapes.items()})
    path = tmp_path_factory.mktemp("float") / "model.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


class _Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([INPUTS])

    def get_next(self):
        return next(self._batches, None)


def _check(path, products):
    found = [step.anchor for step in steps(path, INPUTS) if isinstance(step.anchor, Conv | Linear)]
    assert len(found) >= 4 and sum(op.zero_point for op in found) >= products
    for got, want in zip(run(path, INPUTS), on_onnxruntime(path, INPUTS), strict=True):
        two_steps = 2.01 * max(np.ptp(want), 1) / 255
        np.testing.assert_allclose(got, want, atol=two_steps, rtol=0)


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [("QDQ", "QInt8", True), ("QDQ", "QUInt8", False), ("QOperator", "QUInt8", True)],
)
def test_static(float_file, tmp_path, form, activations, per_channel):
    path = tmp_path / "model.onnx"
    settings = {
        "per_channel": per_channel,
        "reduce_range": True,
        "activation_type": quantization.QuantType[activations],
    }
    quantization.quantize_static(float_file, path, _Reader(), quantization.QuantFormat[form], **settings)
    _check(path, products=4)


def test_dynamic(float_file, tmp_path):
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(float_file, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True)
    _check(path, products=4)


def test_integer_sums_keep_every_digit(tmp_path):
    inputs = {"a": np.full((1, 4001), 255, np.uint8)}
    model = model_of([node("MatMulInteger", "a,b")], inputs, b=np.full((4001, 2), 127, np.int8))
    onnx.save(model, tmp_path / "model.onnx")
    assert run(tmp_path / "model.onnx", inputs)[0].tolist() == [[4001 * 255 * 127] * 2]
