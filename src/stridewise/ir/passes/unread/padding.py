"""Lets linear layers and attention skip the padded tokens of a batch, where no output can tell.

From the keys and values of masked attention, the place of the tokens is followed backwards through row-wise nodes, to
the *entries* that these start from. A tensor may hold anything in the rows of unwanted tokens if each of its readers
can bear that: masked attention, a masked pooling, a slice or a lookup of tokens, which are then wanted too, or a
row-wise node whose own result may. `masks.py` says which tokens a call wants.

Eager multiplies a hidden value by zero, so a NaN there reaches the result. That is kept by wanting any token that is
not moderate at an entry, and by passing only nodes that keep it finite (`finite.py`).

`with_padding_marked` runs before fusion, and leaves a `Wanted` before each input that may be skipped.
`with_marks_joined` runs after it, and makes those neighbours of their steps.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stridewise.ir.formula import IDENTITY, Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Attention, Fused, Linear, Op, Pointwise, Reduce, Slice
from stridewise.ir.ops.base import anchor_of
from stridewise.ir.ops.control import Control
from stridewise.ir.passes.neighbours import as_fused
from stridewise.ir.passes.simplify import live, simplify
from stridewise.ir.passes.unread import places
from stridewise.ir.passes.unread.finite import Signs
from stridewise.ir.passes.unread.masks import Tokens, rises_with_score
from stridewise.ir.passes.unread.picks import Pick
from stridewise.ir.passes.unread.places import Digit, Place
from stridewise.ir.types import DType, Shape, TensorType
from stridewise.layout.symbolic import Size, known, typical

_LEAST_FLOPS = 1 << 24  # in the steps that may skip; finding the wanted tokens takes some ten small launches
_MOST_MASKS = 4  # each is read twice
_PRODUCT, _TIMES_ZERO = Formula.trace(lambda a, b: a * b, 2), Formula.trace(lambda a: a * 0, 1)


@dataclass(frozen=True)
class Wanted(Op):
    """(x, a flag for each of its rows) → x. It is never planned."""

    kind = "wanted"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs[:1]


class _Read(NamedTuple):
    """How a node reads a tensor: by tokens at a `place`, as a slice, or else in any way."""

    place: Place | None = None
    skips: bool = False
    sliced: Slice | None = None


class _Unfit(Exception):
    """The graph stays as it is."""


def _descendants(g: Graph, sources: Iterable[Value]) -> set[Value]:
    found = set(sources)
    for node in g.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _ancestors(g: Graph, x: Value) -> set[Node]:
    found, needed = set(), {x}
    for node in reversed(g.nodes):
        if not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(node.inputs)
    return found


def _sizes(node: Node) -> tuple[Size, Size]:
    """An attention's samples and keys."""
    y = node.outputs[0]
    return y.shape[0] if y.ndim > 2 else 1, node.inputs[1].shape[-2]


def with_padding_marked(graph: Graph) -> Graph:
    """A new graph, or the same one if nothing can be skipped."""
    is_masked = any(isinstance(node.op, Attention) and node.op.modifier.arity > 1 for node in graph.nodes)
    if graph.device != "cpu" or not is_masked or any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    g = simplify(graph)
    g.literals = dict(g.literals)
    try:
        _Padding(g).mark()
    except _Unfit:
        return graph
    return g


