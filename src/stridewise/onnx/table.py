"""The table of operators: the rule that builds each, and what it asks of a node.

A rule takes the graph, the node's inputs by position and its attributes by name. Where a later opset turned an
attribute into an input, one parameter serves both. It returns one value or several.

An input arrives as a `Value`, unless the rule names its parameter in one of two lists. It is then a NumPy array.

- `sizes="starts=0 ends"` is for counts, bounds and scales. An element may be an open size or a `Real`, in an array of
  objects, which `ints` and `.item()` keep. One that comes from data is read during the call, and plans are made for
  the number after the `=`. Write `select`, `must` and `known` on these, never `if`; a read integer saturates at ±2**60.
- `known="axes"` is for what decides a rank or an axis. It must follow from constants and shapes. An input of the model
  that it follows from is a *setting*, whose value is built in.

For a result whose size comes from data, call `ir.builders.control.size_from` with `g.key`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from stridewise.errors import DimensionError, UnsupportedError
from stridewise.ir.graph import Value
from stridewise.ir.types import FLOATS
from stridewise.layout.symbolic import Size, is_open
from stridewise.onnx.definitions import DEFINED

OPSETS = range(7, 30)  # those whose definitions the rules were written from
MICROSOFT = "com.microsoft"
Ints = Sequence[int] | np.ndarray  # an attribute, or an input that is known
MAX_INTS = 1 << 16  # in a list of sizes, axes or the like
_USUAL = 16  # for a size from data
_Build = TypeVar("_Build", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    known: tuple[str, ...] = ()  # the inputs that must be constants; they arrive as arrays
    sizes: Mapping[str, int] = field(default_factory=dict)  # those that may come from data too, with usual values
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # attributes, with the values that we take
    widens: bool = False  # does it take constants of the types that we lack?
    limits: str = ""  # what else it refuses, for the manual

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.build).parameters)[1:]

    def needs_known(self, position: int) -> bool:
        return position < len(self.parameters) and self.parameters[position] in self.known

    def needs_sizes(self, position: int) -> bool:
        return position < len(self.parameters) and self.parameters[position] in self.sizes

    def needs_list(self, position: int) -> bool:
        """Whether that input is a setting, where others that must be known are whole tensors."""
        is_list = self.needs_known(position) and self.parameters[position] not in ("x", "indices")
        return is_list or self.needs_sizes(position)

    def objections(self, attributes: Mapping[str, Any]) -> list[str]:
        """What can be told from a node's attributes alone."""
        found = [f"the attribute {name!r} is not supported" for name in attributes if name not in self.parameters]
        for name, allowed in self.choices.items():
            if name in attributes and attributes[name] not in allowed:
                found.append(f"{name}={attributes[name]!r} is not supported, only {', '.join(map(repr, allowed))}")
        return found


RULES: dict[tuple[str, str], Rule] = {}  # by domain and name


def rule(
    *names: str, domain: str = "", known: str = "", sizes: str = "", **settings: Any
) -> Callable[[_Build], _Build]:
    usual = {name: int(number or _USUAL) for name, _, number in (word.partition("=") for word in sizes.split())}

    def register(build: _Build) -> _Build:
        RULES.update({(domain, name): Rule(build, tuple(known.split()), usual, **settings) for name in names})
        return build

    return register


def ints(numbers: Ints) -> list[Size]:
    if np.size(numbers) > MAX_INTS:
        raise UnsupportedError(f"a list of {np.size(numbers)} integers is above the limit of {MAX_INTS}")
    return [math.trunc(number) if is_open(number) else int(number) for number in np.ravel(numbers)]


def dims_of(axes: Ints, ndim: int) -> list[int]:
    """Distinct dimensions, counted from the front."""
    named = list(map(int, ints(axes)))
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
    rows = ["| Operator | Settings | Read as sizes | Limits |", "|---|---|---|---|"]
    for (domain, name), entry in sorted(RULES.items()):
        plain.setdefault(domain or "ai.onnx", []).append(name)
        choices = [f"`{key}`: {', '.join(filter(None, map(str, allowed)))}" for key, allowed in entry.choices.items()]
        limits = "; ".join(filter(None, [*choices, entry.limits]))
        if limits or entry.known or entry.sizes:
            cells = f"{domain}.{name}".lstrip("."), ", ".join(entry.known), ", ".join(entry.sizes), limits
            rows.append(f"| {' | '.join(cells)} |")
    sections = [f"## {domain}\n\n{', '.join(names)}." for domain, names in plain.items()]
    sections.insert(1, f"These are run by the standard's own definitions: {', '.join(DEFINED)}.")
    return "\n\n".join([*sections, "## Conditions", "\n".join(rows)]) + "\n"
