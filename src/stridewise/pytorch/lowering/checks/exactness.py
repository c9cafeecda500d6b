"""Finds the convolutions in a captured graph whose every result must depend on its own window alone.

Winograd's method spreads rounding error over a tile. That is harmless unless something tells an exact zero from a tiny
number, or a neighbour is huge or must stay unseen. The whole graph is read, so it does not matter where regions end.
The planner adds what a convolution's own padding shows.
"""

import enum
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.compat.schemas import Operator, operator_name
from stridewise.compat.training import is_backward
from stridewise.pytorch.lowering.table import fake

_KEY = "stridewise_exact"  # in the meta of a convolution, and of its gradient: a reason, or None
_CLEAR_OF_ZERO, _HUGE = 0.1, 1e4


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_JUMPS = _names(
    """lt le gt ge eq ne sign sgn signbit floor ceil trunc frac fmod remainder floor_divide heaviside threshold
    hardshrink logical_and logical_or logical_xor logical_not any all nonzero count_nonzero bucketize searchsorted
    argmax argmin sort topk kthvalue mode isin histc _unique2 unique_consecutive"""
)
_POLES = _names("sqrt rsqrt reciprocal log log2 log10 logit lgamma digamma acos asin acosh atanh atan2 angle")
_POLES_IN_SECOND = _names("div xlogy copysign")
_KINKS = _names("relu leaky_relu _prelu_kernel hardtanh abs clamp clamp_min")
_NEVER_ZERO = _names("exp exp2 sigmoid hardsigmoid softplus cos cosh")
_REDUCTIONS = _names("sum mean var std var_mean std_mean linalg_vector_norm norm")
_STEADYING = ("_norm", "softmax", "attention", "_loss", "cross_entropy", "addmm", "_like", "new_", "sym_")
_PADS = ("constant_pad_nd", "reflection_pad", "replication_pad", "circular_pad")
_FILLS = _names("masked_fill fill full full_like new_full scalar_tensor constant_pad_nd where")
_UNIFORM = _names("ones ones_like new_ones full full_like new_full")
_MIXES = _names("add sub mul where cat clone _to_copy getitem constant_pad_nd")


class _Need(enum.IntEnum):
    """What a reader cannot bear."""

    NORM = 1  # noise in place of a whole vector of zeros
    POLE = 2  # noise in place of a zero
    JUMP = 3  # noise on any exact value


class _Demand(NamedTuple):
    need: _Need
    reader: str


def _name(node: Node) -> str:
    if isinstance(node.target, Operator):
        return operator_name(node.target).removeprefix("stridewise::").partition(".")[0]
    return "getitem" if node.target is operator.getitem else ""


def _is_floating(item: Any) -> bool:
    return isinstance(tensor := fake(item), torch.Tensor) and tensor.is_floating_point()


def _is_view(node: Node) -> bool:
    return isinstance(node.target, Operator) and (node.target.is_view or _name(node) == "_unsafe_view")


def _numbers(node: Node) -> list[float]:
    return [number for number in node.args if isinstance(number, int | float)]


def _own_need(node: Node, name: str) -> tuple[_Need, Any] | None:
    """What an operator needs, and of which arguments."""
    converts = name in ("_to_copy", "copy") and not _is_floating(node)
    if name in _JUMPS or converts or node.kwargs.get("rounding_mode"):
        return _Need.JUMP, node.args
    if name in ("max", "min") and any(user.args[1:] == (1,) and user.users for user in node.users):
        return _Need.JUMP, node.args
    if name in _POLES_IN_SECOND:
        return _Need.POLE, node.args[1:]
    if name == "pow" and isinstance(exponent := node.args[1], int | float) and exponent >= 0 and exponent % 1 == 0:
        return None
    return (_Need.POLE, node.args) if name in _POLES or name == "pow" else None


def _covers_the_map(node: Node, name: str) -> bool:
    """A total over all positions is as exact as a tile's sum is."""
    if name not in (*_REDUCTIONS, "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"):
        return False
    x, y = fake(node.args[0]), fake(node)
    y = y[0] if isinstance(y, tuple | list) else y
    kept = [size for size in y.shape if not statically_known_true(size == 1)]
    outer = [size for size in x.shape[:2] if not statically_known_true(size == 1)]
    return len(kept) <= len(outer) and all(statically_known_true(a == b) for a, b in zip(kept, outer, strict=False))


