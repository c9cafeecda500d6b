"""The numbers in small tensors that follow from open sizes, worked out in NumPy arrays of objects.

An element is a Python number, an open size, a `Real`, or anything else, which stands for a number that is not known.
Moves carry such an element along, and arithmetic on it gives None.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from stridewise.ir.arrays import NUMPY, on_arrays
from stridewise.ir.formula import Expr, Formula
from stridewise.ir.ops import Cat, Count, Expand, Gather, Op, Permute, Pointwise, Reduce, Reshape, Slice
from stridewise.ir.ops.integers import Divisor
from stridewise.ir.types import DType
from stridewise.layout.reals import Real
from stridewise.layout.sizes import Open
from stridewise.layout.symbolic import Size, is_open, known, maximum, minimum, must, select, space_of

_MOVES = (Cat, Expand, Permute, Reshape, Slice)
FOLDED = (*_MOVES, Count, Divisor, Gather, Pointwise, Reduce)
_VAST = 1 << 56  # such a number stands for "no limit", and a sum with it could overflow
_EXACT = {DType.float32: 1 << 24, DType.float64: 1 << 53}
_FINEST = 64  # the greatest power of two that a `_Ratio` is followed over
_COMBINING = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


class NotFolded(Exception):
    """Only a kernel computes it."""


def objects(elements: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _is_number(x: Any) -> bool:
    return is_open(x) or isinstance(x, int | float)


def _truth(x: Any) -> Any:
    return x if isinstance(x, Open) and x.space.are_conditions(x) else x != 0


class _Ratio(NamedTuple):
    """What a float is, as long as all of `exact` holds: float32 has every integer up to 2**24, over any power of two.

    Exporters round sizes through floats. With this, the integer that comes back is still a polynomial.
    """

    above: Size
    below: Size
    exact: tuple[Any, ...] = ()
    is_rounded: bool = False  # by a division, which never carries it to or past an integer

    def over(self, below: Size) -> Size:
        return self.above * (below // self.below)


def _ratio_of(x: Any) -> _Ratio | None:
    if isinstance(x, Real):
        return x.bits.space.memo.get(("ratio", x.bits.number))
    if isinstance(x, Open):
        return _Ratio(x, 1)
    if abs(x) < _EXACT[DType.float32] and (fraction := Fraction(x)).denominator <= _FINEST:
        return _Ratio(fraction.numerator, fraction.denominator)
    return None


def _noted(real: Any, ratio: _Ratio | None, dtype: DType) -> Any:
    if isinstance(real, Real) and ratio and (ratio.is_rounded or ratio.below <= _FINEST):
        exact = (*ratio.exact, ratio.above < _EXACT[dtype], ratio.above > -_EXACT[dtype])
        real.bits.space.memo["ratio", real.bits.number] = ratio._replace(exact=tuple(dict.fromkeys(exact)))
    return real


def _combined_ratios(name: str, operands: Sequence[Any]) -> _Ratio | None:
    ratios = [ratio for ratio in map(_ratio_of, operands) if ratio and not ratio.is_rounded]
    if len(ratios) < len(operands):
        return None
    a, b, below = ratios[0], ratios[-1], max(ratio.below for ratio in ratios)
    exact = sum((ratio.exact for ratio in ratios), ())
    if name in ("add", "sub", "neg", "abs", "maximum", "minimum"):
        return _Ratio(_ON_INTEGERS[name](*(ratio.over(below) for ratio in ratios)), below, exact)
    if name == "mul":
        return _Ratio(a.above * b.above, a.below * b.below, exact)
    if name == "div" and known(b.above >= 1):
        is_rounded = is_open(b.above) or b.above.bit_count() > 1
        return _Ratio(a.above * b.below, a.below * b.above, exact, is_rounded)
    return None


def _whole(name: str, x: Any) -> Size:
    """A call is refused if float32 would have lost digits of a size on the way."""
    ratio = _ratio_of(x)
    if ratio is None or not all(map(must, ratio.exact)):
        return getattr(math, name)(x)
    if name == "trunc":
        return _truncated(ratio.above, ratio.below)
    return (ratio.above + (ratio.below - 1) * (name == "ceil")) // ratio.below


def converted(x: Any, dtype: DType) -> Any:
    """As a cast would. A size that does not fit int32 is an error, and does not wrap."""
    if not is_open(x):
        return np.array(x).astype(NUMPY[dtype]).item()
    if dtype is DType.bool:
        return _truth(x)
    if dtype in (DType.float32, DType.float64):
        real = x.real if isinstance(x, Open) else x
        return _noted(real.single() if dtype is DType.float32 else real, _ratio_of(x), dtype)
    whole = x if isinstance(x, Open) else _whole("trunc", x)
    if dtype is DType.int64 or (dtype is DType.int32 and must(whole >= -(1 << 31)) and must(whole < 1 << 31)):
        return whole
    raise NotFolded


def _truncated(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * select(a < 0, -1, 1) * select(b < 0, -1, 1)


def _chosen(condition: Any, a: Any, b: Any) -> Any:
    """For floats, of which a difference would be rounded."""
    if not all(is_open(x) or math.isfinite(x) for x in (a, b)):
        raise NotFolded
    return a * condition + b * (1 - condition)


_LOGIC: dict[str, Callable[..., Any]] = {
    "logical_and": operator.mul,
    "logical_or": maximum,
    "logical_not": lambda x: 1 - x,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_SHARED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "fma": lambda a, b, c: a * b + c,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    "div": _truncated,
    "abs": abs,
    "maximum": maximum,
    "minimum": minimum,
    "where": select,
}
_ON_REALS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **{name: functools.partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    **{"round": round, "div": operator.truediv, "sqrt": lambda x: x**0.5, "where": _chosen},
    "abs": lambda x: x * (1 - 2 * (x < 0)),
    "maximum": lambda a, b: _chosen(a > b, a, b),
    "minimum": lambda a, b: _chosen(a < b, a, b),
}


def _applied(compute: DType, name: str, *operands: Any) -> Any:
    """One primitive. A condition stays an open size of 0 or 1, whatever is computed in."""
    if not any(map(is_open, operands)):
        return on_arrays(Formula.trace(lambda: Expr(name, *operands), 0), compute, ())[0].item()
    if name.startswith("to_"):
        return converted(operands[0], DType(name[3:]))
    if name in _LOGIC:
        return _LOGIC[name](*map(_truth, operands))
    if name == "where":
        operands = (_truth(operands[0]), *operands[1:])
        if not is_open(operands[0]):
            return operands[1 if operands[0] else 2]
    is_real = compute is not DType.int64
    if is_real and name != "where":
        operands = tuple(x if isinstance(x, Real) else converted(x, compute) for x in operands)
    if name in _COMPARISONS:
        result = _COMPARISONS[name](*operands)
    elif function := (_ON_REALS if is_real else _ON_INTEGERS).get(name):
        result = function(*operands)
        if is_real:
            result = converted(_noted(result, _combined_ratios(name, operands), compute), compute)
    else:
        raise NotFolded
    is_vast = any(type(x) is int and abs(x) >= _VAST for x in operands)
    if is_vast and is_open(result) and not any(result is x for x in operands):
        raise NotFolded
    return result


def _pointwise(op: Pointwise, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    formula, spread = op.formula.expanded(), np.broadcast_arrays(*inputs)

    def results(*arguments: Any) -> list[Any]:
        if not all(map(_is_number, arguments)):
            return [None] * len(op.dtypes)
        lifted = [x if isinstance(x, Open) else converted(x, op.compute) for x in arguments]
        found = formula.evaluate(functools.partial(_applied, op.compute), lifted)
        return list(map(converted, found, op.dtypes))

    rows = list(map(results, *(x.flat for x in spread)))
    return [objects([row[n] for row in rows], spread[0].shape) for n in range(len(op.dtypes))]


def _reduced(op: Reduce, terms: np.ndarray) -> np.ndarray:
    def combined(a: Any, b: Any) -> Any:
        return None if a is None or b is None else _applied(op.prologue.compute, _COMBINING[op.how], a, b)

    if op.how not in _COMBINING or not terms.size:
        raise NotFolded
    for dim in op.dims:
        terms = np.frompyfunc(combined, 2, 1).reduce(terms, dim, keepdims=True)
    return objects([x if x is None else converted(x, op.prologue.dtypes[0]) for x in terms.flat], terms.shape)


def folded(op: Op, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The results of one of `FOLDED`, whose inputs have been checked."""
    with np.errstate(all="ignore"):
        if space_of(op):
            raise NotFolded
        if isinstance(op, Pointwise):
            return _pointwise(op, inputs)
        if isinstance(op, Reduce):
            return [_reduced(op, terms) for terms in _pointwise(op.prologue, inputs)]
    if isinstance(op, Gather) and all(type(i) is int for index in inputs[1:] for i in index.flat):
        table, *indices = inputs
        (places,) = op.evaluate(np.arange(table.size).reshape(table.shape), *(x.astype(np.int64) for x in indices))
        return [objects([table.flat[place] for place in np.ravel(places)], np.shape(places))]
    if isinstance(op, Count) and _is_number(start := inputs[0].item()):
        return [objects([start + step for step in range(op.size)], (op.size,))]
    if isinstance(op, Divisor) and all(_is_number(x) and known(x != 0) for x in inputs[0].flat):
        return list(inputs)
    if isinstance(op, _MOVES):
        return list(op.evaluate(*inputs))
    raise NotFolded
