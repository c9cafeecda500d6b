"""The table of operators: the rule that builds each, and what it asks of a node.

A rule takes the graph, the node's inputs by position and its attributes by name. Where a later opset turned an
attribute into an input, one parameter serves both. It returns one value or several.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from stridewise.errors import DimensionError, UnsupportedError
from stridewise.ir.graph import Value
from stridewise.ir.types import FLOATS

OPSETS = range(7, 30)  # those whose definitions the rules were written from
MICROSOFT = "com.microsoft"
Ints = Sequence[int] | np.ndarray  # an attribute, or an input that is known
MAX_INTS = 1 << 16  # in a list of sizes, axes or the like
_Build = TypeVar("_Build", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    known: tuple[str, ...] = ()  # the inputs that must be constants; they arrive as arrays
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # attributes, with the values that we take
    widens: bool = False  # does it take constants of the types that we lack?
    limits: str = ""  # what else it refuses, for the manual

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.build).parameters)[1:]

    def needs_known(self, position: int) -> bool:
        return position < len(self.parameters) and self.parameters[position] in self.known

    def needs_list(self, position: int) -> bool:
        """Whether that input is a setting, where others that must be known are whole tensors."""
        return self.needs_known(position) and self.parameters[position] not in ("x", "indices")

    def objections(self, attributes: Mapping[str, Any]) -> list[str]:
        """What can be told from a node's attributes alone."""
        found = [f"the attribute {name!r} is not supported" for name in attributes if name not in self.parameters]
        for name, allowed in self.choices.items():
            if name in attributes and attributes[name] not in allowed:
                found.append(f"{name}={attributes[name]!r} is not supported, only {', '.join(map(repr, allowed))}")
        return found


RULES: dict[tuple[str, str], Rule] = {}  # by domain and name


def rule(*names: str, domain: str = "", known: str = "", **settings: Any) -> Callable[[_Build], _Build]:
    def register(build: _Build) -> _Build:
        RULES.update({(domain, name): Rule(build, tuple(known.split()), **settings) for name in names})
        return build

    return register


def ints(numbers: Ints) -> list[int]:
    if np.size(numbers) > MAX_INTS:
        raise UnsupportedError(f"a list of {np.size(numbers)} integers is above the limit of {MAX_INTS}")
    return [int(number) for number in np.ravel(numbers)]


def dims_of(axes: Ints, ndim: int) -> list[int]:
    """Distinct dimensions, counted from the front."""
    named = ints(axes)
    if not all(-ndim <= axis < ndim for axis in named) or len({axis % ndim for axis in named}) < len(named):
        raise DimensionError(f"axes {named} are not distinct dimensions of a {ndim}-D tensor")
    return [axis % ndim for axis in named]


def dim_of(axis: int, ndim: int) -> int:
    return dims_of([axis], ndim)[0]


def require_floats(x: Value) -> None:
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"stridewise has no {x.dtype} kernel for it")


def manual() -> str:
    """The operators as Markdown, for docs/reference/onnx-operators.md."""
    plain: dict[str, list[str]] = {}
    rows = ["| Operator | Inputs that must be constants | Limits |", "|---|---|---|"]
    for (domain, name), entry in sorted(RULES.items()):
        plain.setdefault(domain or "ai.onnx", []).append(name)
        choices = [f"`{key}`: {', '.join(map(str, allowed))}" for key, allowed in entry.choices.items()]
        limits = "; ".join(filter(None, [*choices, entry.limits]))
        if limits or entry.known:
            rows.append(f"| {f'{domain}.' * bool(domain)}{name} | {', '.join(entry.known)} | {limits} |")
    sections = [f"## {domain}\n\n{', '.join(names)}." for domain, names in plain.items()]
    return "\n\n".join([*sections, "## Conditions", "\n".join(rows)]) + "\n"
