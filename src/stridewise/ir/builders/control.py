"""Sizes from data, branches and loops.

Each takes a `key` that tells it from all others of its model, such as its node's name, and that is the same whenever
the model is traced. Messages show it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise import layout
from stridewise.errors import DimensionError, DTypeError, Error, ShapeError, UnsupportedError
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops.control import Body, Branch, Loop, Read
from stridewise.ir.types import DType, TensorType
from stridewise.layout.sizes import Open
from stridewise.layout.space import LARGEST, Space
from stridewise.layout.symbolic import Size, known, maximum, must, reads_of, typical

_USUAL_TURNS = 8


class RankError(UnsupportedError):
    """Two ways through a model give one tensor different ranks."""


def _space(key: str) -> Space:
    if (space := Space.current()) is None:
        raise UnsupportedError(f"{key} depends on the values of tensors, which a model with batch_sizes cannot follow")
    return space


def _number(g: Graph, x: Value) -> Value:
    if not must(x.numel == 1):
        raise ShapeError(f"expected one number, but got a tensor of shape {list(x.shape)}")
    return g.cast(g.reshape(x, ()), DType.int64)


def size_from(g: Graph, x: Value, key: str, usual: int, low: int = 0, high: Size = LARGEST) -> Size:
    """The integer in a tensor of one element, as an open size. A call fails unless it is from `low` to `high`.

    Plans are made for `usual`. No branch of Python's can be taken on it: write `select`, `must` or `known`.
    """
    if isinstance(x.node and x.node.op, Read):
        return x.node.op.size  # type: ignore[union-attr]
    space = _space(key)
    size = space.read(key, max(min(usual, typical(high)), low), low, high)
    g.add(Read(size), _number(g, x))
    return space.spelling_of(size)


class _Built(NamedTuple):
    nodes: list[Node]
    results: list[Value]
    scope: Any


def _built(g: Graph, key: str, build: Callable[[], Sequence[Value]]) -> _Built:
    """What `build` adds to the graph, taken out of it."""
    outer, g.nodes = g.nodes, []
    try:
        with _space(key).scoped(key) as scope:
            return _Built(g.nodes, list(build()), scope)
    finally:
        g.nodes = outer


def _outside(g: Graph, parts: Sequence[_Built], own: Sequence[Value] = ()) -> list[Value]:
    made = {*own, *g.literals, *(y for part in parts for node in part.nodes for y in node.outputs)}
    used = (x for part in parts for x in (*(x for node in part.nodes for x in node.inputs), *part.results))
    return [x for x in dict.fromkeys(used) if x not in made]


def _body(g: Graph, part: _Built, inputs: Sequence[Value]) -> Body:
    """With values of its own, so that no pass looks through its inputs."""
    inner = Graph(g.device, g.dynamic)
    renamed = {x: inner.input(layout.contiguous(x.shape), x.dtype, x.constant) for x in inputs}

    def own(x: Value) -> Value:
        return renamed.get(x) or renamed.setdefault(x, inner.literal(g.literals[x], x.dtype))

    for node in part.nodes:
        outputs = tuple(Value(y.shape, y.dtype, y.constant) for y in node.outputs)
        inner.nodes.append(Node(node.op, tuple(map(own, node.inputs)), outputs, node.labels))
        renamed.update(zip(node.outputs, outputs, strict=True))
    for y in map(own, part.results):
        inner.output(y, layout.contiguous(y.shape))
    return Body(inner, part.scope)


def _check_alike(key: str, a: Sequence[Value | TensorType], b: Sequence[Value | TensorType]) -> None:
    if [x.dtype for x in a] != [y.dtype for y in b]:
        raise DTypeError(f"{key}: expected tensors of the same types, but got {list(a)} and {list(b)}")
    if [len(x.shape) for x in a] != [len(y.shape) for y in b]:
        raise RankError(f"the rank of a result depends on the values of tensors: {list(a)} or {list(b)}")


def branch(g: Graph, condition: Value | Open, key: str, *builds: Callable[[], Sequence[Value]]) -> Sequence[Value]:
    """The results of the first of two `builds` if the condition holds, and else of the second. Only that one runs.

    Each adds its nodes to `g`, and may use any value that is there. One that cannot take its shapes fails if it is run.
    """
    space, parts = _space(key), list[_Built | Error]()
    truth = (size_from(g, condition, key, 1, 0, 1) if isinstance(condition, Value) else condition) != 0
    if not reads_of(truth):
        return builds[not truth]()
    for side, build in zip(("then", "else"), builds, strict=True):
        try:
            parts.append(_built(g, f"{key} {side}", build))
        except (ShapeError, DimensionError) as error:
            parts.append(error)
    built = [part for part in parts if isinstance(part, _Built)]
    if not built:
        raise parts[0]  # type: ignore[misc]
    if len(built) == 1:
        space.refuse(truth if built[0] is parts[0] else 1 - truth, f"{key}: {parts[parts[0] is built[0]]}")
        return builds[built[0] is parts[1]]()
    _check_alike(key, built[0].results, built[1].results)
    sizes, results = [], []
    for number, (a, b) in enumerate(zip(built[0].results, built[1].results, strict=True)):
        shape: list[Size] = list(a.shape)
        for dim, (ours, theirs) in enumerate(zip(a.shape, b.shape, strict=True)):
            if not known(ours == theirs) or space.is_inner(ours):
                usual = max(typical(ours), typical(theirs), 1)
                sizes.append(size := space.read(f"size {dim} of result {number} of {key}", usual))
                shape[dim] = size
        results.append(TensorType(tuple(shape), a.dtype))
    inputs = _outside(g, built)
    first, second = (_body(g, part, inputs) for part in built)
    return g.add(Branch(truth, (first, second), tuple(results), tuple(sizes)), *inputs)


Turn = Callable[[Size, list[Value]], tuple[Value | None, Sequence[Value], Sequence[Value]]]


def loop(
    g: Graph, key: str, turn: Turn, state: Sequence[Value], limit: Size | None = None, go: Value | None = None
) -> Sequence[Value]:
    """The last state, and each row of all turns stacked. It runs while `go` holds, and at most `limit` times.

    `turn(count, state)` adds one run's nodes to `g`. It gives the next `go`, or None for no change, the next state and
    the rows. A state may change its sizes; rows may not.
    """
    space = _space(key)
    count, goes = space.read(f"the turn of {key}", _USUAL_TURNS // 2), space.read(f"the condition of {key}", 1, 0, 1)
    changing: dict[tuple[int, int], Open] = {}
    stops = [go is not None]

    def build() -> list[Value]:
        again, following, rows = turn(count, list(taken))
        _check_alike(key, state, following)
        stops.append(again is not None)
        return [g.literal(1, DType.int64) if again is None else _number(g, again), *following, *rows]

    shapes: list[list[Size]]
    while True:
        shapes = [[changing.get((n, dim), size) for dim, size in enumerate(x.shape)] for n, x in enumerate(state)]
        taken = [Value(tuple(shape), x.dtype, False) for shape, x in zip(shapes, state, strict=True)]
        part = _built(g, key, build)
        found = {
            (n, dim): space.read(f"size {dim} of state {n} of {key}", max(typical(after), 2))
            for n, (x, y) in enumerate(zip(taken, part.results[1:], strict=False))
            for dim, (before, after) in enumerate(zip(x.shape, y.shape, strict=True))
            if (n, dim) not in changing and not known(before == after)
        }
        if not found:
            break
        changing |= found

    first = {size: state[n].shape[dim] for (n, dim), size in changing.items()}
    following = {size: part.results[1 + n].shape[dim] for (n, dim), size in changing.items()}
    turning, types = reads_of((count, *changing.values())), [x.type for x in taken]
    for n, row in enumerate(part.results[1 + len(state) :]):
        shape: list[Size] = list(row.shape)
        for dim, size in enumerate(row.shape):
            if space.is_inner(size) or reads_of(size) & turning:
                shape[dim] = earlier = space.read(f"size {dim} of row {n} of {key}", max(typical(size), 1))
                first[earlier], following[earlier] = 0, size
                space.refuse((count == 0) | (earlier == size), f"the rows of {key}", part.scope)
        turns: Size = count if any(stops) or limit is None else maximum(limit, 0)
        types.append(TensorType((turns, *shape), row.dtype))
    # What is learnt about a size after the loop need not hold within it.
    last: dict[Size, Size] = {
        size: space.read(f"{size!r} at its end", max(size.typical, 2)) for size in (count, *first)
    }
    results = tuple(x._replace(shape=tuple(last.get(size, size) for size in x.shape)) for x in types)
    condition = goes * (1 if limit is None else count < limit)
    others = _outside(g, [part], taken)
    op = Loop(
        *(condition, _body(g, part, [*taken, *others]), len(state), count, goes),
        *(tuple(first.items()), tuple(following.items()), tuple((b, a) for a, b in last.items()), results),
    )
    return g.add(op, g.literal(1, DType.int64) if go is None else _number(g, go), *state, *others)
