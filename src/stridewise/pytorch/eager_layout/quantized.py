"""PT2E's conversions, which eager runs as several pointwise operators in turn."""

import torch

from stridewise.layout import Layout, contiguous, elementwise, permute, preserve
from stridewise.pytorch.eager_layout.table import SCALAR, Call, all_contiguous, converted, rule

_SPACE = "quantized_decomposed::"


def _rounded(scaled: Layout, zero: Layout) -> Layout:
    """clamp(round(scaled) + zero)."""
    return elementwise(elementwise(elementwise(scaled), zero))


def _axis_first(call: Call, source: Layout) -> tuple[list[int], Layout, Layout]:
    """The swap that brings the axis to the front, the source after it, and the scales shaped to match."""
    order = list(range(source.ndim))
    order[call["axis"]], order[0] = 0, call["axis"] % source.ndim
    return order, permute(source, order), contiguous((call[1].layout.numel, *[1] * (source.ndim - 1)))


@rule(f"{_SPACE}quantize_per_tensor")
def _quantize(call: Call) -> Layout:
    return preserve(_rounded(elementwise(converted(call[0], torch.float32), SCALAR), SCALAR))


@rule(f"{_SPACE}dequantize_per_tensor")
def _dequantize(call: Call) -> Layout:
    return elementwise(elementwise(converted(call[0], call.dtype), SCALAR), SCALAR)


@rule(f"{_SPACE}quantize_per_channel")
def _quantize_channels(call: Call) -> Layout:
    order, x, vector = _axis_first(call, converted(call[0], torch.float32))
    x = preserve(x) if call[1].dtype is torch.float64 and call[0].device.type == "cpu" else x
    return preserve(permute(_rounded(elementwise(x, vector), vector), order))


@rule(f"{_SPACE}dequantize_per_channel")
def _dequantize_channels(call: Call) -> Layout:
    order, q, vector = _axis_first(call, call[0].layout)
    q = preserve(q) if call[0].device.type == "cpu" else q
    return permute(elementwise(q if call[2] is None else elementwise(q, vector), vector), order)


rule(f"{_SPACE}choose_qparams {_SPACE}choose_qparams_symmetric")(all_contiguous)