class _Padding:
    def __init__(self, g: Graph) -> None:
        self._g, self._signs, self._readers = g, Signs(g), g.readers()
        products = (n.outputs[0] for n in g.nodes if isinstance(n.op, Linear | Attention) and not n.outputs[0].constant)
        self._deep = _descendants(g, products)
        self._data = _descendants(g, (x for x in g.inputs if not x.constant))
        masked = list(filter(self._may_hide_keys, g.nodes))
        if not masked:
            raise _Unfit
        ((self._sizes, _),) = Counter(map(_sizes, masked)).most_common(1)
        self._masked = {
            node for node in masked if all(known(a == b) for a, b in zip(_sizes(node), self._sizes, strict=True))
        }
        self._reads = {y: [_Read()] for y, _ in g.outputs}
        self._marks: dict[Node, dict[int, Place]] = {}  # the inputs to mark
        self._gates: dict[Node, Place] = {}  # products with zero, which must not meet what was skipped
        self._reasons: list[Callable[[Tokens], None]] = []
        self._settled: set[Node] = set()
        self._masks: dict[Hashable, Node] = {}
        self._spellings: dict[Hashable, int] = {}
        self._numbers: dict[Value, int] = {}

    def _may_hide_keys(self, node: Node) -> bool:
        op, operands = node.op, node.inputs[3:]
        if (
            not isinstance(op, Attention)
            or op.causal
            or len(node.outputs) > 1
            or len(operands) != op.modifier.arity - 1
        ):
            return False
        y, (_, keys) = node.outputs[0], _sizes(node)
        if y.is_empty or y.dtype is DType.float16 or known(keys <= 1) or not self._deep.isdisjoint(operands):
            return False
        if y.ndim > 2 and not all(x.ndim == y.ndim and known(x.shape[0] == y.shape[0]) for x in node.inputs[:3]):
            return False
        by_key = (x for x in operands if x.ndim and not known(x.shape[-1] == 1))
        return not self._data.isdisjoint(by_key) and rises_with_score(op.modifier)

    def _place(self, shape: Shape, sample: int, token: int) -> Place:
        return Place(None if known(self._sizes[0] == 1) else Digit.of(shape, sample), Digit.of(shape, token))

    def _number(self, x: Value) -> int:
        """Equal for values that are computed alike, as each layer's copy of a mask is."""
        if x not in self._numbers:
            spelling: Hashable = (repr(self._g.literals[x]), x.dtype) if x in self._g.literals else x
            if x.node and not x.node.op.varies:
                spelling = x.node.op, x.node.outputs.index(x), *map(self._number, x.node.inputs)
            self._numbers[x] = self._spellings.setdefault(spelling, len(self._spellings))
        return self._numbers[x]

    def _demand(self, y: Value) -> tuple[Place | None, bool]:
        """Where its tokens lie, if that matters, and whether the unwanted ones may be skipped."""
        reads = self._reads.get(y, [])
        place, *others = [read.place for read in reads if read.place] or [Place(None, None)]
        if place.token is None:
            return None, False
        if not all(map(place.is_same, others)):
            raise _Unfit
        slices = [op for _, _, op in reads if op and place.token.is_same(Digit.of(y.shape, op.dim))]
        skips = len(slices) + sum(read.skips for read in reads) == len(reads)
        for op in slices if skips else ():
            self._reasons.append(lambda t, s=op: t.add_range(s.start, s.start + (s.count - 1) * s.step + 1))  # type: ignore[misc]
        return place, skips

    def _enters(self, x: Value, place: Place) -> None:
        self._reasons.append(lambda tokens: tokens.add_entry(x, place))

    def _passed(self, node: Node, place: Place, skips: bool) -> list[_Read] | None:
        """How a row-wise node reads its inputs, given how its result is read."""
        found = places.of_inputs(node, place) if node.outputs[0] in self._deep else None
        if found is None or not self._signs.stays_finite(node, [own.token is None for own in found]):
            return None
        if isinstance(node.op, Attention):  # a mask can spoil a query's row, so `Tokens` must have seen it
            operands = found[3:] if node not in self._masked else []
            if any(own.token for own in (*found[1:3], *operands)):
                return None
            y = node.outputs[0]
            if node in self._masked and not place.is_same(self._place(y.shape, 0, y.ndim - 2)):
                return None
            found[1:] = [Place(None, None)] * len(found[1:])
        if isinstance(node.op, Linear) and any(own.token for own in found[1:]):
            return None
        reads = []
        for x, own in zip(node.inputs, found, strict=True):
            is_shared = x.constant or (own.sample is None) != (place.sample is None)
            if own.token and is_shared:
                self._enters(x, own)
            reads.append(_Read(own, skips) if own.token and not is_shared else _Read())
        if skips and isinstance(node.op, Linear | Attention) and reads[0].place:
            self._marks[node] = {0: reads[0].place}
        return reads

    def _pooled(self, node: Node) -> list[_Read] | None:
        """If it is a reduction's term that does not depend on the tokens which a mask leaves out."""
        y, (samples, count) = node.outputs[0], self._sizes
        total, *others = [node] if isinstance(node.op, Reduce) else self._readers.get(y, [None])
        op = node.op.prologue if isinstance(node.op, Reduce) else node.op
        if others or not total or not isinstance(total.op, Reduce) or not isinstance(op, Pointwise):
            return None
        deep = [x for x in node.inputs if x in self._deep]
        if len(deep) != 1 or len(total.op.dims) != 1 or len(op.formula.terms) != 1 or len(node.outputs) > 1:
            return None
        (x,), (dim,) = deep, total.op.dims
        if x.ndim != y.ndim or x.ndim != total.outputs[0].ndim or not known(x.shape[dim] == count):
            return None
        sample = next((d for d, size in enumerate(x.shape) if d != dim and known(size == samples)), None)
        if sample is None or (total is not node and total.op.prologue.formula != IDENTITY):
            return None
        place, ((name, operands),) = self._place(x.shape, sample, dim), op.formula.terms
        if total is node:
            is_gate = op.formula == _TIMES_ZERO
        elif not all(known(a == b) for a, b in zip(x.shape, y.shape, strict=True)):
            return None
        elif is_gate := op.formula == _PRODUCT:
            self._mask_of_pooling(node, place, 1 - node.inputs.index(x), lambda factor: factor.ne(0))
        elif name == "where" and isinstance(operands[0], int) and operands.count(at := node.inputs.index(x)) == 1:
            if operands[0] == at:
                return None
            self._mask_of_pooling(node, place, operands[0], lambda c: c.ne(0) if operands[1] == at else c.eq(0))
            return [_Read(place, True) if z is x else _Read() for z in node.inputs]
        if not is_gate:
            return None
        if total.op.how not in ("sum", "mean"):  # the sign of a zero could show
            return None
        self._gates[node] = place
        return [_Read(place, True) if z is x else _Read() for z in node.inputs]

    def _mask_of_pooling(self, node: Node, place: Place, position: int, takes: Callable[[Any], Any]) -> None:
        mask, shape = node.inputs[position], node.outputs[0].shape
        self._reasons.append(lambda tokens: tokens.add_where(self._g.expand(mask, shape), place, takes))

    def _picks_tokens(self, node: Node) -> bool:
        """Whether it looks up tokens, which are then wanted. Its views count as a part of it."""
        pick, rows = Pick.of(node, self._readers), math.prod(self._sizes)
        if not pick or pick.source not in self._deep or not known(math.prod(pick.source.shape[:-1]) == rows):
            return False
        self._reads.setdefault(pick.source, []).append(
            _Read(self._place((*self._sizes, pick.source.shape[-1]), 0, 1), True)
        )
        self._settled.update(pick.views)
        for index in node.inputs[1:]:
            self._reads.setdefault(index, []).append(_Read())

        def add(tokens: Tokens) -> None:
            counts = self._g.reshape(pick.counts(self._g), self._sizes)
            tokens.add_where(counts, self._place(counts.shape, 0, 1), lambda count: count > 0)

        self._reasons.append(add)
        return True

    def _visit(self, node: Node) -> None:
        demands = list(map(self._demand, node.outputs))
        place, skips = demands[0]
        if node in self._settled or (not place and self._picks_tokens(node)):
            return
        reads = self._passed(node, place, skips) if place else self._pooled(node)
        if reads is None:
            reads = [_Read(sliced=node.op if isinstance(node.op, Slice) else None) for _ in node.inputs]
            for y, (own, _) in zip(node.outputs, demands, strict=True):
                if own:
                    self._enters(y, own)
        if node in self._masked:
            skips_queries = node in self._marks
            for position in (1, 2):
                x = node.inputs[position]
                reads[position] = _Read(self._place(x.shape, 0, x.ndim - 2), True)
            self._marks.setdefault(node, {})[1] = self._place(node.inputs[1].shape, 0, node.inputs[1].ndim - 2)
            numbers = map(self._number, node.inputs[3:])
            self._masks[replace(node.op, scale=1), node.outputs[0].ndim, skips_queries, *numbers] = node  # type: ignore[call-arg]
        for x, read in zip(node.inputs, reads, strict=True):
            self._reads.setdefault(x, []).append(read)

    def mark(self) -> None:
        g, nodes = self._g, list(self._g.nodes)
        for node in reversed(nodes):
            self._visit(node)
        for x in g.inputs:
            if place := self._demand(x)[0]:
                self._enters(x, place)
        flops = sum(typical(n.op.flops([x.type for x in n.inputs], n.outputs[0].type)) for n in self._marks)
        if flops < _LEAST_FLOPS or len(self._masks) > _MOST_MASKS:
            raise _Unfit

        g.label = "wanted tokens"
        tokens = Tokens(g, *self._sizes)
        for node in self._masks.values():
            assert isinstance(node.op, Attention)
            tokens.add_mask(node.op, node.inputs[3:], node.outputs[0].ndim, 0 in self._marks[node])
        for reason in self._reasons:
            reason(tokens)
        for x in self._signs.epsilons:
            tokens.add_epsilon(x)
        wanted = tokens.wanted()
        first = _ancestors(g, wanted)
        if not first.isdisjoint((*self._marks, *self._gates)):
            raise _Unfit
        g.nodes = [node for node in g.nodes if node in first]
        for node in nodes:
            if node not in first:
                self._rewrite(node, wanted)
                g.nodes.append(node)

    def _rewrite(self, node: Node, wanted: Value) -> None:
        g, inputs = self._g, list(node.inputs)
        for position, place in self._marks.get(node, {}).items():
            if flags := places.for_rows(g, wanted, inputs[position].shape, place):
                inputs[position] = g.apply(Wanted(), inputs[position], flags)
        if node in self._gates:
            position = next(i for i, x in enumerate(inputs) if x in self._deep)
            shape = inputs[position].shape
            flags = places.for_rows(g, wanted, (*shape, 1), self._gates[node])
            assert flags is not None
            inputs[position] = g.map(
                lambda a, is_wanted: is_wanted.where(a, 0), inputs[position], g.reshape(flags, shape)
            )
        node.inputs = tuple(inputs)


def with_marks_joined(graph: Graph) -> Graph:
    """The same graph, changed in place. A mark that fusion has moved away from its step is only dropped."""
    marks = {node.outputs[0]: node.inputs for node in graph.nodes if isinstance(node.op, Wanted)}
    if not marks:
        return graph
    for node in graph.nodes:
        flags = [marks[x][1] if x in marks else None for x in node.inputs[:2]]
        node.inputs = tuple(marks[x][0] if x in marks else x for x in node.inputs)
        if any(flags) and isinstance(anchor_of(node.op), Linear | Attention):
            fused: Fused = as_fused(node)
            node.op = replace(fused, wanted_rows=bool(flags[0]), wanted_keys=bool(flags[1]))
            node.inputs += tuple(filter(None, flags))
    graph.nodes = live(graph)[0]
    return graph
