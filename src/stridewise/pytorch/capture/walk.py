"""Searches of a captured graph. A chain of views can be longer than Python's stack is deep, so none recurses."""

from collections.abc import Callable, Iterable

from torch.fx import Node


def _spread(start: Node, neighbours: Callable[[Node], Iterable[Node]], through: Callable[[Node], bool]) -> list[Node]:
    found: dict[Node, None] = {}
    pending = [start]
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found[node] = None
                if through(node):
                    pending.append(node)
    return list(found)


def readers(node: Node, through: Callable[[Node], bool]) -> list[Node]:
    """The node's users, and in turn the users of those that pass `through`."""
    return _spread(node, lambda node: node.users, through)


def sources(node: Node, through: Callable[[Node], bool]) -> list[Node]:
    """The node's inputs, and in turn the inputs of those that pass `through`."""
    return _spread(node, lambda node: node.all_input_nodes, through)
