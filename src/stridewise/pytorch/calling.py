"""Makes an inference graph cheap to call. A model has hundreds of weights, and Python should touch none of them."""

import operator

from torch import fx

from stridewise.pytorch.capture.region import Region


def on_one_tuple(parts: fx.GraphModule) -> fx.GraphModule:
    """The same partitioned graph, with all its inputs in one tuple, in which each region finds its own weights."""
    graph = fx.Graph()
    arguments = graph.placeholder("arguments")
    positions = {node: position for position, node in enumerate(parts.graph.find_nodes(op="placeholder"))}
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.call_function(operator.getitem, (arguments, positions[node]))
        return copies[node]

    for node in parts.graph.nodes:
        region = parts.get_submodule(node.target) if node.op == "call_module" else None
        if isinstance(region, Region):
            region.find_weights_at([positions[weight] for weight in node.args[: region.weight_count]])
            others = fx.map_arg(node.args[region.weight_count :], copy_of)
            copies[node] = graph.call_function(region.run, (arguments, *others))
        elif node.op != "placeholder":
            copies[node] = graph.node_copy(node, copy_of)
    return fx.GraphModule(parts, graph)
