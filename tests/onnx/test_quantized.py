"""Files as ONNX Runtime's quantiser writes them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from stridewise.ir.ops import Conv, Linear
from tests.onnx.support import assert_close, model_of, node, on_onnxruntime, random, run, saved, steps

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


@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "zeros", "settings"),
    [
        ("MatMulInteger", (3, 500), (500, 7), (), {}),
        ("MatMulInteger", (3, 3000), (3000, 19), (), {}),
        ("MatMulInteger", (3, 3000), (3000, 7), (7,), {}),
        ("MatMulInteger", (2, 3, 3000), (2, 3000, 7), (), {}),
        ("ConvInteger", (1, 256, 9, 9), (16, 256, 3, 3), (), {"pads": [1] * 4}),
        ("ConvInteger", (1, 256, 4, 4), (4, 128, 3, 3), (), {"group": 2}),
        ("ConvInteger", (1, 4, 31, 32), (4, 1, 31, 31), (), {"group": 4}),
    ],
)
def test_sums_that_all_but_cancel_against_the_weights_zero_point(tmp_path, op, x_shape, w_shape, zeros, settings):
    """A few weights lie too far from their zero point for int8 to hold the difference."""
    draw = np.random.default_rng(0)
    inputs, w = {"x": draw.integers(240, 256, x_shape, np.uint8)}, draw.integers(249, 252, w_shape, np.uint8)
    w.flat[::997] = 0
    nodes = [node(op, "x,w,,zero", "sums", **settings), node("Cast", "sums", to=onnx.TensorProto.FLOAT)]
    path = saved(model_of(nodes, inputs, outputs=["sums", "y"], w=w, zero=np.full(zeros, 250, np.uint8)), tmp_path)
    assert_close(run(path, inputs), on_onnxruntime(path, inputs), tolerance=0)
    assert len(w_shape) == 3 or any(getattr(step.anchor, "zero_point", False) for step in steps(path, inputs))


def test_a_requantised_product_starts_from_exact_sums(tmp_path):
    w = np.repeat(np.uint8([[249], [251]]), 15000, 0).repeat(8, 1)
    w[0] += np.arange(8, dtype=np.uint8) - 4
    inputs = {"x": np.full((1, 30000), 251, np.uint8)}
    nodes = [node("QLinearMatMul", "x,one,none,w,one,zero,step,middle")]
    zeros = {"none": np.uint8(0), "zero": np.uint8(250), "middle": np.uint8(128)}
    path = saved(model_of(nodes, inputs, w=w, one=1.0, step=251 / 16, **zeros), tmp_path)
    assert run(path, inputs)[0].tolist() == [list(range(64, 192, 16))]
