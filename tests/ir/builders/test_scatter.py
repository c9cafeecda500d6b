"""ONNX's scatters, at indices that arrive with the call. The operator database has torch's."""

import numpy as np
import pytest

import stridewise as sw
from tests.onnx.support import agrees, model_of, node, random, run, saved

REDUCTIONS = ["none", "add", "mul", "max", "min"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_elements_with_many_updates_each(tmp_path, reduction):
    indices = np.random.default_rng(0).integers(-2, 3, (2, 60))
    inputs = {"x": random(3, 7), "i": indices, "u": 1 + random(2, 60) / 9}
    agrees(model_of([node("ScatterElements", "x,i,u", axis=1, reduction=reduction)], inputs, 18), inputs, tmp_path)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_rows_of_integers_that_no_float_holds(tmp_path, reduction):
    x, updates = ((random(*shape) * 9).astype(np.int64) + (1 << 60) for shape in ((3, 4, 5), (2, 2, 5)))
    inputs = {"x": x, "i": np.array([[[0, 1], [-1, 3]], [[2, -1], [1, 0]]]), "u": updates}
    expected, combine = x.copy(), {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    for place, row in zip(map(tuple, inputs["i"].reshape(4, 2)), updates.reshape(4, 5), strict=True):
        expected[place] = row if reduction == "none" else combine[reduction](expected[place], row)
    path = saved(model_of([node("ScatterND", "x,i,u", reduction=reduction)], inputs, 18), tmp_path)
    np.testing.assert_array_equal(run(path, inputs)[0], expected)


def test_an_index_outside_is_an_error(tmp_path):
    inputs = {"x": random(3, 4), "i": np.array([[3]]), "u": random(1, 4)}
    with pytest.raises(sw.Error, match="out of range"):
        run(saved(model_of([node("ScatterND", "x,i,u")], inputs), tmp_path), inputs)
