"""Lowers the nodes of a captured graph: a region's, or all of them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stridewise.compat.schemas import Operator
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.layout.symbolic import maximum, minimum, select, space_of
from stridewise.pytorch.lowering.pointwise import Varying
from stridewise.pytorch.lowering.table import Lowering, fake_results

# Questions about a tensor that its eager layout answers.
LAYOUT_QUERIES: dict[Any, Callable[..., int]] = {
    torch.ops.aten.sym_size.int: lambda x, dim: x.eager.shape[dim],
    torch.ops.aten.sym_stride.int: lambda x, dim: x.eager.strides[dim],
    torch.ops.aten.sym_numel.default: lambda x: x.eager.numel,
}


def _sum(*terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], list | tuple) else terms)


# Torch's arithmetic on sizes, where it would refuse an open one or pin it. Python's operators take them as they are.
_ON_OPEN_SIZES: dict[str, Callable[..., Any]] = {
    "sym_max": maximum,
    "sym_min": minimum,
    "sym_sum": _sum,
    "sym_float": lambda a: a * 1.0,
    "sym_int": math.trunc,
    "sym_not": lambda a: a == 0,
    "sym_ite": select,
    **dict.fromkeys(("sqrt", "sym_sqrt", "_sym_sqrt"), lambda a: a**0.5),
}


def lower_nodes(g: Lowering, nodes: Iterable[Node], known: dict[Node, Any]) -> None:
    """Add the calls among `nodes` to `g`, and their results to `known`. No operator may have an `objection`.

    `known` starts with what the calls read from outside: a `Lowered` for a tensor, and the value of a number.
    """
    for node in nodes:
        if node.op != "call_function":
            continue
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        if node.target in LAYOUT_QUERIES:
            known[node] = LAYOUT_QUERIES[node.target](*args)
        elif isinstance(node.target, Operator):
            dtypes = [None if result is None else FROM_TORCH[result.dtype] for result in fake_results(node)]
            if torch.Tag.pointwise in node.target.tags and fake_results(node)[0].is_floating_point():
                args = tuple(map(_varying, args, node.args))
            known[node] = g.call(node.target, args, dict(kwargs), dtypes)
        else:  # `getitem`, or arithmetic on sizes
            assert callable(node.target)
            known[node] = _arithmetic(node.target, args)(*args, **kwargs)


def _arithmetic(target: Callable[..., Any], args: Any) -> Callable[..., Any]:
    ours = _ON_OPEN_SIZES.get(getattr(target, "__name__", ""))
    return ours if ours and space_of(args) else target


def _varying(value: Any, source: Any) -> Any:
    return Varying(value) if isinstance(source, Node) and isinstance(value, int | float) else value
