"""The rules that many operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise.compat.schemas import tensor_positions
from stridewise.layout import Layout, elementwise, preserve, suggested_format
from stridewise.layout.symbolic import Size, same
from stridewise.pytorch.eager_layout.table import SCALAR, Call, Rule, TensorMeta, converted


def iterate(operands: Sequence[Any], dtype: torch.dtype) -> Layout:
    """One pass over `operands`. The CPU first copies those of another dtype, which can change their strides."""
    return elementwise(
        *(
            SCALAR if not isinstance(x, TensorMeta) else converted(x, dtype) if x.device.type == "cpu" else x.layout
            for x in operands
        )
    )


def over(*positions: int) -> Rule:
    """The rule of an operator that iterates over these arguments, in this order."""
    return lambda call: iterate([call[i] for i in positions if call[i] is not None], call.dtype)


def tensor_operands(call: Call) -> Layout:
    """The rule of every pointwise operator without one of its own."""
    return iterate([call[i] for i in tensor_positions(call.op)], call.dtype)


def into(output: Layout, call: Call, *operands: Layout) -> Layout:
    """A pass that writes to `output`, which eager replaces if broadcasting has made the result larger."""
    return output if same(output.shape, call.shape) else elementwise(*operands)


def rescaled(example: Layout, shape: Sequence[Size], other: Callable[[int], Size] | None = None) -> Layout:
    """`example` for another shape: a stride that steps over a dimension still does. `other(dim)` gives the rest."""
    strides, steps = list(example.strides), {0: 0, 1: 1}
    for dim in sorted(range(example.ndim), key=example.strides.__getitem__):
        stride, size = example.strides[dim], example.shape[dim]
        strides[dim] = steps[stride] if stride in steps else other(dim) if other else stride
        steps.setdefault(stride * size, strides[dim] * shape[dim])
    return Layout(shape, strides)


def preserving(call: Call) -> Layout:
    return preserve(call[0].layout)


def follow_first(call: Call) -> list[Layout]:
    return [suggested_format(call[0].layout)(call.shape)]


def follow_second(call: Call) -> Layout:
    return suggested_format(call[1].layout)(call.shape)
