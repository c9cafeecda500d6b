"""Example inputs as types. No tensor is allocated for them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import AllocationError, DTypeError, ShapeError
from stridewise.ir.types import DType, TensorType

MAX_INPUT_BYTES = 16 << 30
Given = tuple[Any, ...] | dict[str, Any]  # the arguments of one call, by position or by name


class Example(NamedTuple):
    """One call: the types of its tensors, and what a source needs to know of the rest."""

    types: tuple[TensorType, ...]
    settings: Any = None
    tensors: Mapping[str, Any] = {}  # as they were given, for a source that may need the values of some

    def resized(self, batch: int | None) -> "Example":
        if batch is None:
            return self
        if not all(x.shape for x in self.types):
            raise ShapeError("export: batch_sizes needs a dimension 0 in every input, but one has no dimensions")
        return self._replace(types=tuple(type_of(x._replace(shape=(batch, *x.shape[1:]))) for x in self.types))


def is_tensor(x: Any) -> bool:
    """A type, a NumPy array or a torch tensor."""
    return isinstance(x, TensorType) or hasattr(x, "__dlpack__")


def type_of(x: Any) -> TensorType:
    name = x.dtype.name if isinstance(x.dtype, np.dtype) else str(x.dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise DTypeError(f"export: an example input is an array of {x.dtype}, for which stridewise has no kernels")
    shape, dtype = tuple(map(int, x.shape)), DType(name)
    if (size := math.prod(max(extent, 1) for extent in shape) * dtype.size) > MAX_INPUT_BYTES:
        raise AllocationError(
            f"export: an input of {dtype}{list(shape)} takes {size:,} bytes, "
            f"and the limit is {MAX_INPUT_BYTES >> 30} GiB"
        )
    return TensorType(shape, dtype)


def in_order_of(first: Any, given: Any) -> Any:
    """`given`, with the names in each of its dictionaries in the order that they have in `first`."""
    if isinstance(first, Mapping) and type(given) is dict and first.keys() == given.keys():
        return {name: in_order_of(first[name], given[name]) for name in first}
    if type(first) is type(given) and type(given) in (tuple, list) and len(first) == len(given):
        return type(given)(map(in_order_of, first, given))
    return given
