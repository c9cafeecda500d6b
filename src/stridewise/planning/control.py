"""Schedules sizes from data, branches and loops, as sections with jumps between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from stridewise import layout
from stridewise.ir.graph import Node
from stridewise.ir.ops import Number
from stridewise.ir.ops.control import Body, Branch, Loop, Read
from stridewise.ir.types import DType, TensorType
from stridewise.layout import Layout
from stridewise.layout.sizes import Open
from stridewise.layout.symbolic import Size, reads_of
from stridewise.linking.sections import Section
from stridewise.linking.steps import Placed, Role, Storage

if TYPE_CHECKING:
    from stridewise.planning.schedule import Schedule


class Flow:
    """The sections of a schedule, as its steps are added."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._numbers = schedule, itertools.count()
        self.sections = [Section(0, (), frozenset())]
        self.sizes = Storage(Role.SIZES)
        self._written: frozenset[int] = frozenset()  # by the section at hand

    def _section(self, scope: Any = None, defined: frozenset[int] | None = None) -> Section:
        last = self.sections[-1]
        defined = last.defined | self._written if defined is None else defined
        self.sections.append(Section(len(self._schedule.planned), last.scope if scope is None else scope, defined))
        self._written = frozenset()
        return self.sections[-1]

    def needs(self, thing: Any) -> None:
        """The next step uses these sizes."""
        if self._written and self._written & reads_of(thing):
            self._section()

    def finish(self) -> None:
        if self._written:
            self._section()

    def add(self, node: Node, inputs: Sequence[Placed]) -> list[Placed]:
        op = node.op
        if isinstance(op, Read):
            self._assign([(op.size, inputs[0])])
            return list(inputs)
        assert isinstance(op, Branch | Loop)
        self.finish()  # what is known so far is checked before anything is skipped
        return self._branch(op, inputs) if isinstance(op, Branch) else self._loop(op, inputs)

    def _assign(self, values: Iterable[tuple[Open, Placed | Size]]) -> None:
        """All at once, for the steps of a section have the sizes that it started with."""
        pairs = list(values)
        self.needs([value for _, value in pairs])
        for size, value in pairs:
            word = Placed(self.sizes, size.space.place_of(size), Layout((), ()), DType.int64)
            if isinstance(value, Placed):
                self._schedule.copy(value, word)
            else:
                self._schedule.step(("size",), Number(value, DType.int64), (), (word,))
        self._written |= reads_of([size for size, _ in pairs])

    def _held(self, number: int, x: TensorType, row: Size = 0) -> Placed:
        size = (row + 1) * x.numel * x.dtype.size
        return Placed(Storage(Role.HELD, size, number), row * x.numel, layout.contiguous(x.shape), x.dtype)

    def _keep(self, numbers: Sequence[int], sources: Sequence[Placed], row: Size = 0) -> None:
        for number, x in zip(numbers, sources, strict=True):
            self._schedule.copy(x, self._held(number, TensorType(x.layout.shape, x.dtype), row))

    def _body(self, body: Body, inputs: Sequence[Placed], space: Any) -> list[Placed]:
        with space.resumed(body.scope):
            results = self._schedule.inner(body.graph, inputs)
        self.finish()
        return results

    def _branch(self, op: Branch, inputs: Sequence[Placed]) -> list[Placed]:
        before, numbers, ends = self.sections[-1], [next(self._numbers) for _ in op.results], []
        for body in op.bodies:
            start = self._section(body.scope, before.defined)
            before.condition, before.taken, before.otherwise = op.condition, before.taken or start, start
            results = self._body(body, inputs, op.condition.space)
            self._keep(numbers, results)
            pairs: Iterable[tuple[Size, Size]] = (
                pair
                for x, y in zip(op.results, results, strict=True)
                for pair in zip(x.shape, y.layout.shape, strict=True)
            )
            self._assign((size, value) for size, value in pairs if any(size is own for own in op.sizes))
            ends.append(self.sections[-1])
        ends[0].otherwise = self._section(before.scope, before.defined | reads_of(op.sizes))
        return list(map(self._held, numbers, op.results))

    def _loop(self, op: Loop, inputs: Sequence[Placed]) -> list[Placed]:
        """A state is written to one buffer and read from another, for its sizes change in between."""
        scope, (go, *given) = self.sections[-1].scope, inputs
        types = [x.type for x in op.body.graph.inputs][: op.states]
        written, read = ([next(self._numbers) for _ in types] for _ in range(2))
        rows = [next(self._numbers) for _ in op.results[op.states :]]
        self._keep(written, given[: op.states])
        self._assign([(op.turn, 0), (op.go, go), *op.first])

        head = self._section((*op.body.scope, "head"))
        self._keep(read, list(map(self._held, written, types)))
        head.condition, head.taken = op.condition, self._section(op.body.scope)
        again, *results = self._body(op.body, [*map(self._held, read, types), *given[op.states :]], op.turn.space)
        self._keep(written, results[: op.states])
        self._keep(rows, results[op.states :], op.turn)
        self._assign([(op.turn, op.turn + 1), (op.go, again), *op.following])
        self.sections[-1].otherwise = head

        head.otherwise = self._section(scope, head.defined)
        self._assign(op.last)
        return list(map(self._held, read + rows, op.results))
