"""The contract between the planner and an engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from stridewise.codegen import Target, host_target
from stridewise.engines.procedure import Procedure
from stridewise.ir.ops import Fused, Op, Pointwise
from stridewise.ir.ops.base import anchor_of
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout import Layout

API_VERSION = 1
ATEN = "aten"  # the name of the fallback engine, which is present only beside torch


class TensorSpec(NamedTuple):
    """A tensor without its data. The layout is canonical; the address may be aligned to one element only."""

    layout: Layout
    dtype: DType
    constant: bool = False

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


@dataclass(frozen=True)
class Problem:
    """One step to run. No output is empty, and none overlaps itself or another tensor."""

    op: Op
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    device: str = "cpu"
    threads: int = 1
    dynamic: bool = False  # it has open sizes, or stands at the typical ones for a step that has
    target: Target | None = None  # what CPU kernels are made for, by default this processor; None on a GPU

    def __post_init__(self) -> None:
        if self.target is None and self.device == "cpu":
            object.__setattr__(self, "target", host_target())

    @property
    def fused(self) -> bool:
        return isinstance(self.op, Fused)

    @property
    def anchor(self) -> Op:
        """The operator without its epilogue."""
        return anchor_of(self.op)

    @property
    def arity(self) -> int:
        """How many of the inputs are the anchor's. The rest are the epilogue's."""
        return self.op.arity if isinstance(self.op, Fused) else len(self.inputs)

    @property
    def epilogue(self) -> Pointwise:
        """What follows the anchor's first result; a plain copy if nothing does."""
        return self.op.epilogue if isinstance(self.op, Fused) else Pointwise.copy(self.outputs[0].dtype)

    @property
    def neighbours(self) -> tuple[str, ...]:
        """What has joined the step beside its epilogue: see `Fused`."""
        return self.op.neighbours if isinstance(self.op, Fused) else ()

    @property
    def wanted(self) -> dict[str, int]:
        """The position among the inputs of each tensor that says what is wanted: see `Fused`."""
        found = self.op.wanted if isinstance(self.op, Fused) else {}
        return {name: len(self.inputs) + position for name, position in found.items()}

    @property
    def flops(self) -> int:
        return self.op.flops([spec.type for spec in self.inputs], self.outputs[0].type)

    def __str__(self) -> str:
        def spell(specs: Sequence[TensorSpec]) -> str:
            return ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in specs)

        return f"{self.anchor.kind}({spell(self.inputs[: self.arity])}) -> {spell(self.outputs)}"


class Declined(Exception):  # not a stridewise.Error: it is an answer, and never reaches the user as an exception
    """Raised by `Engine.offer`, or by a candidate's `build`, with a reason that a user can read."""


@dataclass(eq=False)
class Candidate:
    """One way to run a problem. Offering it should be cheap; the work belongs in `build`."""

    build: Callable[[], Procedure]
    knobs: Mapping[str, int | str | bool] = field(default_factory=dict)  # with the engine's name, they identify it
    cost: float = 0.0  # estimated seconds, to rank by
    notes: frozenset[str] = frozenset()
    general: bool = False  # takes anything, slowly: ranks after every candidate that is not
    one_shape: bool = False  # no plan for other sizes could read its packed weights
    engine: str = ""  # filled in by the planner
    # Builds the step with open sizes whose typical problem this was offered for. Without it, those sizes are pinned.
    build_open: Callable[[Problem], Procedure] | None = None

    @cached_property
    def procedure(self) -> Procedure:
        return self.build()

    @property
    def workspace_size(self) -> int:
        return self.procedure.workspace_size


class Engine(Protocol):
    """A source of candidates. It is asked only about problems on one of `devices` whose anchor is one of `ops`.

    Five attributes are optional. A new `version` or `revision` voids its stored times and rejections, and errata match
    the first. `knob_defaults` gives, for each knob added since a release, the value that keeps the old behaviour.
    An engine is asked about quantised products only if it sets `takes_zero_point`, and about a step with
    `neighbours` only if they are in its `takes_neighbours`.
    """

    name: str
    api_version: int
    devices: tuple[str, ...]
    ops: tuple[type[Op], ...]

    def offer(self, problem: Problem) -> Sequence[Candidate]: ...
