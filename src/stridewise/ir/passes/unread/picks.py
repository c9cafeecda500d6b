"""Moves a lookup of whole rows, such as each sample's last token, ahead of the products that make those rows.

It goes back as far as operators work on the last dimension alone: in a transformer, to the last attention. The indices
may be data, and are checked wherever the lookup ends up.
"""

import math
from typing import NamedTuple

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Gather, Linear, Normalize, Permute, Pointwise, Reduce, Reshape, Scatter, View
from stridewise.ir.ops.control import Control
from stridewise.ir.passes.simplify import live, simplify
from stridewise.ir.passes.unread.rows import is_worth_sparing
from stridewise.ir.passes.views import compact
from stridewise.ir.types import DType, Shape
from stridewise.layout.symbolic import known, same, typical

Readers = dict[Value, list[Node | None]]


class Pick(NamedTuple):
    """A gather of whole rows of `source`, which it reads through views that keep the last dimension."""

    gather: Node
    source: Value
    views: tuple[Node, ...]

    @staticmethod
    def of(node: Node, readers: Readers) -> "Pick | None":
        if not isinstance(node.op, Gather) or node.inputs[0].constant or node.outputs[0].is_empty:
            return None
        (x, *indices), views = node.inputs, []
        if not all(i.ndim and known(compact(Graph(), i).shape[-1] == 1) for i in indices):
            return None
        while x.node and len(readers[x]) == 1 and _keeps_rows(x.node):
            views.append(x.node)
            (x,) = x.node.inputs
        is_whole = same(x.shape[-1:], node.outputs[0].shape[-1:])
        return Pick(node, x, tuple(views[::-1])) if is_whole else None

    def _indices(self, g: Graph) -> list[Value]:
        return [compact(g, index) for index in self.gather.inputs[1:]]

    def rows_of(self, g: Graph, x: Value, rows: Shape) -> Value:
        """Of a tensor that broadcasts to `rows`, which are the source's in any shape, but for its last dimension."""
        width = x.shape[-1] if x.ndim else 1
        if all(known(size == 1) for size in x.shape[:-1]):
            return g.reshape(x, x.shape[-1:])
        x = g.reshape(g.expand(x, (*rows, width)), (*self.source.shape[:-1], width))
        for view in self.views:
            x = (
                g.apply(view.op, x)
                if isinstance(view.op, Permute)
                else g.reshape(x, (*view.outputs[0].shape[:-1], width))
            )
        return g.expand(g.apply(self.gather.op, x, *self._indices(g)), (*self.gather.outputs[0].shape[:-1], width))

    def counts(self, g: Graph) -> Value:
        """How often each row of the source is read, as [..., 1]."""
        op, (table, *_), (y,) = self.gather.op, self.gather.inputs, self.gather.outputs
        assert isinstance(op, Gather)
        ones = g.full((*y.shape[:-1], 1), 1, DType.float32)
        x = g.apply(Scatter((*table.shape[:-1], 1), op.wraps), ones, *self._indices(g))
        for view in reversed(self.views):
            assert isinstance(view.op, View)
            inverse = view.op.inverse((*view.inputs[0].shape[:-1], 1))
            assert inverse is not None
            x = g.apply(inverse, x)
        return x


def _keeps_rows(node: Node) -> bool:
    if isinstance(node.op, Permute):
        return node.op.dims[-1] == len(node.op.dims) - 1
    return isinstance(node.op, Reshape) and same(node.inputs[0].shape[-1:], node.op.shape[-1:])


def _row_inputs(node: Node) -> tuple[Value, ...]:
    """Those that have a row for each of the result's, if it works row by row."""
    op, y = node.op, node.outputs[0]
    if len(node.outputs) > 1 or y.constant:
        return ()
    if isinstance(op, Pointwise) or (isinstance(op, Reduce) and op.dims == (y.ndim - 1,)):
        return node.inputs
    return (
        node.inputs[:1] if isinstance(op, Linear | Normalize) or (isinstance(op, Reshape) and _keeps_rows(node)) else ()
    )


def _picked_nodes(g: Graph, pick: Pick, readers: Readers) -> set[Node]:
    """Those whose results are needed only in the picked rows."""
    rows, found = math.prod(pick.source.shape[:-1]), {pick.views[0] if pick.views else pick.gather}
    for node in reversed(g.nodes):
        y = node.outputs[0]
        if _row_inputs(node) and known(math.prod(y.shape[:-1]) == rows) and found.issuperset(readers[y]):  # type: ignore[arg-type]
            found.add(node)
    return found - {pick.gather, *pick.views}


def _pays(pick: Pick, nodes: set[Node]) -> bool:
    picked, rows = (typical(math.prod(y.shape[:-1])) for y in (pick.gather.outputs[0], pick.source))
    flops = sum(typical(node.op.flops([x.type for x in node.inputs], node.outputs[0].type)) for node in nodes)
    return is_worth_sparing(1 - picked / max(rows, 1), flops)


def with_early_picks(graph: Graph) -> Graph:
    """A new graph, or the same one if no product has enough to spare."""
    kinds = {type(node.op) for node in graph.nodes if node.inputs and not node.inputs[0].constant}
    if graph.device != "cpu" or not {Gather, Linear} <= kinds or any(issubclass(kind, Control) for kind in kinds):
        return graph
    g = simplify(graph)
    readers = g.readers()
    for gather in g.nodes[::-1]:
        if (pick := Pick.of(gather, readers)) and _pays(pick, nodes := _picked_nodes(g, pick, readers)):
            _move(g, pick, nodes)
            graph, readers = g, g.readers()
    return graph


def _move(g: Graph, pick: Pick, moved: set[Node]) -> None:
    """The nodes run where the gather stood, since its indices may come late."""
    place, made = g.nodes.index(pick.gather), dict[Value, Value]()
    g.nodes, later = g.nodes[:place], g.nodes[place + 1 :]
    for node in [node for node in g.nodes if node in moved]:
        by_rows, g.label = _row_inputs(node), pick.gather.labels[0]
        rows = (node.inputs if isinstance(node.op, Reshape) else node.outputs)[0].shape[:-1]
        inputs = [made.get(x) or pick.rows_of(g, x, rows) for x in by_rows]
        g.label = node.labels[0]
        op = node.op
        if isinstance(op, Reduce):
            op = Reduce(op.how, (pick.gather.outputs[0].ndim - 1,), op.prologue)
        made[node.outputs[0]] = (
            inputs[0] if isinstance(op, Reshape) else g.apply(op, *inputs, *node.inputs[len(inputs) :])
        )
    (y,) = pick.gather.outputs
    g.nodes += [Node(Reshape(y.shape), (made[pick.source],), (y,), pick.gather.labels), *later]
    g.nodes = live(g)[0]
