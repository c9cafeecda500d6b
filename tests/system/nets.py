"""A small ONNX model that asks much of the system: weights to read, threads, open sizes and the C library's maths."""

import numpy as np
import onnx
import onnx.parser

TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[{n}, 8, 40, 40] x) => (float[{n}, 8, 40, 40] y, double[{n}, 8, 40, 40] z) {{
    y = Conv(x, w)
    wide = Cast<to = 11>(y)
    z = Tanh(wide)
}}
"""


def weight(seed=0):
    return np.random.default_rng(seed).integers(-2, 3, (8, 8, 1, 1)).astype(np.float32)


def net(seed=0, batch="N"):
    model = onnx.parser.parse_model(TEXT.format(n=batch))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight(seed), "w"))
    return model


def image(batch=3):
    """Its products with the weights are exact."""
    return np.random.default_rng(1).integers(-8, 9, (batch, 8, 40, 40)).astype(np.float32) / 16


def assert_right(outputs, x, seed=0):
    y = np.einsum("oc,nchw->nohw", weight(seed)[..., 0, 0], x)
    np.testing.assert_array_equal(outputs[0], y)
    np.testing.assert_allclose(outputs[1], np.tanh(y.astype(float)), rtol=1e-14)
