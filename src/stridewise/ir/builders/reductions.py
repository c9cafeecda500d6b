"""Reductions, and the softmax that is made of them. A `dim` that is None or empty names every dimension."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.errors import DimensionError, ShapeError
from stridewise.ir.builders.axes import Ints, wrap
from stridewise.ir.formula import Formula
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Pointwise, Reduce
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import known, minimum, must


def reduce(
    g: Graph, how: Any, dims: Sequence[int], function: Callable[..., Any], *operands: Value, dtype: DType
) -> tuple[Value, ...]:
    """Each result of `function(*operands)` reduced over `dims`, which are kept with size 1."""
    traced = Formula.trace(function, len(operands))
    prologue = Pointwise(traced, (dtype,) * len(traced.results), dtype.accumulator)
    return g.add(Reduce(how, tuple(sorted(dims)), prologue), *operands)


def moments(g: Graph, x: Value, dims: Sequence[int], dtype: DType | None = None) -> tuple[Value, Value]:
    """The mean and the biased variance. Sums of x and its square would lose the variance under a large mean."""
    if g.device == "cpu" and dtype is None and x.dtype is not DType.float64 and not x.is_empty:
        return _moments_in_one_pass(g, x, dims)
    (mean,) = reduce(g, "mean", dims, lambda a: a, x, dtype=dtype or x.dtype.accumulator)
    return mean, reduce(g, "mean", dims, lambda a, m: (a - m) * (a - m), x, mean, dtype=mean.dtype)[0]


def _moments_in_one_pass(g: Graph, x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """From the distances to the first element, in float64. That lies within sqrt(n) deviations of the mean."""
    first = x
    for dim in dims:
        first = g.slice(first, dim, 0, minimum(x.shape[dim], 1))

    def finite(a: Any) -> Any:
        return (a.abs() < math.inf).where(a, 0)

    if all(known(x.shape[dim] >= 1) for dim in dims):
        pivot = g.map(finite, first, dtype=DType.float64)
    else:  # the sum of that one element, or of none
        (pivot,) = reduce(g, "sum", dims, finite, first, dtype=DType.float64)
    shift, square = reduce(g, "mean", dims, lambda a, p: (a - p, (a - p) * (a - p)), x, pivot, dtype=DType.float64)
    both = Formula.trace(lambda p, m, s: (p + m, (s - m * m).maximum(0)), 3)
    mean, variance = g.add(Pointwise(both, (x.dtype.accumulator,) * 2, DType.float64), pivot, shift, square)
    return mean, variance


def _dims(x: Value, dim: Ints | None) -> list[int]:
    named = [wrap(d, x.ndim) for d in ([dim] if isinstance(dim, int) else dim or ())]
    if len(set(named)) < len(named):
        raise ShapeError(f"a reduction names a dimension twice in {dim}")
    return [d for d in range(x.ndim) if d in named or not named]


def _dropped(g: Graph, y: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return y if keepdim else g.reshape(y, [size for d, size in enumerate(y.shape) if d not in dims])


def reduction(g: Graph, how: str, x: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
    """The "sum", "mean", "prod", "max" or "min"."""
    dims = _dims(x, dim)
    if how in ("max", "min") and not all(must(x.shape[d] >= 1) for d in dims):
        raise DimensionError(f"a{how}: cannot reduce an empty dimension of {list(x.shape)}")
    wide = DType.int64 if how in ("sum", "prod") and x.dtype not in FLOATS else x.dtype  # so that small ones wrap
    return _dropped(g, g.cast(reduce(g, how, dims, lambda a: a, x, dtype=wide)[0], x.dtype), dims, keepdim)


def var_mean(
    g: Graph,
    x: Value,
    dim: Ints | None = None,
    correction: float | None = None,
    keepdim: bool = False,
    root: bool = False,
) -> list[Value]:
    """The variance, or with `root` the standard deviation, and the mean."""
    dims = _dims(x, dim)
    # As in eager: on a CPU the squares of the largest and the smallest numbers still count.
    mean, variance = moments(g, x, dims, DType.float64 if g.device == "cpu" else None)
    count = math.prod(x.shape[d] for d in dims)
    freedom = g.literal(count - (1 if correction is None else correction), mean.dtype)
    variance = g.map(lambda v, n, d: v * (n / d.maximum(0)), variance, g.literal(count, mean.dtype), freedom)
    spread = g.map(lambda v: v.sqrt(), variance) if root else variance
    return [_dropped(g, g.cast(y, x.dtype), dims, keepdim) for y in (spread, mean)]


def vector_norm(
    g: Graph, x: Value, ord: float = 2, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None
) -> Value:
    dims, dtype = _dims(x, dim), dtype or x.dtype
    how = {math.inf: "max", -math.inf: "min"}.get(ord, "sum")
    terms: dict[float, Callable[[Any], Any]] = {0: lambda a: a.ne(0), 1: lambda a: a.abs(), 2: lambda a: a * a}
    term = terms.get(ord if how == "sum" else 1, lambda a: a.abs().pow(ord))
    (total,) = reduce(g, how, dims, term, x, dtype=dtype.accumulator)
    if how == "sum" and ord not in (0, 1):
        total = g.map(lambda s: s.sqrt() if ord == 2 else s.pow(1 / ord), total)
    return _dropped(g, g.cast(total, dtype), dims, keepdim)


def log_sum_exp(g: Graph, x: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
    dims, wide = _dims(x, dim), x.dtype.accumulator
    if x.is_empty:
        return _dropped(
            g, g.full([1 if d in dims else n for d, n in enumerate(x.shape)], -math.inf, x.dtype), dims, keepdim
        )
    peak = g.map(lambda m: (m.abs() < math.inf).where(m, 0), reduce(g, "max", dims, lambda a: a, x, dtype=wide)[0])
    (total,) = reduce(g, "sum", dims, lambda a, m: (a - m).exp(), x, peak, dtype=wide)
    return _dropped(g, g.map(lambda m, s: s.log() + m, peak, total, dtype=x.dtype), dims, keepdim)


def _peak_and_total(g: Graph, x: Value, dim: Ints) -> tuple[Value, Value]:
    dims, wide = _dims(x, dim), x.dtype.accumulator
    (peak,) = reduce(g, "max", dims, lambda a: a, x, dtype=wide)
    return peak, reduce(g, "sum", dims, lambda a, m: (a - m).exp(), x, peak, dtype=wide)[0]


def softmax(g: Graph, x: Value, dim: Ints, dtype: DType | None = None) -> Value:
    return g.map(lambda a, m, s: (a - m).exp() / s, x, *_peak_and_total(g, x, dim), dtype=dtype)


def log_softmax(g: Graph, x: Value, dim: Ints, dtype: DType | None = None) -> Value:
    return g.map(lambda a, m, s: a - m - s.log(), x, *_peak_and_total(g, x, dim), dtype=dtype)


def precise_log_softmax(g: Graph, x: Value, dim: Ints) -> Value:
    """The peak's 1 is left out of the sum, so that the logarithm of a probability near 1 keeps its digits."""
    dims, wide = _dims(x, dim), x.dtype.accumulator
    (peak,) = reduce(g, "max", dims, lambda a: a, x, dtype=wide)
    sums = reduce(
        g, "sum", dims, lambda a, m: ((a - m).eq(0), (a - m).eq(0).where(0, (a - m).exp())), x, peak, dtype=wide
    )
    return g.map(lambda a, m, s: a - m - s, x, peak, g.map(lambda peaks, rest: (peaks - 1 + rest).log1p(), *sums))
