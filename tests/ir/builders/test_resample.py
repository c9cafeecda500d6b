"""Nearest resizing where a sample lies on the border between two inputs."""

import numpy as np
import pytest

from tests.onnx.support import agrees, model_of, node

PLACINGS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
PLACINGS += ("tf_half_pixel_for_nn", "tf_crop_and_resize")
TIES = [(14, 19), (20, 6), (2, 7), (26, 64), (18, 14), (21, 18), (6, 20), (14, 23), (22, 13), (10, 1), (1, 5), (7, 3)]


def _resizes(pairs, placing, rounding):
    inputs = {f"x{extent}": np.arange(extent, dtype=np.float32) for extent, _ in pairs}
    nodes, constants = [], {"roi": np.float32([0.1, 0.8]), "none": np.float32([])}
    settings = {"coordinate_transformation_mode": placing, "nearest_mode": rounding}
    for i, (extent, size) in enumerate(pairs):
        constants |= {f"size{i}": [size], f"scale{i}": np.float32([size / extent])}
        nodes.append(node("Resize", f"x{extent},roi,none,size{i}", f"sized{i}", **settings))
        nodes.append(node("Resize", f"x{extent},roi,scale{i}", f"scaled{i}", **settings))
    return model_of(nodes, inputs, 11 if placing == "tf_half_pixel_for_nn" else 19, **constants), inputs


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("placing", PLACINGS)
@pytest.mark.parametrize(
    "pairs",
    [TIES, pytest.param([(a, b) for a in range(1, 24) for b in range(2, 24) if a != b], marks=pytest.mark.slow)],
    ids=["ties", "all"],
)
def test_nearest_picks_what_onnx_runtime_does(tmp_path, pairs, placing, rounding):
    agrees(*_resizes(pairs, placing, rounding), tmp_path, tolerance=0)
