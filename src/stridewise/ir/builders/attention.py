"""Scaled dot-product attention, its gradients, and the softmax that it stands for."""

import math
from collections.abc import Sequence

from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.builders.axes import wrap
from stridewise.ir.builders.matmul import matmul, transposed, with_rank
from stridewise.ir.builders.reductions import reduce
from stridewise.ir.formula import IDENTITY
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Attention, AttentionGrad
from stridewise.ir.ops.attention import ADD_MASK
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import is_open, known, maximum, must_equal

Dropout = tuple[float, Value]  # a rate above 0, and whether each weight is kept


def safe_softmax(g: Graph, x: Value, dim: int) -> Value:
    """A softmax that gives zeros, and not NaN, where every entry is minus infinity."""
    dims, wide = [wrap(dim, x.ndim)][: x.ndim], x.dtype.accumulator
    (peak,) = reduce(g, "max", dims, lambda a: a, x, dtype=wide)
    (total,) = reduce(g, "sum", dims, lambda a, m: (a - m).exp(), x, peak, dtype=wide)
    return g.map(lambda a, m, s: m.eq(-math.inf).where(0, (a - m).exp() / s), x, peak, total)


def scale_of(q: Value, scale: float | None) -> float:
    if scale is not None:
        return scale if is_open(scale) else float(scale)
    depth = maximum(q.shape[-1] if q.ndim else 1, 1)
    return 1 / (depth**0.5 if is_open(depth) else math.sqrt(depth))


def additive_mask(g: Graph, mask: Value, dtype: DType) -> Value:
    """A boolean mask is true where a key is seen."""
    if mask.dtype is DType.bool:
        return g.map(lambda seen: seen.where(0, -math.inf), mask, dtype=dtype.accumulator)
    if mask.dtype not in FLOATS:
        raise DTypeError(f"attention: the mask must be boolean or floating-point, but is {mask.dtype}")
    return mask


def _shared_heads(q: Value, k: Value, v: Value) -> int:
    """How many heads of keys and values there are, if each serves a group of query heads; else 0."""
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ShapeError(f"attention: grouped heads need 3 or more dimensions, but key is {list(k.shape)}")
    heads, counts = q.shape[-3], {k.shape[-3], v.shape[-3]}
    if counts <= {heads, 1}:
        return 0
    if any(count == 0 or heads % count for count in counts):
        raise ShapeError(
            f"attention: the heads of key {list(k.shape)} and value {list(v.shape)} must divide those of query "
            f"{list(q.shape)}"
        )
    return math.lcm(*counts)


