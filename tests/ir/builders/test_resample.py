"""Nearest resizing where a sample lies on the border between two inputs."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.codegen import host_target
from tests.onnx.support import agrees, assert_close, model_of, node, random, saved, session_of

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


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"coordinate_transformation_mode": "half_pixel"}, np.float32),
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, np.int32),
        ({"coordinate_transformation_mode": "align_corners", "nearest_mode": "round_prefer_ceil"}, np.float32),
        ({"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}, np.float32),
        ({"mode": "cubic", "exclude_outside": 1}, np.float32),
        ({"mode": "linear", "antialias": 1}, np.float32),
    ],
)
def test_open_sizes_place_samples_as_fixed_ones_do(tmp_path, settings, dtype):
    nodes = [node("Resize", "x,,,sizes", "sized", **settings), node("Resize", "x,,scales", "scaled", **settings)]
    constants = {"sizes": [1, 2, 6, 19], "scales": np.float32([1, 1, 2, 1.7])}
    model = model_of(nodes, {"x": random(1, 2, 8, 8, dtype=dtype)}, 19, **constants)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
        dim.dim_param = name
    sw.export(saved(model, tmp_path), None, tmp_path / "open.stridewise", targets=host_target().name)
    ours, theirs = sw.load(tmp_path / "open.stridewise"), session_of(model)
    for height, width in ((20, 14), (6, 19), (6, 2), (1, 1), (14, 26), (45, 70)):
        x = (100 * random(1, 2, height, width)).astype(dtype)
        assert_close(ours(x), theirs.run(None, {"x": x}), 2e-5 if "mode" in settings else 0)
