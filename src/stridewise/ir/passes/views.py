"""Rewrites of reshapes that would copy: those that cut a map into windows or patches, and join them again."""

import itertools
import operator
from collections.abc import Sequence

from stridewise.ir.builders.matmul import only_regroups, with_rank
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import Expand, Linear, Permute, Pointwise, Reshape
from stridewise.ir.types import Shape
from stridewise.layout.symbolic import known, same, when_large


def refinement(shapes: Sequence[Shape]) -> Shape | None:
    """The coarsest shape that only splits the dimensions of each of these, so that reshaping to it never copies."""
    if all(same(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    bounds = dict.fromkeys([1, *(n for shape in shapes for n in itertools.accumulate(shape, operator.mul))])
    if 0 in bounds:
        return None
    pairs = list(itertools.pairwise(sorted(bounds, key=when_large)))
    return tuple(b // a for a, b in pairs) if all(known(b // a * a == b) for a, b in pairs) else None


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if not known(size == 1))


def compact(g: Graph, x: Value) -> Value:
    """With size 1 in the dimensions along which it is known to repeat."""
    node = x.node
    if node and isinstance(node.op, Expand):
        return with_rank(g, compact(g, node.inputs[0]), x.ndim)
    if node and isinstance(node.op, Pointwise) and len(node.inputs) == len(node.outputs) == 1:
        source = compact(g, node.inputs[0])
        return x if source is node.inputs[0] else g.apply(node.op, source)
    if node and isinstance(node.op, Reshape) and same(squeezed(x.shape), squeezed(node.inputs[0].shape)):
        source = compact(g, node.inputs[0])
        sizes = iter(n for n, full in zip(source.shape, node.inputs[0].shape, strict=True) if not known(full == 1))
        return g.reshape(source, [1 if known(n == 1) else next(sizes) for n in x.shape])
    return x


def splits(coarse: Shape, fine: Shape) -> bool:
    return same(coarse, fine) or ((parts := refinement([coarse, fine])) is not None and same(parts, squeezed(fine)))


def merged_once(graph: Graph, x: Value, shape: Shape) -> Value:
    """x reshaped. If it is a permuted reshape, that one only splits, and leaves all merging, and any copy, to this."""
    inner = x.node.inputs[0] if x.node and isinstance(x.node.op, Permute) else None
    if inner is None or inner.node is None or not isinstance(inner.node.op, Reshape):
        return graph.reshape(x, shape)
    (source,) = inner.node.inputs
    parts = refinement([source.shape, inner.shape])
    if parts is None or splits(source.shape, inner.shape) or splits(x.shape, shape):
        return graph.reshape(x, shape)
    counts = {end: count for count, end in enumerate(itertools.accumulate(parts, operator.mul, initial=1))}
    stops = [counts[stop] for stop in itertools.accumulate(inner.shape, operator.mul)]
    owners = [next(dim for dim, stop in enumerate(stops) if part < stop) for part in range(len(parts))]
    dims: Sequence[int] = x.node.op.dims  # type: ignore[union-attr]
    order = sorted(range(len(parts)), key=lambda part: dims.index(owners[part]))
    return graph.reshape(graph.permute(graph.reshape(source, parts), order), shape)


def follows_linear(node: Node, readers: dict[Value, list[Node | None]]) -> bool:
    """Whether a view is the only use of a linear layer's result, through other views."""
    (x,) = node.inputs
    if x.node is None or len(readers[x]) > 1:
        return False
    return (
        follows_linear(x.node, readers) if isinstance(x.node.op, Reshape | Permute) else isinstance(x.node.op, Linear)
    )


def rows_first(graph: Graph, y: Value) -> Value:
    """A linear layer's reshaped result, with the splitting or reordering of rows moved to its input.

    The kernel finds its input's rows wherever they are, and what follows can then be its epilogue.
    """
    if y.node is None or not isinstance(y.node.op, Reshape) or not only_regroups(y.node.inputs[0].shape, y.shape, 1):
        return y
    (source,) = y.node.inputs
    order = source.node.op if source.node and isinstance(source.node.op, Permute) else None
    product = source.node.inputs[0].node if source.node and order else source.node
    if product is None or not isinstance(product.op, Linear):
        return y
    x, *weights = product.inputs
    if order is None and y.ndim > source.ndim and splits(source.shape, y.shape):
        x = graph.reshape(x, (*y.shape[:-1], x.shape[-1]))
    elif order and order.dims[-1] == x.ndim - 1 and graph.device == "cpu" and not splits(source.shape, y.shape):
        x = graph.permute(x, order.dims)
    else:
        return y
    label, graph.label = graph.label, product.labels[0]
    result = graph.apply(product.op, x, *weights)
    graph.label = label
    return graph.reshape(result, y.shape)
