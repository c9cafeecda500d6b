"""Moves formulas from after a cat of convolutions to before it, where `fuse` makes them epilogues."""

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Cat, Conv, Pointwise, Slice
from stridewise.layout.symbolic import known, same


def with_late_cats(graph: Graph) -> Graph:
    """The same graph, changed in place."""
    if graph.device != "cpu" or not any(isinstance(node.op, Cat) for node in graph.nodes):
        return graph
    readers, nodes, graph.nodes = graph.readers(), graph.nodes, []
    private = {
        value for value, found in readers.items() if len(found) == 1 and not value.constant and not value.is_empty
    }
    open_ends: set[Value] = set()  # results of a convolution or its epilogue, to which the one reader could be added
    cats: dict[Value, Node] = {}  # of those alone
    for node in nodes:
        result = node.outputs[0]
        if joined := next((x for x in node.inputs if x in cats and _takes_parts(node, x)), None):
            graph.nodes.remove(cats[joined])
            node = _on_parts(graph, node, cats[joined])
            open_ends.update(node.inputs)
        graph.nodes.append(node)
        if result not in private:
            continue
        if isinstance(node.op, Cat) and open_ends.issuperset(node.inputs):
            cats[result] = node
        elif isinstance(node.op, Conv) or any(x in open_ends and _takes_parts(node, x) for x in node.inputs):
            open_ends.add(result)
    return graph


def _takes_parts(node: Node, x: Value) -> bool:
    """Whether it is a formula of x, and of other operands that an epilogue reads in place."""
    if not isinstance(node.op, Pointwise) or len(node.outputs) > 1 or not same(node.outputs[0].shape, x.shape):
        return False
    return all(z.constant or same(z.shape, x.shape) for z in node.inputs)


def _on_parts(g: Graph, node: Node, cat: Node) -> Node:
    """Add the formula of each part, and give the cat of those."""
    assert isinstance(cat.op, Cat)
    (whole,), g.label = cat.outputs, node.labels[0]
    results = [
        g.apply(node.op, *(part if z is whole else _beside(g, z, whole, view) for z in node.inputs))
        for part, view in cat.op.pieces(cat.inputs)
    ]
    return Node(cat.op, tuple(results), node.outputs, cat.labels)


def _beside(g: Graph, z: Value, whole: Value, view: Slice) -> Value:
    """What meets that slice of `whole`, of an operand that broadcasts against it."""
    dim = view.dim - whole.ndim + z.ndim
    return g.slice(z, dim, view.start, view.count) if dim >= 0 and not known(z.shape[dim] <= 1) else z
