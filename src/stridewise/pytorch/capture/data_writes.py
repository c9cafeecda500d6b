"""`weight.data = value` and `weight.data *= mask` inside a captured function.

AOTAutograd makes other writes to inputs after a graph has run, but it can assign `.data` only within the graph. There
it then makes all of them.
"""

import operator

import torch
from torch import fx
from torch.fx import Node

aten = torch.ops.aten
_ASSIGN = aten.shallow_copy_data_
_WRITES = (_ASSIGN, aten.set_, aten.copy_)
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv, operator.imod)
_IN_PLACE += (operator.ipow, operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift)  # type: ignore[assignment]


def _returns_its_operand(node: Node) -> bool:
    """With new values, and the same memory and layout."""
    if node.op != "call_method":
        return node.target in _IN_PLACE
    packet = getattr(aten, str(node.target), None) if str(node.target).endswith("_") else None
    return packet is not None and all(
        torch.Tag.pointwise in getattr(packet, name).tags for name in packet.overloads()[:1]
    )


def drop_idle_assignments(module: fx.GraphModule) -> None:
    """`w.data *= m` works in place, and then assigns `w.data` to itself. Capture cannot train through that."""
    assigned = set()
    for node in module.graph.find_nodes(op="call_function", target=_ASSIGN):
        tensor, value = node.args
        while isinstance(value, Node) and _returns_its_operand(value):
            value = value.args[0]
        is_data = isinstance(value, Node) and value.target is torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
        if is_data and value.args[0] is tensor and tensor not in assigned:
            node.replace_all_uses_with(tensor)
            module.graph.erase_node(node)
            module.recompile()
        else:
            assigned.add(tensor)


def assigns_data(module: fx.GraphModule) -> bool:
    return any(node.target in (_ASSIGN, "set_", torch.Tensor.set_) for node in module.graph.nodes)


def write_inputs_last(parts: fx.GraphModule) -> None:
    """A partitioned graph may have put off regions and views that read the old values."""
    late: dict[Node, None] = {}
    output = parts.graph.output_node()
    for node in parts.graph.nodes:
        writes = getattr(node.target, "overloadpacket", None) in _WRITES and node.args[0].op == "placeholder"
        if node is not output and (writes or not late.keys().isdisjoint(node.all_input_nodes)):
            late[node] = None
    for node in late:
        output.prepend(node)
    if late:
        parts.recompile()
