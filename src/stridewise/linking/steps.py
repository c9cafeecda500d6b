"""What the planner hands to the runtime: procedures, and where their tensors lie."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.engines.procedure import Launch, Procedure
from stridewise.ir.types import DType
from stridewise.layout import Layout


class Role(enum.Enum):
    INPUT = enum.auto()  # the caller's tensor number `index`
    WEIGHT = enum.auto()  # the weight set's tensor number `index`
    LITERAL = enum.auto()  # one element, `number`
    RESULT = enum.auto()  # output number `index`, which the caller will own
    ARENA = enum.auto()  # lives from the first step that touches it to the last
    HELD = enum.auto()  # buffer number `index` of a branch or a loop, whose size may differ from step to step
    SIZES = enum.auto()  # a call's open sizes, among them those that come from data
    KEPT = enum.auto()  # computed from weights and literals, and kept until they change


@dataclass(frozen=True, eq=False)
class Storage:
    role: Role
    size: int = 0  # bytes
    index: int = 0
    number: float = 0

    @property
    def constant(self) -> bool:
        return self.role in (Role.WEIGHT, Role.LITERAL, Role.KEPT)


class Placed(NamedTuple):
    """A tensor within a storage, `offset` elements from its start."""

    storage: Storage
    offset: int
    layout: Layout
    dtype: DType


@dataclass(frozen=True, eq=False)
class Step:
    """Two steps with the same `identity` turn the same inputs into the same outputs."""

    procedure: Procedure
    inputs: tuple[Placed, ...]
    outputs: tuple[Placed, ...]
    identity: Hashable


class Task(NamedTuple):
    """A step, or the part of a native step that `launches` are."""

    step: Step
    launches: Sequence[Launch] = ()
