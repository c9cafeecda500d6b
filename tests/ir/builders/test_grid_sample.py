"""ONNX's way with the edges. The operator database has torch's."""

import numpy as np
import pytest

from tests.onnx.support import agrees, model_of, node, random


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("nearest", 3), ("linear", 2), ("linear", 3), ("cubic", 2)])
def test_on_the_edges_and_between_pixels(tmp_path, mode, rank, padding, corners):
    grid = (random(2, *[7] * rank, rank) * 16).round() / 8
    inputs = {"x": random(2, 3, *(4, 5, 2)[:rank]), "grid": grid}
    sample = node("GridSample", "x,grid", mode=mode, padding_mode=padding, align_corners=corners)
    agrees(model_of([sample], inputs, 20), inputs, tmp_path)


def test_nearest_at_the_border_on_kernels(tmp_path):
    inputs = {"x": random(1, 2, 4, 5), "grid": np.float32([[[[-9, 0], [1, 1], [0.2, 1e9]]]])}
    sample = node("GridSample", "x,grid", mode="nearest", padding_mode="border")
    agrees(model_of([sample], inputs, 20), inputs, tmp_path)
