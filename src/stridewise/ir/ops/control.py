"""Sizes that come from data, branches and loops. `ir.builders.control` makes them, and only a saved model runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stridewise.ir.ops.base import Op
from stridewise.ir.types import DType, TensorType
from stridewise.layout.sizes import Open
from stridewise.layout.space import Space

if TYPE_CHECKING:
    from stridewise.ir.graph import Graph


@dataclass(frozen=True)
class Control(Op):
    """It gives open sizes their values, so it stays in a graph even if nothing reads its results."""

    varies = True

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        return self


@dataclass(frozen=True)
class Read(Control):
    """A 0-D int64 → the same, which `size` is from here on."""

    kind = "read_size"
    size: Open

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs


@dataclass(frozen=True)
class Body:
    """A graph that may not run, or may run again. `scope` names the checks of sizes that belong to it."""

    graph: Graph
    scope: Any

    def changed(self, change: Callable[[Graph], Graph], space: Space) -> Body:
        with space.resumed(self.scope):
            return replace(self, graph=change(self.graph))


@dataclass(frozen=True)
class Branch(Control):
    """Both bodies take the inputs. The first runs if `condition` holds, and else the second.

    A size in `results` that differs between them is in `sizes`, and gets the value of the one that has run.
    """

    kind = "branch"
    condition: Open
    bodies: tuple[Body, Body]
    results: tuple[TensorType, ...]
    sizes: tuple[Open, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        first, second = (body.changed(change, self.condition.space) for body in self.bodies)
        return replace(self, bodies=(first, second))


@dataclass(frozen=True)
class Loop(Control):
    """(go, *state, *others) → the last state, and then each of the body's rows, stacked.

    While `condition` holds, the body takes (*state, *others) to (go, *state, *rows). `turn` counts its runs, and `go`
    is its first result. `first` has a value for every other size that changes from run to run, and `following` its
    next. `last` says which size of the results is which of those, once the loop has ended.
    """

    kind = "loop"
    condition: Any
    body: Body
    states: int
    turn: Open
    go: Open
    first: tuple[tuple[Open, Any], ...]
    following: tuple[tuple[Open, Any], ...]
    last: tuple[tuple[Open, Any], ...]
    results: tuple[TensorType, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        return replace(self, body=self.body.changed(change, self.turn.space))


@dataclass(frozen=True)
class Draw(Op):
    """Nothing → a 0-D int64 to seed random numbers with. It is another in each call, and in each run of a loop.

    All draws of one image get the same number, so mix `stream` into it.
    """

    kind = "draw"
    varies = True
    stream: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((), DType.int64),)
