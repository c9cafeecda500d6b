"""Rewrites that let more of a training step fuse."""

import math
from dataclasses import replace

from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Conv, ConvDgrad, ConvWgrad, Linear, MatMul, Permute, Pointwise, Reduce, Reshape, View
from stridewise.ir.ops.base import anchor_of
from stridewise.ir.passes.neighbours import as_fused
from stridewise.ir.passes.simplify import simplify
from stridewise.ir.types import DType
from stridewise.layout.symbolic import same, space_of

_POINTWISE_WGRAD = ConvWgrad((1,), ((0, 0),), (1,), 1, (1,))
_SMALLEST = 1 << 18  # elements; fewer are still in the cache for the next step
_SHORTEST_ROW = 14  # a depthwise convolution has totals for each row, which must be small beside it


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


def with_channel_sums(graph: Graph) -> Graph:
    """Join to a convolution the sums over each channel of its result, which a batch norm takes in both passes.

    As a step of their own they would read it all back from memory. It changes the graph, after `with_neighbours`.
    """
    for total in [node for node in graph.nodes if graph.device == "cpu" and _sums_channels(node)]:
        makers = dict.fromkeys(value.node for value in total.inputs if value.node)
        maker = next((node for node in makers if _can_sum(node)), None)
        if maker is None:
            continue
        position = graph.nodes.index(maker)
        later = set(graph.nodes[position:])
        views = [view for value in total.inputs if value.node is not maker for view in _makers_among(value, later)]
        if all(isinstance(view.op, View) for view in views) and _join(maker, total):
            rest = (node for node in graph.nodes[position:] if node is not total and node not in views)
            graph.nodes[position:] = [*dict.fromkeys(views), *rest]
    return graph


def _sums_channels(node: Node) -> bool:
    ndim = node.outputs[0].ndim
    return isinstance(node.op, Reduce) and node.op.how == "sum" and node.op.dims == (0, *range(2, ndim))


def _can_sum(node: Node) -> bool:
    """Of the kinds that no faster engine would take without the sums."""
    op, y = anchor_of(node.op), node.outputs[0]
    if not isinstance(op, Conv | ConvDgrad) or space_of(y.shape) or y.numel < _SMALLEST or y.constant:
        return False
    if any(x.dtype is not DType.float32 for x in (node.inputs[0], *node.outputs)) or space_of(node.inputs[0].shape):
        return False
    if not {"prologue"}.issuperset(as_fused(node).neighbours):
        return False
    if op.groups > 1:
        return op.groups == node.inputs[0].shape[1] == y.shape[1] and y.shape[-1] >= _SHORTEST_ROW
    return math.prod((*node.inputs[1].shape[2:], *op.stride)) == 1 and set(op.padding) == {(0, 0)}


def _makers_among(value: Value, nodes: set[Node]) -> list[Node]:
    """Those that lead to a value through their first inputs, in order."""
    found: list[Node] = []
    while value.node in nodes:
        found.append(value.node)
        if not isinstance(value.node.op, View):
            break
        value = value.node.inputs[0]
    return found[::-1]


def _join(node: Node, total: Node) -> bool:
    """What only the sums read becomes an operand of the epilogue too, and so is fetched during the product."""
    op, reduce, shape = as_fused(node), total.op, node.outputs[0].shape
    assert isinstance(reduce, Reduce)
    if reduce.prologue.infer(*(value.type for value in total.inputs))[0].shape != shape:
        return False
    stop, formula = op.prologue_start, op.epilogue.formula
    operands = node.inputs[op.arity : stop]
    added = tuple(dict.fromkeys(value for value in total.inputs if value not in (*operands, *node.outputs)))
    epilogue = Formula.trace(lambda *given: formula(*given[: formula.arity]), formula.arity + len(added))
    arguments = (*operands, *added, *node.outputs)
    terms = Formula.trace(
        lambda *given: reduce.prologue.formula(*(given[arguments.index(x)] for x in total.inputs)), len(arguments)
    )
    sums = Pointwise(terms, reduce.prologue.dtypes, reduce.prologue.compute)
    node.op = replace(op, epilogue=replace(op.epilogue, formula=epilogue), sums=sums)
    node.inputs = (*node.inputs[:stop], *added, *node.inputs[stop:])
    node.outputs, node.labels = (*node.outputs, *total.outputs), (*node.labels, total.labels[-1])
    for value in total.outputs:
        value.node = node
    return True
