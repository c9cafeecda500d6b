"""ONNX's positions of extrema. The operator database has torch's."""

import numpy as np
import pytest

from tests.onnx.support import model_of, node, random, run, saved


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("name", "find"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_ties_nan_and_large_integers(tmp_path, name, find, last):
    steps = random(4, 37).round()
    reals = steps.copy()
    reals[0, [5, 30]], reals[1], reals[2] = np.nan, -np.inf, np.inf
    inputs = {"reals": reals, "high": steps.astype(np.int64) + (1 << 62), "low": np.full((4, 37), -1 << 63)}
    nodes = [node(name, x, f"{x}_at", axis=1, keepdims=0, select_last_index=last) for x in inputs]
    for found, x in zip(run(saved(model_of(nodes, inputs), tmp_path), inputs), inputs.values(), strict=True):
        np.testing.assert_array_equal(found, 36 - find(x[:, ::-1], 1) if last else find(x, 1))
