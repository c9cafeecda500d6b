"""Moves formulas from after a cat of convolutions to before it, where `fuse` makes them epilogues."""

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Cat, Conv, Pointwise


def with_late_cats(graph: Graph) -> Graph:
    """The same graph, changed in place."""
    if graph.device != "cpu" or not any(isinstance(node.op, Cat) for node in graph.nodes):
        return graph
    readers, nodes, graph.nodes = graph.readers(), graph.nodes, []
    private = {value for value, found in readers.items() if len(found) == 1 and not value.constant and value.numel}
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
    if not isinstance(node.op, Pointwise) or [y.shape for y in node.outputs] != [x.shape]:
        return False
    return all(z.constant or z.shape == x.shape for z in node.inputs)


def _on_parts(g: Graph, node: Node, cat: Node) -> Node:
    """Add the formula of each part, and give the cat of those."""
    assert isinstance(cat.op, Cat)
    (whole,), start, results = cat.outputs, 0, []
    back, g.label = cat.op.dim - whole.ndim, node.labels[0]
    for part in cat.inputs:
        size = part.shape[back]
        operands = [
            part if z is whole else g.slice(z, z.ndim + back, start, size) if _varies(z, back) else z
            for z in node.inputs
        ]
        results.append(g.apply(node.op, *operands))
        start += size
    return Node(cat.op, tuple(results), node.outputs, cat.labels)


def _varies(z: Value, back: int) -> bool:
    return z.ndim >= -back and z.shape[back] > 1
