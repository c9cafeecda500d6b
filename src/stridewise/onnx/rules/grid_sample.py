"""Sampling an image at computed positions."""

from stridewise.ir.builders.grid_sample import Sampling, grid_sample
from stridewise.ir.graph import Value
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import require_floats, rule


@rule(
    "GridSample",
    choices={
        "mode": ("nearest", "linear", "cubic", "bilinear", "bicubic"),
        "padding_mode": ("zeros", "border", "reflection"),
    },
    limits="floating point only, in up to 3 spatial dimensions",
)
def _grid_sample(
    g: Reading, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    require_floats(x)
    return grid_sample(g, x, grid, Sampling(mode.removeprefix("bi"), padding_mode, bool(align_corners)))