def _passed_on(node: Node, name: str, demand: _Demand) -> _Demand | None:
    """What a demand on a result asks of the arguments. A bias or a norm leaves no exact values to keep."""
    if name == "convolution":
        return demand if node.args[2] is None else None
    if _covers_the_map(node, name):
        return None
    if name in _REDUCTIONS:
        return demand._replace(need=_Need.NORM) if demand.need is _Need.POLE else demand
    if any(part in name for part in _STEADYING):
        return None
    floor = node.args[1] if name in ("add", "clamp", "clamp_min") and len(node.args) > 1 else 0
    lifts = isinstance(floor, int | float) and floor >= _CLEAR_OF_ZERO
    if demand.need < _Need.JUMP and (name in _NEVER_ZERO or lifts):
        return None
    return demand


def _demands(nodes: list[Node]) -> dict[Node, _Demand]:
    demands: dict[Node, _Demand] = {}

    def ask(arguments: Any, demand: _Demand | None) -> None:
        if demand is not None:
            fx.node.map_arg(
                arguments, lambda source: demands.update({source: max(demands.get(source, demand), demand)})
            )

    for node in reversed(nodes):
        name = _name(node)
        if own := _own_need(node, name):
            ask(own[1], _Demand(own[0], "a conversion to integers" if "copy" in name else name))
        if node in demands:
            ask(node.args, _passed_on(node, name, demands[node]))
    return demands


def _is_lopsided(before: Any, after: Any) -> bool:
    """TensorFlow's "same" puts one more after, and means nothing by it. Sizes may be symbolic."""
    if isinstance(before, int) and isinstance(after, int):
        return not 0 <= after - before <= 1
    return isinstance(before, int) and before > 0


def _unpadded(conv: Node) -> bool:
    """Whether it reads, in some dimension, only what it is given."""
    taps, padding = fake(conv.args[1]).shape[2:], fake(conv.args[4])
    sides = padding * len(taps) if len(padding) == 1 else padding
    return any(pad == 0 and not statically_known_true(n == 1) for n, pad in zip(taps, sides, strict=True))


def _causal(nodes: list[Node]) -> set[Node]:
    """What follows from padding on one side, or from joining a past to a present, until it is padded evenly."""
    found: set[Node] = set()
    for node in nodes:
        name, follows = _name(node), not found.isdisjoint(node.all_input_nodes)
        if name.startswith(_PADS):
            amounts: Any = node.args[1]
            lopsided = any(map(_is_lopsided, amounts[::2], amounts[1::2]))
            follows = lopsided or (follows and any(amount == 0 for amount in amounts))
        elif name == "cat" and len(node.args) > 1:
            follows |= fake(node.args[1]) % fake(node).ndim > 1
        elif name == "convolution":
            follows &= _unpadded(node) or not any(fake(node.args[4]))
        if follows:
            found.add(node)
    return found


def _wide(nodes: list[Node]) -> dict[Node, str]:
    """The tensors in which neighbours may differ by many orders of magnitude, and what made them so."""
    found: dict[Node, str] = {}
    for node in nodes:
        name = _name(node)
        if name in ("exp", "exp2", "expm1") or (name in _FILLS and any(abs(n) >= _HUGE for n in _numbers(node))):
            found[node] = name
        elif name == "mul" and any(abs(n) >= _HUGE for n in _numbers(node)):
            found[node] = "a product with a huge number"
        elif (name in _MIXES or _is_view(node)) and (wide := [x for x in node.all_input_nodes if x in found]):
            found[node] = found[wide[0]]
    return found


def _origin(node: Any) -> Node:
    """Past views, padding, scaling and conversions between floating-point types."""
    while len(sources := node.all_input_nodes) == 1 and _is_floating(sources[0]):
        name = _name(node)
        scales = name in ("mul", "div") and _numbers(node)
        if not (_is_view(node) or scales or name in ("clone", "_to_copy", "repeat") or name.startswith(_PADS)):
            break
        node = sources[0]
    return node


