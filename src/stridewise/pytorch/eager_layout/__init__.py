"""The table from ATen operators to the layouts that eager gives their results."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from stridewise.compat.schemas import Operator, is_mutable, operator_name
from stridewise.layout import Layout, contiguous
from stridewise.pytorch.eager_layout import cuda, unlowered  # noqa: F401
from stridewise.pytorch.eager_layout.common import tensor_operands
from stridewise.pytorch.eager_layout.table import Call, Rule, Shape, TensorMeta, all_contiguous, find_rule

__all__ = ["TensorMeta", "has_rule", "result_layouts"]


@cache
def _rule_of(op: Operator, device: str = "cpu") -> Rule | None:
    lowering = importlib.import_module("stridewise.pytorch.lowering")  # its modules hold the rules, and import this
    found = find_rule(op, device)
    if found is None and torch.Tag.pointwise in op.tags and not is_mutable(op):
        return tensor_operands
    return found or (all_contiguous if operator_name(op) in lowering.table.RULES else None)


def has_rule(op: Operator) -> bool:
    return _rule_of(op) is not None


def result_layouts(
    op: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[tuple[Shape, torch.dtype] | None],
) -> list[Any]:
    """The layout of each result of `op(*args, **kwargs)`, where every tensor argument is a `TensorMeta`.

    `results` holds each result's shape and dtype; an absent result is None there and in the answer. The results of an
    operator without a rule are contiguous.
    """
    device = next((x.device.type for x in args if isinstance(x, TensorMeta)), "cpu")
    layouts = (_rule_of(op, device) or all_contiguous)(Call(op, args, kwargs, results))
    if isinstance(layouts, Layout):
        return [None if result is None else layouts for result in results]
    return [
        None if result is None else layouts[i] if i < len(layouts) else contiguous(result[0])
        for i, result in enumerate(results)
    ]
