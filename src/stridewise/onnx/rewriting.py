"""The loop that the reader's passes share."""

from collections.abc import Callable

from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.passes.simplify import live


class Rewriting:
    """Copies a graph into `g`, node by node."""

    def __init__(self, source: Graph) -> None:
        source.nodes = live(source)[0]
        self._source, self.readers = source, source.readers()
        self.g = Graph(source.device, source.dynamic)
        self.g.inputs, self.g.literals = source.inputs, source.literals
        self._renamed: dict[Value, Value] = {}

    def new(self, old: Value) -> Value:
        return self._renamed.get(old, old)

    def run(self, replacement: Callable[[Node], Value | None]) -> Graph:
        """`replacement` may build something else for a node of one result."""
        for node in self._source.nodes:
            self.g.label = node.labels[0]
            built = replacement(node) if len(node.outputs) == 1 else None
            results = [built] if built else self.g.add(node.op, *map(self.new, node.inputs))
            self._renamed.update(zip(node.outputs, results, strict=True))
        self.g.outputs = [(self.new(value), placed) for value, placed in self._source.outputs]
        return self.g
