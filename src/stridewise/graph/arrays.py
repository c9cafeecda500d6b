"""Takes a caller's array as a torch tensor, without a copy, and checks that generated code may be pointed at it."""

import ctypes
from typing import Any, NamedTuple

import torch

from stridewise import layout
from stridewise.compat.tensors import is_plain
from stridewise.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from stridewise.layout import Layout

_READ_ONLY, _COPIED = 1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _inspect(array: Any) -> tuple[list[int], int]:
    """An array's strides and DLPack flags. torch ignores the flags, and a negative stride aborts the process in it."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__()
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        described, flags = managed.tensor, managed.flags
    else:
        described, flags = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    return described.strides[: described.ndim] if described.strides else [], flags


def as_tensor(array: Any, what: str, written: bool = False) -> torch.Tensor:
    """The tensor itself, or a tensor on the memory of a DLPack array. `what` starts each error's message."""
    if isinstance(array, torch.Tensor):
        if not is_plain(array):
            raise ArgumentTypeError(f"{what} is sparse, nested or lazily negated; expected an ordinary strided tensor")
        if written and array.requires_grad:
            raise ArgumentError(f"{what} requires grad, and a plan records no gradients")
        return array
    if not hasattr(array, "__dlpack__"):
        raise ArgumentTypeError(f"{what} must be a torch tensor or have __dlpack__, but is a {type(array).__name__}")
    try:
        strides, flags = _inspect(array)
        tensor = torch.from_dlpack(array) if min(strides, default=0) >= 0 else None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{what} cannot be shared through DLPack: {error}") from None
    if tensor is None:
        raise ShapeError(f"{what} has the negative strides {strides}; pass a copy")
    if written and flags & (_READ_ONLY | _COPIED):
        raise ArgumentError(f"{what} is read-only")
    return tensor


def extent(tensor: torch.Tensor, size: int, what: str) -> tuple[int, int]:
    """The first and the end address of a tensor that reaches over `size` bytes, once it is known to own them."""
    if not size:
        return 0, 0
    try:
        storage = tensor.untyped_storage()
        start, base = tensor.data_ptr(), storage.data_ptr()
    except RuntimeError:  # a fake tensor, or a wrapper of torch.func's or of a subclass's
        start = base = 0
    if not base or start + size > base + storage.nbytes():
        raise ShapeError(f"{what} has shape {list(tensor.shape)}, but not the memory for it")
    if start % tensor.element_size():
        raise ShapeError(f"{what} is not aligned to the {tensor.element_size()} bytes of an element; pass a copy")
    return start, start + size


class Slot(NamedTuple):
    """What a plan expects of one argument."""

    what: str
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    size: int  # bytes, from the first element to the end of the last

    @staticmethod
    def of(what: str, source: Layout, dtype: torch.dtype, device: str) -> "Slot":
        return Slot(what, source, dtype, torch.device(device), layout.span(source) * dtype.itemsize)

    def take(self, array: Any, written: bool = False) -> tuple[torch.Tensor, tuple[int, int]]:
        """The array as a tensor, and its extent."""
        what, expected, dtype, device, size = self
        tensor = as_tensor(array, what, written)
        if tensor.dtype is not dtype:
            raise DTypeError(f"{what} is {tensor.dtype}, but the plan is for {dtype}")
        if tensor.device != device:
            raise DTypeError(f"{what} is on {tensor.device}, but the plan is for {device}")
        if tensor.shape != expected.shape:
            raise ShapeError(f"{what} has shape {list(tensor.shape)}, but the plan is for {list(expected.shape)}")
        strides = tensor.stride()
        if strides != expected.strides and layout.canonical(Layout(tensor.shape, strides)) != layout.canonical(
            expected
        ):
            raise ShapeError(f"{what} has strides {list(strides)}, but the plan is for {list(expected.strides)}")
        return tensor, extent(tensor, size, what)
