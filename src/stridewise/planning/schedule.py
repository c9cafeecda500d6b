"""From a fused graph to steps: a place and a layout for every tensor, and an engine for every node."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise import layout
from stridewise.codegen import Target
from stridewise.engines import Problem, TensorSpec
from stridewise.errors import NoPlanError
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Attention, AttentionGrad, Cat, MatMul, Op, Permute, Pointwise, Reshape, Slice, View
from stridewise.ir.ops.base import anchor_of, ordered_like
from stridewise.ir.ops.control import Control
from stridewise.ir.passes.parts import parts_of
from stridewise.layout import Layout
from stridewise.layout.symbolic import has_elements, holds, is_open, known, pinned, reads_of, same, space_of, typical
from stridewise.linking.steps import Placed, Role, Step, Storage
from stridewise.native.arena import check_allocatable
from stridewise.planning.choice import Choice, is_faster
from stridewise.planning.control import Flow

Chooser = Callable[[Problem], Choice]


@dataclass(frozen=True)
class Planned:
    """A step, with what `explain` says about it."""

    labels: tuple[str, ...]
    problem: Problem
    choice: Choice
    step: Step

    @staticmethod
    def of(
        labels: tuple[str, ...], problem: Problem, choice: Choice, inputs: Sequence[Placed], outputs: Sequence[Placed]
    ) -> "Planned":
        """`choice` was made for the typical problem. If its engine cannot follow open sizes, they are pinned."""
        candidate = choice.candidate
        procedure = candidate.procedure
        if space := space_of(problem):
            space.place = " + ".join(labels)
            procedure = candidate.build_open(problem) if candidate.build_open else procedure
            problem = problem if candidate.build_open else pinned(problem)
        identity = problem.op, problem.inputs, problem.outputs, candidate.engine, tuple(candidate.knobs.items())
        return Planned(labels, problem, choice, Step(procedure, tuple(inputs), tuple(outputs), identity))

    def described(self) -> dict[str, Any]:
        """The fields of a `StepReport`, but for its time."""
        problem, candidate = typical(self.problem), self.choice.candidate
        return {
            "ops": list(self.labels),
            "engine": candidate.engine,
            "problem": str(self.problem),
            "knobs": dict(candidate.knobs),
            "notes": sorted(candidate.notes),
            "source": self.choice.source,
            "declined": dict(self.choice.declined),
            "flops": problem.flops,
            "bytes": sum(map(_distinct_bytes, problem.inputs + problem.outputs)),
        }


def _distinct_bytes(spec: TensorSpec) -> int:
    sizes = (size if stride else min(size, 1) for size, stride in zip(spec.shape, spec.layout.strides, strict=True))
    return math.prod(sizes) * spec.dtype.size


def _spec(placed: Placed) -> TensorSpec:
    return TensorSpec(layout.canonical(placed.layout), placed.dtype, _is_constant(placed))


def _is_constant(placed: Placed) -> bool:
    """A view of a constant by open sizes is none."""
    return placed.storage.constant and not any(
        map(is_open, (placed.offset, *placed.layout.shape, *placed.layout.strides))
    )


def _is_identical(a: Placed, b: Placed) -> bool:
    return (a.storage, a.dtype) == (b.storage, b.dtype) and known(a.offset == b.offset) and a.layout.is_same(b.layout)


def _whole(role: Role, value: Value, dense: Layout, index: int = 0) -> Placed:
    return Placed(Storage(role, value.numel * value.dtype.size, index), 0, dense, value.dtype)


def _sliced(whole: Placed, view: Slice) -> Placed:
    sliced, offset = view.view(whole.layout)
    return whole._replace(layout=sliced, offset=whole.offset + offset)


def _is_same(a: Placed, b: Placed) -> bool:
    return _is_identical(a._replace(layout=layout.canonical(a.layout)), b._replace(layout=layout.canonical(b.layout)))


def _stacks(reader: Node, value: Value) -> bool:
    return isinstance(reader.op, Reshape) and same(reader.op.shape, (1, *value.shape))


def _copy_layout(op: View, source: Layout) -> Layout:
    """For a source that a view cannot take as it is. Patches joined into a map keep their channels innermost."""
    if isinstance(op, Reshape) and len(op.shape) > 3:
        last = layout.try_view(layout.channels_last(op.shape), source.shape)
        if last and any(
            not known(n <= 1) and same((a, b), (1, 1))
            for n, a, b in zip(source.shape, source.strides, last.strides, strict=True)
        ):
            return last
    return op.source_layout(source.shape)


class Schedule:
    """The steps of a fused graph. Live inputs and weights are each numbered in the graph's order."""

    def __init__(self, graph: Graph, choose: Chooser, threads: int, target: Target | None = None) -> None:
        """`target` is what CPU kernels are made for, by default this processor."""
        self._graph, self._choose, self._threads, self._target = graph, choose, threads, target
        self.planned: list[Planned] = []
        self._placed: dict[Value, Placed] = {}
        for role in (Role.INPUT, Role.WEIGHT):
            given = [value for value in graph.inputs if value.constant == (role is Role.WEIGHT)]
            for index, value in enumerate(given):
                self._placed[value] = Placed(Storage(role, index=index), 0, graph.inputs[value], value.dtype)
        self.inputs = [placed.storage for placed in self._placed.values() if placed.storage.role is Role.INPUT]
        self.results = [_whole(Role.RESULT, value, dense, index) for index, (value, dense) in enumerate(graph.outputs)]
        self._homes: dict[Value, tuple[Value, Slice]] = {}
        self._readers: dict[Value, list[Node | None]] = {}
        self.flow = Flow(self)

        copies = [
            (value, result)
            for (value, _), result in zip(graph.outputs, self.results, strict=True)
            if reads_of(value.shape) or not self._pin(value, result)
        ]
        self._plan_graph(graph)
        for value, result in copies:
            self.copy(self._placed[value], result)
        self.flow.finish()

    def inner(self, graph: Graph, inputs: Sequence[Placed]) -> list[Placed]:
        """Add the steps of a body, and say where its results lie."""
        self._placed.update(zip(graph.inputs, inputs, strict=True))
        self._plan_graph(graph)
        return [self._placed[value] for value, _ in graph.outputs]

    def _plan_graph(self, graph: Graph) -> None:
        for value, number in graph.literals.items():
            self._placed[value] = Placed(Storage(Role.LITERAL, number=number), 0, Layout((), ()), value.dtype)
        # Each part goes into the last cat that takes it. Earlier cats of the same parts are then slices of that one.
        for node in graph.nodes:
            if isinstance(node.op, Cat) and graph.device == "cpu" and not reads_of(node.outputs[0].shape):
                self._homes.update({part: (node.outputs[0], view) for part, view in node.op.pieces(node.inputs)})
        self._readers |= graph.readers()
        self._plan(graph.nodes)

    def _plan(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, View):
                self._view(node, node.op)
            elif isinstance(node.op, Cat):
                self._cat(node, node.op)
            elif isinstance(node.op, Control):
                for y, placed in zip(
                    node.outputs, self.flow.add(node, [self._placed[x] for x in node.inputs]), strict=True
                ):
                    self._arrive(y, placed)
            else:
                self._compute(node)

    def _pin(self, value: Value, placed: Placed) -> bool:
        """Have the step that computes a value write it straight to where it is wanted, if no other place has it."""
        while value.node is not None and isinstance(value.node.op, View):
            source = value.node.inputs[0]
            inverse = value.node.op.inverse(source.shape)
            back = inverse.view(placed.layout) if inverse else None
            if back is None:
                return False
            value, placed = source, placed._replace(layout=back[0])
        if value in self._placed or value.node is None:
            return False
        self._placed[value] = placed
        return True

    def _fresh(self, value: Value, dense: Layout, constant: bool) -> Placed:
        # No step makes an empty tensor, so none could be kept.
        return _whole(Role.KEPT if constant and not value.is_empty else Role.ARENA, value, dense)

    def _destination(self, value: Value, preferred: Layout) -> Placed:
        """Where a value that is not constant will lie: within a cat's result, if it is a part of one."""
        nested = [value]  # each is a part of the next
        while nested[-1] not in self._placed and nested[-1] in self._homes and not nested[-1].is_empty:
            nested.append(self._homes[nested[-1]][0])
            preferred = ordered_like(preferred, nested[-1].shape)
        if nested[-1] not in self._placed:
            self._placed[nested[-1]] = self._fresh(nested[-1], preferred, constant=False)
        for part in reversed(nested[:-1]):
            whole, view = self._homes[part]
            self._placed[part] = _sliced(self._placed[whole], view)
        return self._placed[value]

    def _as_read(self, value: Value) -> Layout | None:
        """The layout in which the views that follow a value cost no copy, if it keeps the last dimension innermost."""
        views: list[Node] = []
        while reader := next(
            (n for n in self._readers.get(value, ()) if n and isinstance(n.op, Permute | Reshape)), None
        ):
            views.append(reader)
            (value,) = reader.outputs
        while views and not isinstance(views[-1].op, Reshape):
            views.pop()
        found = layout.contiguous(views[-1].outputs[0].shape) if views else None
        for view in reversed(views):
            assert isinstance(view.op, View)
            inverse = view.op.inverse(view.inputs[0].shape)
            back = inverse.view(found) if inverse and found else None
            found = back and back[0]
        return found if found and not reads_of(found) and same(found.strides[-1:], (1,)) else None

    def _stacked(self, value: Value) -> Placed | None:
        """Where a value lies within the stack that takes it, as the gradients of a joint projection's parts do."""
        for reader in self._readers.get(value, ()):
            if reader and reader.outputs[0] in self._homes and _stacks(reader, value):
                whole, view = self._homes[reader.outputs[0]]
                if view.dim == 0 and (whole in self._placed or (dense := self._as_read(whole))):
                    part = _sliced(self._placed.get(whole) or self._destination(whole, dense), view)  # type: ignore[arg-type]
                    return part._replace(layout=layout.select(part.layout, 0))
        return None

    def _preferred(self, op: Op, layouts: Sequence[Layout], value: Value) -> Layout:
        """Attention and batched products write each row anywhere at no cost."""
        is_free = isinstance(anchor_of(op), Attention | AttentionGrad | MatMul)
        as_read = self._as_read(value) if is_free and self._graph.device == "cpu" else None
        return as_read or op.preferred_layout(layouts, value.shape)

    def _cat(self, node: Node, op: Cat) -> None:
        """Copy only the parts that were not written in place."""
        (result,), parts = (
            node.outputs,
            [(self._placed[part], view) for part, view in op.pieces(node.inputs) if not part.is_empty],
        )
        whole = self._placed.get(result)
        if whole is None and parts:
            first = parts[0][0]
            whole = first._replace(layout=Layout(result.shape, first.layout.strides))
            if all(_is_identical(part, _sliced(whole, view)) for part, view in parts):
                self._placed[result] = whole
                return
        elif whole is not None and any(_is_same(part, _sliced(whole, view)) for part, view in parts):
            for part, view in parts:
                if not _is_same(part, _sliced(whole, view)):
                    self.copy(part, _sliced(whole, view))
            return
        self._compute(node)

    def _view(self, node: Node, op: View) -> None:
        (value,), source = node.inputs, self._placed[node.inputs[0]]
        viewed = op.view(source.layout)
        if viewed is None:
            copy = self._fresh(value, _copy_layout(op, source.layout), _is_constant(source))
            self.copy(source, copy)
            source, viewed = copy, op.view(copy.layout)
        assert viewed is not None
        placed = source._replace(layout=viewed[0], offset=source.offset + viewed[1])
        self._arrive(node.outputs[0], placed)

    def _arrive(self, value: Value, placed: Placed) -> None:
        """A value lies here, with no step of its own. If it had a place already, it is copied there."""
        wanted = self._placed.setdefault(value, placed)
        if not _is_identical(wanted, placed):
            self.copy(placed, wanted)

    def copy(self, source: Placed, destination: Placed) -> None:
        self.step(("copy",), Pointwise.copy(source.dtype), (source,), (destination,))

    def step(self, labels: tuple[str, ...], op: Op, inputs: tuple[Placed, ...], outputs: tuple[Placed, ...]) -> None:
        if problem := self._problem(op, inputs, outputs):
            self._add(labels, problem, self._choose(typical(problem)), inputs, outputs)

    def _problem(self, op: Op, inputs: tuple[Placed, ...], outputs: tuple[Placed, ...]) -> Problem | None:
        """None if there is nothing to compute."""
        device, specs = self._graph.device, (tuple(map(_spec, inputs)), tuple(map(_spec, outputs)))
        self.flow.needs((op, inputs, outputs))
        space = space_of((op, specs))
        if space and not any(typical(placed.layout.numel) > 0 for placed in outputs):
            space.takes_typical = False  # it could not be planned for
        if not any(typical(y.layout.numel) > 0 or not holds(has_elements(y.layout.shape) == 0) for y in outputs):
            return None
        for placed in outputs if device == "cpu" else ():
            check_allocatable(typical(placed.layout.shape), placed.dtype)
        target = self._target if device == "cpu" else None
        return Problem(op, *specs, device, self._threads, self._graph.dynamic or space is not None, target)

    def _add(
        self,
        labels: tuple[str, ...],
        problem: Problem,
        choice: Choice,
        inputs: tuple[Placed, ...],
        outputs: tuple[Placed, ...],
    ) -> None:
        usual = typical(problem)
        planned = Planned.of(labels, problem, choice, inputs, outputs)
        if (now := typical(planned.problem)) != usual:  # a guard has just ruled out the shape that it was chosen for
            planned = Planned.of(labels, planned.problem, self._choose(now), inputs, outputs)
        self.planned.append(planned)

    def _compute(self, node: Node) -> None:
        inputs = tuple(self._placed[value] for value in node.inputs)
        constant = all(map(_is_constant, inputs)) and not node.op.varies and space_of(node.op) is None
        constant = constant and not any(value in self._placed for value in node.outputs)
        layouts = [placed.layout for placed in inputs]
        preferred = {value: self._preferred(node.op, layouts, value) for value in node.outputs}
        if isinstance(node.op, AttentionGrad) and not constant:
            self._placed |= {v: home for v in node.outputs if v not in self._placed and (home := self._stacked(v))}
        outputs = tuple(
            self._fresh(v, dense, True) if constant else self._destination(v, dense) for v, dense in preferred.items()
        )
        if problem := self._problem(node.op, inputs, outputs):
            try:
                choice = self._choose(typical(problem))
            except NoPlanError:
                if not parts_of(node):
                    raise
                choice = None
            if choice is None or choice.split:
                self._plan(parts_of(node))
                return
            if choice.contested and self._parts_win(node, choice):
                return
            self._add(node.labels, problem, choice, inputs, outputs)
        self._placed.update(zip(node.outputs, outputs, strict=True))

    def _parts_win(self, node: Node, whole: Choice) -> bool:
        """Plan a node's parts, and take them back if the whole is faster."""
        count, placed = len(self.planned), dict(self._placed)
        with contextlib.suppress(NoPlanError):
            self._plan(parts_of(node))
            each_call = [p.choice for p in self.planned[count:] if not p.step.outputs[0].storage.constant]
            if not is_faster(whole, each_call):
                return True
        del self.planned[count:]
        self._placed = placed
        return False
