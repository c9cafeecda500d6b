"""Rewrites that let more of a training step fuse."""

from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import ConvWgrad, Linear, MatMul, Permute, Pointwise, Reshape, View
from stridewise.ir.passes.simplify import simplify
from stridewise.layout.symbolic import same, space_of

_POINTWISE_WGRAD = ConvWgrad((1,), ((0, 0),), (1,), 1, (1,))


def arranged(graph: Graph, backward: bool) -> Graph:
    """A graph to fuse in place of a forward or a backward pass, which is used up."""
    if backward and graph.device == "cpu":
        graph.nodes = [part for node in graph.nodes for part in _as_weight_gradient(node)]
    graph = simplify(graph)
    nodes = _delay_weight_gradients(graph.nodes)
    graph.nodes = _delay_views(_join_activations(nodes) if backward else nodes)
    return graph


def _delay_views(nodes: list[Node]) -> list[Node]:
    """Each node after those it reads, and views no sooner: one that is only saved could keep an epilogue apart."""
    ordered: dict[Node, None] = {}
    pending = sorted(nodes, key=lambda node: isinstance(node.op, View))[::-1]
    while pending:
        source = next((v.node for v in pending[-1].inputs if v.node is not None and v.node not in ordered), None)
        if source is None:
            ordered[pending.pop()] = None
        else:
            pending.append(source)
    return list(ordered)


def _join_activations(nodes: list[Node]) -> list[Node]:
    """A recomputed activation and its gradient read the same tensor, and share most of their arithmetic."""
    activations: dict[Value, Node] = {}  # by argument, for as long as only views and weight gradients follow from them
    origins: dict[Value, Value] = {}
    joined = set()
    for node in nodes:
        arguments = [origins[value] for value in node.inputs if value in origins]
        if isinstance(node.op, View | ConvWgrad) and len(arguments) == 1:
            origins.update(dict.fromkeys(node.outputs, arguments[0]))
            continue
        for argument in arguments:
            activations.pop(argument, None)
        if not isinstance(node.op, Pointwise):
            continue
        shared = next((value for value in node.inputs if value in activations), None)
        if shared is not None and _absorb(node, activations[shared]):
            joined.add(activations.pop(shared))
        elif len(node.inputs) == 1 and not node.inputs[0].constant:
            activations[node.inputs[0]] = node
            origins.update(dict.fromkeys(node.outputs, node.inputs[0]))
    return [node for node in nodes if node not in joined]


def _absorb(node: Node, unary: Node) -> bool:
    """Make a pointwise node give the results of a unary one on one of its inputs too, if they are alike."""
    op, other, position = node.op, unary.op, node.inputs.index(unary.inputs[0])
    assert isinstance(op, Pointwise) and isinstance(other, Pointwise)
    if op.compute is not other.compute or not same(node.outputs[0].shape, unary.outputs[0].shape):
        return False
    formula = Formula.trace(lambda *terms: [*op.formula(*terms), *other.formula(terms[position])], len(node.inputs))
    node.op, node.outputs = Pointwise(formula, op.dtypes + other.dtypes, op.compute), node.outputs + unary.outputs
    for value in unary.outputs:
        value.node = node
    return True


def _as_weight_gradient(node: Node) -> list[Node]:
    """A linear layer's dyᵀ x sums over rows, as the weight gradient of a 1×1 convolution does over pixels."""
    if not isinstance(node.op, Linear | MatMul) or len(node.inputs) > 2 or space_of(node.outputs[0].shape):
        return [node]
    dy, x = node.inputs
    if (dy.ndim, x.ndim) != (2, 2) or dy.node is None or not isinstance(dy.node.op, Permute):
        return [node]
    turned = [Node.of(Permute((1, 0)), [x], node.labels)] if isinstance(node.op, MatMul) else []  # its rows are open
    x = turned[0].outputs[0] if turned else x
    views = [Node.of(Reshape((1, *value.shape)), [value], node.labels) for value in (x, dy)]
    product = Node.of(_POINTWISE_WGRAD, [view.outputs[0] for view in views], node.labels)
    return [*turned, *views, product, Node(Reshape(node.outputs[0].shape), product.outputs, node.outputs, node.labels)]


def _delay_weight_gradients(nodes: list[Node]) -> list[Node]:
    """Let the pointwise operators after a weight gradient go first.

    A recomputed activation can then come out of the data gradient's epilogue, which needs it anyway for its mask.
    """
    ordered: list[Node] = []
    held: list[Node] = []
    waiting: set[Value] = set()
    for node in nodes:
        is_light = isinstance(node.op, Pointwise | View)
        if not is_light:
            ordered += held
            held, waiting = [], set()
        if isinstance(node.op, ConvWgrad) or not waiting.isdisjoint(node.inputs):
            held.append(node)
            waiting.update(node.outputs)
        else:
            ordered.append(node)
    return ordered + held
