"""The registry of rules, and what a rule sees of a call."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stridewise.compat.schemas import Operator, argument_names, operator_name
from stridewise.layout import Format, Layout, contiguous, preserve

Shape = tuple[int, ...]
SCALAR = Layout((), ())
BY_DEFAULT = "default"  # in place of a device, for a rule that gives way to any other


class TensorMeta(NamedTuple):
    """All that eager looks at in a tensor when it chooses a result's strides."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device


class Call:
    """One call of an operator: `call["weight"]` and `call[1]` are arguments, None if left to their defaults."""

    __slots__ = ("args", "kwargs", "op", "results")

    def __init__(self, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Any]) -> None:
        self.op, self.args, self.kwargs, self.results = op, args, kwargs, results

    def __getitem__(self, key: str | int) -> Any:
        names = argument_names(self.op)
        if isinstance(key, str):
            if key not in names:
                return None
            key = names.index(key)
        return self.args[key] if key < len(self.args) else self.kwargs.get(names[key])

    @property
    def shapes(self) -> list[Shape]:
        """The results' shapes, with () standing in for an absent result."""
        return [() if result is None else result[0] for result in self.results]

    @property
    def shape(self) -> Shape:
        return self.results[0][0]

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0][1]


# A rule gives one layout for all results, or a list that starts with the first. Results past its end are contiguous.
Rule = Callable[[Call], Layout | list[Layout]]
_RULES: dict[tuple[str, str], Rule] = {}


def rule(names: str, device: str = "cpu") -> Callable[[Rule], Rule]:
    """Register a rule for ATen operators: "add" covers every overload that has no entry like "add.Scalar".

    The CPU's rule holds on every type of device that has none of its own.
    """

    def register(function: Rule) -> Rule:
        _RULES.update({(device, name): function for name in names.split()})
        return function

    return register


def find_rule(op: Operator, device: str = "cpu") -> Rule | None:
    name = operator_name(op)
    keys = itertools.product((device, "cpu", BY_DEFAULT), (name, name.partition(".")[0]))
    return next((_RULES[key] for key in keys if key in _RULES), None)


def converted(tensor: TensorMeta, dtype: torch.dtype) -> Layout:
    """The layout of `tensor.to(dtype)`."""
    return tensor.layout if tensor.dtype == dtype else preserve(tensor.layout)


def requested(layout: Layout, memory_format: torch.memory_format | None) -> Layout:
    """The layout of `empty_like(..., memory_format=memory_format)`."""
    if memory_format is None or memory_format == torch.preserve_format:
        return preserve(layout)
    return as_format(memory_format)(layout.shape)


def as_format(memory_format: torch.memory_format | None) -> Format:
    is_last = memory_format in (torch.channels_last, torch.channels_last_3d)
    return Format.CHANNELS_LAST if is_last else Format.CONTIGUOUS


def all_contiguous(call: Call) -> list[Layout]:
    return [contiguous(shape) for shape in call.shapes]
