"""The graph's dtypes and formulas in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from stridewise.ir.formula import Formula
from stridewise.ir.types import DType

Arrays = Sequence[np.ndarray]
NUMPY = {dtype: np.dtype(ml_dtypes.bfloat16 if dtype is DType.bfloat16 else dtype.value) for dtype in DType}
FROM_NUMPY = {kind: dtype for dtype, kind in NUMPY.items()}


def as_bytes(number: float, dtype: DType) -> bytes:
    """One element, converted as a cast would."""
    with np.errstate(all="ignore"):
        return np.array(number).astype(NUMPY[dtype]).tobytes()


_erf = np.vectorize(math.erf, otypes=[np.float64])
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power, "round": np.rint, "erf": _erf},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "bitwise_left_shift": np.left_shift, "bitwise_right_shift": np.right_shift},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: a * b + c,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "normal_cdf": lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
}


def on_arrays(formula: Formula, compute: DType, inputs: Arrays) -> Arrays:
    """A formula's results, of type `compute` and of the shape that the inputs broadcast to."""

    def lift(operand: Any) -> np.ndarray:
        return np.asarray(operand).astype(NUMPY[compute], copy=False)

    def apply(name: str, *operands: Any) -> Any:
        if name.startswith("to_"):
            return lift(operands[0]).astype(NUMPY[DType(name[3:])])
        return (_FUNCTIONS.get(name) or getattr(np, name))(*map(lift, operands))

    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return [np.broadcast_to(lift(result), shape) for result in formula.expanded().evaluate(apply, inputs)]
