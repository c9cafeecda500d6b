"""Rewrites that bring operators next to what they can fuse with. They build a new graph, and leave the old one be."""

from dataclasses import replace

from stridewise.ir.builders.matmul import only_regroups
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Conv, Linear, Pad, Permute, Pointwise, Reshape, View
from stridewise.ir.ops.control import Control
from stridewise.ir.passes.views import follows_linear, merged_once, rows_first, splits, squeezed
from stridewise.layout.symbolic import known, same


def simplify(graph: Graph) -> Graph:
    """Drop what nothing reads, fold zero padding into convolutions, and move views out of the way of epilogues."""
    result = Graph(graph.device, graph.dynamic)
    result.inputs, result.literals = graph.inputs, graph.literals
    nodes, needed = live(graph)
    readers = graph.readers()
    renamed: dict[Value, Value] = {}
    for node in nodes:
        result.label = node.labels[0]
        op = node.op.first_only() if needed.isdisjoint(node.outputs[1:]) else node.op
        inputs = [renamed.get(value, value) for value in node.inputs]
        if isinstance(op, Reshape):
            y = merged_once(result, inputs[0], op.shape)
            outputs: tuple[Value, ...] = (rows_first(result, y) if follows_linear(node, readers) else y,)
        elif isinstance(op, Permute):
            outputs = (result.permute(inputs[0], op.dims),)
        elif isinstance(op, Pointwise):
            outputs = _pointwise(result, op, inputs)
        elif isinstance(op, Conv):
            outputs = _convolution(result, op, inputs)
        elif isinstance(op, Linear):
            outputs = _linear(result, op, inputs)
        else:
            outputs = result.add(op, *inputs)
        renamed.update(zip(node.outputs, outputs, strict=False))
    result.outputs = [(renamed.get(value, value), placed) for value, placed in graph.outputs]
    result.nodes = live(result)[0]
    return result


def live(graph: Graph) -> tuple[list[Node], set[Value]]:
    """The nodes and the values that the outputs need."""
    needed = {value for value, _ in graph.outputs}
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or isinstance(node.op, Control):
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1], needed


def _convolution(graph: Graph, op: Conv, inputs: list[Value]) -> tuple[Value, ...]:
    producer = None if op.zero_point else inputs[0].node  # a quantised one pads with its zero point
    if producer and isinstance(pad := producer.op, Pad) and pad.value == 0 and same(sum(pad.padding[:2], ()), (0,) * 4):
        padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(op.padding, pad.padding[2:], strict=True))
        return graph.add(replace(op, padding=padding), producer.inputs[0], *inputs[1:])
    return graph.add(op, *inputs)


def _linear(graph: Graph, op: Linear, inputs: list[Value]) -> tuple[Value, ...]:
    """Capture flattens a linear layer's input and unflattens its result; work on the unflattened tensor instead."""
    x, producer = inputs[0], inputs[0].node
    if producer and isinstance(producer.op, Reshape) and only_regroups(producer.inputs[0].shape, x.shape, 1):
        y = graph.apply(op, producer.inputs[0], *inputs[1:])
        return (graph.reshape(y, (*x.shape[:-1], y.shape[-1])),)
    return graph.add(op, *inputs)


def _pointwise(graph: Graph, op: Pointwise, inputs: list[Value]) -> tuple[Value, ...]:
    """f(view(y), z) → view(f(y, inverse view(z))), where that puts f next to the operator that made y."""
    shape = op.infer(*(value.type for value in inputs))[0].shape
    for value in inputs:
        view = value.node
        if view is None or not same(value.shape, shape) or value.constant or not isinstance(view.op, Permute | Reshape):
            continue
        source = view.inputs[0]
        if source.node is None or isinstance(source.node.op, View):
            continue
        if isinstance(view.op, Permute):
            back = [view.op.dims.index(dim) for dim in range(len(shape))]
            moved = [graph.permute(graph.reshape(z, (1,) * (len(shape) - z.ndim) + z.shape), back) for z in inputs]
            return tuple(graph.permute(y, view.op.dims) for y in graph.add(op, *moved))
        # Reshaping another operand could cost a copy, unless only dimensions of size 1 come and go.
        squeezes = same(squeezed(shape), squeezed(source.shape))
        whole = [z for z in inputs if z is value or (squeezes and known(z.numel == value.numel))]
        if all(z in whole or known(z.numel == 1) for z in inputs):
            moved = [graph.reshape(z, source.shape if z in whole else ()) for z in inputs]
            return tuple(graph.reshape(y, shape) for y in graph.add(op, *moved))
        if _joins_windows(value, source, inputs):
            moved = [graph.reshape(z, source.shape if same(z.shape, shape) else (z.numel,)) for z in inputs]
            return tuple(graph.reshape(y, shape) for y in graph.add(op, *moved))
    return graph.add(op, *inputs)


def _joins_windows(value: Value, source: Value, operands: list[Value]) -> bool:
    """Whether a reshape only merges a linear layer's rows, which the other operands can be split into for nothing."""
    if source.node is None or not isinstance(source.node.op, Linear) or not same(source.shape[-1:], value.shape[-1:]):
        return False
    others = [z for z in operands if z is not value]
    if any(z.node is not None and z.node.op.takes_epilogue for z in others):
        return False
    fitting = value.shape, value.shape[-1:], ()
    return splits(value.shape, source.shape) and all(any(same(z.shape, shape) for shape in fitting) for z in others)
