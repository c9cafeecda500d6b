"""The graph's dtypes in NumPy."""

import ml_dtypes
import numpy as np

from stridewise.ir.types import DType

NUMPY = {dtype: np.dtype(ml_dtypes.bfloat16 if dtype is DType.bfloat16 else dtype.value) for dtype in DType}
FROM_NUMPY = {kind: dtype for dtype, kind in NUMPY.items()}


def as_bytes(number: float, dtype: DType) -> bytes:
    """One element, converted as a cast would."""
    with np.errstate(all="ignore"):
        return np.array(number).astype(NUMPY[dtype]).tobytes()
