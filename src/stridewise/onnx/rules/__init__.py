"""The rules, by family. Importing them fills the table."""

from stridewise.onnx.rules import (
    attention,
    grid_sample,
    indexing,
    norms,
    pointwise,
    pools,
    products,
    quantized,
    reductions,
    resample,
    shapes,
)

__all__ = [
    "attention",
    "grid_sample",
    "indexing",
    "norms",
    "pointwise",
    "pools",
    "products",
    "quantized",
    "reductions",
    "resample",
    "shapes",
]
