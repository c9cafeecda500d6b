"""The numbers in small tensors that follow from open sizes, worked out in NumPy arrays of objects.

An element is a Python number, an open size, a `Real`, or anything else, which stands for a number that is not known.
Moves carry such an element along, and arithmetic on it gives None.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.ir.arrays import NUMPY, on_arrays
from stridewise.ir.formula import Expr, Formula
from stridewise.ir.ops import Cat, Count, Expand, Gather, Op, Permute, Pointwise, Reduce, Reshape, Slice
from stridewise.ir.ops.integers import Divisor
from stridewise.ir.types import DType
from stridewise.layout.reals import Real
from stridewise.layout.sizes import Open
from stridewise.layout.symbolic import is_open, known, maximum, minimum, must, select, space_of

_MOVES = (Cat, Expand, Permute, Reshape, Slice)
FOLDED = (*_MOVES, Count, Divisor, Gather, Pointwise, Reduce)
_VAST = 1 << 56  # such a number stands for "no limit", and a sum with it could overflow
_COMBINING = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


class NotFolded(Exception):
    """Only a kernel computes it."""


def objects(elements: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _is_number(x: Any) -> bool:
    return is_open(x) or isinstance(x, int | float)


def _truth(x: Any) -> Any:
    return x if isinstance(x, Open) and x.space.are_conditions(x) else x != 0


def converted(x: Any, dtype: DType) -> Any:
    """As a cast would. A size that does not fit int32 is an error, and does not wrap."""
    if not is_open(x):
        return np.array(x).astype(NUMPY[dtype]).item()
    if dtype is DType.bool:
        return _truth(x)
    if dtype in (DType.float32, DType.float64):
        real = x.real if isinstance(x, Open) else x
        return real.single() if dtype is DType.float32 else real
    whole = math.trunc(x)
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
_ON_INTEGERS = {**_SHARED, "div": _truncated, "abs": abs, "maximum": maximum, "minimum": minimum, "where": select}
_ON_REALS = {
    **_SHARED,
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round},
    **{"div": operator.truediv, "sqrt": lambda x: x**0.5, "where": _chosen},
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
        result = converted(result, compute) if is_real else result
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
