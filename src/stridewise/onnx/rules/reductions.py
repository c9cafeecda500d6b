"""Reductions, the positions of extrema, and softmax."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.ir.builders.extrema import extremum
from stridewise.ir.builders.indexing import arange
from stridewise.ir.builders.quantized import limits
from stridewise.ir.builders.reductions import log_sum_exp, precise_log_softmax, reduce, reduction, softmax
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import holds, known
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.pointwise import quotient
from stridewise.onnx.table import Ints, dim_of, dims_of, require_floats, rule

Dims = Sequence[int]


def _kept(x: Value, dims: Dims) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(x.shape)]


def _total(g: Reading, x: Value, dims: Dims, term: Callable[[Any], Any] = lambda a: a, wide: bool = False) -> Value:
    return reduce(g, "sum", dims, term, x, dtype=x.dtype.accumulator if wide else x.dtype)[0]


def _mean(g: Reading, x: Value, dims: Dims) -> Value:
    if x.dtype in FLOATS:
        return reduce(g, "mean", dims, lambda a: a, x, dtype=x.dtype)[0]
    count = math.prod(x.shape[dim] for dim in dims)
    total = _total(g, x, dims, wide=True)
    return g.map(quotient, total, count, dtype=x.dtype, compute=total.dtype)


def _product(g: Reading, x: Value, dims: Dims) -> Value:
    return reduction(g, "prod", x, dims, keepdim=True) if dims else x


def _extreme(how: str, g: Reading, x: Value, dims: Dims) -> Value:
    """Of no elements, it is the other end of the type."""
    ends = (-math.inf, math.inf) if x.dtype in FLOATS else (0, 1) if x.dtype is DType.bool else limits(x.dtype)
    if x.is_empty:
        return g.full(_kept(x, dims), ends[how == "min"], x.dtype)
    if x.dtype in (*FLOATS, DType.int64) or all(known(x.shape[dim] >= 1) for dim in dims):
        return reduce(g, how, dims, lambda a: a, x, dtype=x.dtype)[0]
    (wide,) = reduce(g, how, dims, lambda a: a, x, dtype=x.dtype.accumulator)
    return g.map(lambda a: a.clamp(*ends), wide, dtype=x.dtype)


def _of_total(outer: str, term: Callable[[Any], Any], g: Reading, x: Value, dims: Dims) -> Value:
    require_floats(x)
    return g.map(functools.partial(Expr, outer), _total(g, x, dims, term, wide=True), dtype=x.dtype)


def _log_sum_exp(g: Reading, x: Value, dims: Dims) -> Value:
    require_floats(x)
    return log_sum_exp(g, x, dims, keepdim=True) if dims else x


def _dropped(g: Reading, y: Value, dims: Dims, keepdims: int) -> Value:
    return y if keepdims else g.reshape(y, [size for dim, size in enumerate(y.shape) if dim not in dims])


def _reduction(name: str, function: Callable[[Reading, Value, Dims], Value], limits: str = "") -> None:
    @rule(name, known="axes", limits=limits)
    def build(
        g: Reading, x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        dims = dims_of([] if axes is None else axes, x.ndim) or ([] if noop_with_empty_axes else list(range(x.ndim)))
        return _dropped(g, function(g, x, dims), dims, keepdims)


_reduction("ReduceSum", _total)
_reduction("ReduceSumSquare", functools.partial(_total, term=lambda a: a * a))
_reduction("ReduceL1", functools.partial(_total, term=lambda a: a.abs()))
_reduction("ReduceMean", _mean)
_reduction("ReduceProd", _product)
_reduction("ReduceMax", functools.partial(_extreme, "max"))
_reduction("ReduceMin", functools.partial(_extreme, "min"))
_reduction("ReduceL2", functools.partial(_of_total, "sqrt", lambda a: a * a), "floating point only")
_reduction("ReduceLogSum", functools.partial(_of_total, "log", lambda a: a), "floating point only")
_reduction("ReduceLogSumExp", _log_sum_exp, "floating point only")


def _position(how: str, g: Reading, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return extremum(g, how, x, dim_of(axis, x.ndim), bool(keepdims), bool(select_last_index))[1]


rule("ArgMax")(functools.partial(_position, "max"))
rule("ArgMin")(functools.partial(_position, "min"))


def _hardmax(g: Reading, x: Value, dims: Dims) -> Value:
    if x.is_empty or not all(holds(x.shape[dim] >= 1) for dim in dims):
        return x
    lines = g.reshape(
        x, (*x.shape[: dims[0]], math.prod(x.shape[dim] for dim in dims), math.prod(x.shape[dims[-1] + 1 :]))
    )
    positions = g.reshape(arange(g, lines.shape[-2]), (lines.shape[-2], 1))
    is_first = g.elementwise(
        functools.partial(Expr, "eq"), _position("max", g, lines, axis=-2), positions, dtype=x.dtype
    )
    return g.reshape(is_first, x.shape)


def _over_axis(function: Callable[..., Value], g: Reading, x: Value, *, axis: int | None = None) -> Value:
    """Before opset 13 a softmax spans every dimension from `axis` on."""
    if g.opset >= 13:
        return function(g, x, [dim_of(-1 if axis is None else axis, x.ndim)])
    return function(g, x, range(dim_of(1 if axis is None else axis, x.ndim), x.ndim))


rule("Softmax")(functools.partial(_over_axis, softmax))
rule("LogSoftmax")(functools.partial(_over_axis, precise_log_softmax))
rule("Hardmax")(functools.partial(_over_axis, _hardmax))