def _in_groups(g: Graph, x: Value, groups: int) -> Value:
    """[..., heads, m, n] as [..., groups, heads in a group, m, n]. Fewer heads than groups are repeated."""
    if not groups:
        return x
    x = with_rank(g, x, 3)
    *outer, heads, m, n = x.shape
    if 1 < heads < groups:
        x, heads = g.expand(g.reshape(x, (*outer, heads, 1, m, n)), (*outer, heads, groups // heads, m, n)), groups
    return g.reshape(x, (*outer, *((1, 1) if heads == 1 else (groups, heads // groups)), m, n))


def _ungrouped(g: Graph, x: Value, groups: int) -> Value:
    return g.reshape(x, (*x.shape[:-4], x.shape[-4] * x.shape[-3], *x.shape[-2:])) if groups else x


def _masks(g: Graph, mask: Value | None, q: Value, groups: int) -> list[Value]:
    if mask is None:
        return []
    if groups and mask.ndim > 2 and mask.shape[-3] not in (1, q.shape[-3]):
        raise ShapeError(f"attention: mask {list(mask.shape)} does not fit the heads of query {list(q.shape)}")
    return [additive_mask(g, mask, q.dtype)]


def attention(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    safe: bool = True,
    dropout: Dropout | None = None,
) -> list[Value]:
    """softmax(scale q kᵀ + mask) v, then each query's log-sum-exp.

    With `grouped`, neighbouring query heads share a head of k and v. `ops.Attention` describes the rest.
    """
    masks = _masks(g, mask, q, _shared_heads(q, k, v) if grouped else 0)
    rate, *kept = dropout or (0.0,)
    op = Attention(scale_of(q, scale), causal, ADD_MASK if masks else IDENTITY, safe, statistics=True, dropout=rate)
    y, statistics = attended(g, op, q, k, v, *masks, *kept, grouped=grouped)
    return [y, g.reshape(statistics, statistics.shape[:-1])]


def attended(g: Graph, op: Attention, *inputs: Value, grouped: bool) -> list[Value]:
    """The results of an attention with any modifier."""
    groups = _shared_heads(*inputs[:3]) if grouped else 0
    return [_ungrouped(g, x, groups) for x in g.add(op, *(_in_groups(g, x, groups) for x in inputs))]


def summed_to(g: Graph, x: Value, shape: Sequence[int]) -> Value:
    """The gradient of a tensor of `shape`, from that of its broadcast."""
    padded = (*[1] * (x.ndim - len(shape)), *shape)
    dims = [dim for dim, size in enumerate(padded) if not known(size == x.shape[dim])]
    return g.reshape(reduce(g, "sum", dims, lambda a: a, x, dtype=x.dtype)[0] if dims else x, shape)


def attention_gradients(
    g: Graph,
    dy: Value,
    q: Value,
    k: Value,
    v: Value,
    y: Value,
    statistics: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    dropout: Dropout | None = None,
) -> list[Value]:
    """For q, k and v, given both results of `attention`."""
    groups = _shared_heads(q, k, v) if grouped else 0
    masks = _masks(g, mask, q, groups)
    rate, *kept = dropout or (0.0,)
    inputs = (q, k, v, dy, y, g.reshape(statistics, (*statistics.shape, 1)), *masks, *kept)
    op = AttentionGrad(scale_of(q, scale), causal, ADD_MASK if masks else IDENTITY, dropout=rate)
    gradients = [_ungrouped(g, x, groups) for x in g.add(op, *(_in_groups(g, x, groups) for x in inputs))]

    def gathered(dx: Value, x: Value) -> Value:
        if groups:
            *outer, heads, m, n = dx.shape
            dx = g.reshape(dx, (*outer, x.shape[-3], heads // x.shape[-3], m, n))
            return g.reshape(summed_to(g, dx, (*x.shape[:-2], 1, m, n)), x.shape)
        return summed_to(g, dx, x.shape)

    return list(map(gathered, gradients, (q, k, v)))


def mask_gradient(g: Graph, *operands: Value, scale: float | None = None, grouped: bool = False) -> Value:
    """For an additive mask, given the operands of `attention_gradients`. This one writes the scores out."""
    dy, q, k, v, y, statistics, mask = operands
    groups, factor, wide = _shared_heads(q, k, v) if grouped else 0, scale_of(q, scale), q.dtype.accumulator

    def product(a: Value, b: Value) -> Value:
        a, b = (_in_groups(g, g.cast(x, wide), groups) for x in (a, b))
        return _ungrouped(g, matmul(g, a, transposed(g, b)), groups)

    (mean,) = reduce(g, "sum", [y.ndim - 1], lambda a, b: a * b, dy, y, dtype=wide)
    terms = (product(q, k), mask, g.reshape(statistics, mean.shape), product(dy, v), mean)
    slopes = g.map(lambda score, bias, top, loss, m: (score * factor + bias - top).exp() * (loss - m), *terms)
    return g.cast(summed_to(g, slopes, mask.shape), mask.dtype)


def rms_norm(g: Graph, x: Value, shape: Sequence[int], weight: Value | None, eps: float) -> list[Value]:
    """y, then 1 / sqrt(mean square + eps) over the trailing `shape`, whose dimensions it keeps with size 1."""
    outer = x.ndim - len(shape)
    if not all(
        must_equal(own, tuple(shape)) for own in (x.shape[max(outer, 0) :], *([weight.shape] if weight else []))
    ):
        raise ShapeError(f"rms_norm: input {list(x.shape)} and the weight must end in {list(shape)}")
    (square,) = reduce(g, "mean", range(outer, x.ndim), lambda a: a * a, x, dtype=x.dtype.accumulator)
    factor = g.map(lambda s: 1 / (s + eps).sqrt(), square)
    return [g.map(lambda a, f, w: a * f if w is None else a * f * w, x, factor, weight), factor]