def _is_cropped(conv: Node) -> bool:
    def crops(user: Node) -> bool:
        if _name(user) != "slice" or is_backward(user):
            return False
        sizes = zip(fake(user).shape[2:], fake(conv).shape[2:], strict=True)
        return not all(statically_known_true(kept == whole) for kept, whole in sizes)

    return any(map(crops, conv.users))


def _reason(conv: Node, demand: _Demand | None, causal: set[Node], wide: dict[Node, str]) -> str | None:
    x: Any = conv.args[0]
    if demand and (demand.need > _Need.NORM or conv.args[2] is None):
        return f"its result reaches {demand.reader}, which tells an exact value from a near one"
    if (x in causal and _unpadded(conv)) or _is_cropped(conv):
        return "it may be causal, for it is padded or cropped on one side"
    if x in wide:
        return f"its input comes from {wide[x]}, and may span many orders of magnitude"
    source, weight = _origin(x), _origin(conv.args[1])
    if _name(weight) in _UNIFORM or (conv.args[2] is None and _is_mask_or_square(source)):
        return "it sums a mask or squares, or has weights that are all alike, and so may give exact zeros"
    if _name(weight) in ("tril", "triu", "masked_fill", "where") or _is_masked(weight):
        return "it may be causal, for its weights are masked"
    return None


def _is_mask_or_square(node: Node) -> bool:
    if _name(node) == "_to_copy":
        return fake(node.args[0]).dtype is torch.bool
    return _name(node) in ("pow", "mul") and node.args[1] in ((2,) if _name(node) == "pow" else node.args[:1])


def _is_masked(weight: Node) -> bool:
    """A mask has an entry for each tap, where a scale for each channel has none."""
    if _name(weight) != "mul" or len(weight.all_input_nodes) != 2 or not all(map(_is_sized, weight.all_input_nodes)):
        return False
    return all(not statically_known_true(fake(factor).shape[-1] == 1) for factor in weight.all_input_nodes)


def _is_sized(node: Node) -> bool:
    return isinstance(tensor := fake(node), torch.Tensor) and tensor.ndim > 0


def _kink(conv: Node) -> str | None:
    """At an exact zero, noise would pick the slope. That changes only the gradient of the zeros in the window, which
    goes no further if a ReLU made them.
    """
    source = _origin(conv.args[0])
    while _name(source) == "getitem" or "pool" in _name(source):
        source = _origin(source.args[0])
    readers = [user for reader in conv.users for user in (reader.users if _name(reader) == "clone" else [reader])]
    kinks = [name for name in map(_name, readers) if name in _KINKS]
    if conv.args[2] is not None or not kinks or _name(source) == "relu":
        return None
    return f"it has no bias, and the gradient of {kinks[0]} tells an exact zero from a near one"


def mark_exact(graph: fx.Graph) -> None:
    """Note each convolution's reason. In a joint graph its gradients get the same."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    nodes = [node for node in calls if not is_backward(node)]
    demands, causal, wide = _demands(nodes), _causal(nodes), _wide(nodes)
    backward: list[Any] = [node.args for node in calls if _name(node) == "convolution_backward"]
    differentiated = {args[1:3] for args in backward if args[-1][0]}  # with respect to the input
    by_operands: dict[Any, str | None] = {}
    for node in calls:
        if _name(node) == "convolution":
            kink = _kink(node) if node.args[:2] in differentiated else None
            reason = node.meta.setdefault(_KEY, _reason(node, demands.get(node), causal, wide) or kink)
            by_operands[node.args[:2]] = by_operands.get(node.args[:2]) or reason
        elif _name(node) == "convolution_backward":
            node.meta.setdefault(_KEY, by_operands.get(node.args[1:3]))


def why_exact(node: Node) -> str | None:
    """Why a call must not spread rounding error among its results, if it must not."""
    if _name(node) not in ("convolution", "convolution_backward"):
        return None
    if _KEY not in node.meta:
        mark_exact(node.graph)
    return node.meta[_KEY]
