"""The loop of the passes that replace one node at a time."""

from collections.abc import Callable

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.passes.simplify import live
from stridewise.layout.symbolic import same


def are_alike(a: Value, b: Value) -> bool:
    """Whether they are known to have one type."""
    return a.dtype is b.dtype and same(a.shape, b.shape)


class Rewriting:
    """Copies what the outputs of a graph need into `g`. Both graphs share the nodes that no replacement reaches."""

    def __init__(self, source: Graph) -> None:
        self.g = g = Graph(source.device, source.dynamic)
        g.inputs, g.literals, g.outputs = source.inputs, source.literals, source.outputs
        self._nodes = g.nodes = live(source)[0]
        self.readers, g.nodes = g.readers(), []
        self._renamed: dict[Value, Value] = {}

    def new(self, old: Value) -> Value:
        return self._renamed.get(old, old)

    def run(self, replacement: Callable[[Node], Value | None]) -> Graph:
        """`replacement` may build something else for a node of one result. It counts if it has that result's type."""
        g = self.g
        for node in self._nodes:
            g.label = node.labels[0]
            if len(node.outputs) == 1 and (y := replacement(node)) and are_alike(y, node.outputs[0]):
                self._renamed[node.outputs[0]] = y
            elif self._renamed.keys().isdisjoint(node.inputs):
                g.nodes.append(node)
            else:
                g.nodes.append(Node.of(node.op, list(map(self.new, node.inputs)), node.labels))
                self._renamed.update(zip(node.outputs, g.nodes[-1].outputs, strict=True))
        g.outputs = [(self.new(value), placed) for value, placed in g.outputs]
        return g
