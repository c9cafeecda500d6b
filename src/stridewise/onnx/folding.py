"""`ir` operators in NumPy, for the constants whose numbers a rule must know, such as shapes.

A rule is thus written once, and builds the same nodes whether its inputs are constants or not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.errors import DimensionError, UnsupportedError
from stridewise.ir import ops
from stridewise.ir.arrays import NUMPY
from stridewise.ir.types import DType

Arrays = Sequence[np.ndarray]
_erf = np.vectorize(math.erf, otypes=[np.float64])
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power, "round": np.rint, "erf": _erf},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: a * b + c,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "normal_cdf": lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
}


def folded(op: ops.Op, inputs: Arrays, dtypes: Sequence[DType]) -> Arrays:
    with np.errstate(all="ignore"):
        results = zip(_evaluate(op, *inputs), dtypes, strict=True)
        return [np.asarray(result).astype(NUMPY[dtype], copy=False) for result, dtype in results]


@functools.singledispatch
def _evaluate(op: ops.Op, *inputs: np.ndarray) -> Arrays:
    raise UnsupportedError(f"it needs numbers that come from a {op.kind}, which is not computed while a file is read")


@_evaluate.register
def _pointwise(op: ops.Pointwise, *inputs: np.ndarray) -> Arrays:
    def lift(operand: Any) -> np.ndarray:
        return np.asarray(operand).astype(NUMPY[op.compute], copy=False)

    def apply(name: str, *operands: Any) -> Any:
        if name.startswith("to_"):
            return lift(operands[0]).astype(NUMPY[DType(name[3:])])
        return (_FUNCTIONS.get(name) or getattr(np, name))(*map(lift, operands))

    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return [np.broadcast_to(lift(result), shape) for result in op.formula.expanded().evaluate(apply, inputs)]


@_evaluate.register
def _reduce(op: ops.Reduce, *inputs: np.ndarray) -> Arrays:
    return [getattr(np, op.how)(terms, op.dims, keepdims=True) for terms in _pointwise(op.prologue, *inputs)]


@_evaluate.register
def _gather(op: ops.Gather, table: np.ndarray, *indices: np.ndarray) -> Arrays:
    try:
        return [table[(*indices, *np.indices(table.shape[len(indices) :], sparse=True))]]
    except IndexError as error:
        raise DimensionError(f"gather: {error}") from error


@_evaluate.register
def _slice(op: ops.Slice, x: np.ndarray) -> Arrays:
    return [x[(slice(None),) * op.dim + (slice(op.start, op.start + op.count * op.step, op.step),)]]


_evaluate.register(ops.Permute, lambda op, x: [x.transpose(op.dims)])
_evaluate.register(ops.Reshape, lambda op, x: [x.reshape(op.shape)])
_evaluate.register(ops.Expand, lambda op, x: [np.broadcast_to(x, op.shape)])
_evaluate.register(ops.Cat, lambda op, *parts: [np.concatenate(parts, op.dim)])
_evaluate.register(ops.Pad, lambda op, x: [np.pad(x, op.padding, constant_values=op.value)])
_evaluate.register(ops.Count, lambda op, start: [start + np.arange(op.size)])
_evaluate.register(ops.RunningSum, lambda op, x: [x.cumsum(op.dim)])
