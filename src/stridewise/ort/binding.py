"""`OrtValue`, which here is a NumPy array, and `IOBinding`."""

import ctypes
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.ort import original
from stridewise.ort.failures import error

# By ONNX's number, from 1.
_DTYPES = ("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16", "float64")
_DTYPES += ("uint32", "uint64")  # type: ignore[assignment]


def type_of(dtype: np.dtype) -> str:
    name = "string" if dtype.kind in "OUS" else {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    return f"tensor({name})"


def _dtype(element_type: Any) -> np.dtype:
    """From a NumPy type, or from ONNX's number for one."""
    if isinstance(element_type, int):
        element_type = _DTYPES[element_type - 1] if 0 < element_type <= len(_DTYPES) else object
    if (dtype := np.dtype(element_type)).kind not in "biuf":
        raise error("RuntimeError", f"stridewise has no tensors of the type {element_type!r}")
    return dtype


def _other_device(device_type: str) -> Any:
    """The real ONNX Runtime's `OrtValue`."""
    if not original.is_there():
        raise error("NotImplementedError", f"stridewise.ort has no device {device_type!r}, only 'cpu'")
    return original.module().OrtValue


def _at(address: int, device_type: str, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    """The caller's own memory."""
    dtype = _dtype(element_type)
    if device_type != "cpu" or min(shape, default=0) < 0 or (not address and math.prod(shape) != 0):
        raise error("RuntimeError", f"cannot bind {list(shape)} at address {address} of the device {device_type!r}")
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def is_value(x: Any) -> bool:
    """Ours, or the real ONNX Runtime's."""
    return type(x).__name__ == "OrtValue"


class OrtValue:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, device_type: str = "cpu", *more: Any, **named: Any) -> Any:
        """It shares the array's memory, if that is dense."""
        if device_type != "cpu":
            return _other_device(device_type).ortvalue_from_numpy(numpy_obj, device_type, *more, **named)
        if not isinstance(numpy_obj, np.ndarray):
            raise error("TypeError RuntimeError", f"expected a NumPy array, but got {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, _dtype(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", *more: Any, **named: Any
    ) -> Any:
        if device_type != "cpu":
            theirs = _other_device(device_type)
            return theirs.ortvalue_from_shape_and_type(shape, element_type, device_type, *more, **named)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def __getattr__(self, name: str) -> Any:
        """The real ONNX Runtime looks inside a value that it is handed."""
        if name.startswith("__") or name == "_array" or not original.is_there():
            raise AttributeError(f"stridewise.ort's OrtValue has no {name!r}")
        if "_theirs" not in vars(self):
            self._theirs = original.module().OrtValue.ortvalue_from_numpy(self._array)
        return getattr(self._theirs, name)

    def numpy(self) -> np.ndarray:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __dlpack__(self, **named: Any) -> Any:
        return self._array.__dlpack__(**named)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_of(self._array.dtype)

    def element_type(self) -> int:
        return 1 + _DTYPES.index(self._array.dtype.name)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        given, own = data.numpy() if is_value(data) else data, self._array
        if given.size != own.size or given.dtype != own.dtype or not own.flags.writeable:
            raise error("RuntimeError", f"cannot write {given.dtype}{list(given.shape)} into {own.dtype}{self.shape()}")
        own[...] = given.reshape(own.shape)


class IOBinding:
    """Inputs are read where they lie. An output with memory bound to it is copied there."""

    def __init__(self, session: Any) -> None:
        self._names: Collection[str] = {x.name for x in session.get_inputs() + session.get_overridable_initializers()}
        self.inputs: dict[str, np.ndarray] = {}
        self.outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._names:
            raise error("RuntimeError", f"the model has no input {name!r}")
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, _at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None and device_type != "cpu":
            raise error("RuntimeError", f"this session runs on the CPU, and cannot bind {name!r} to {device_type!r}")
        if buffer_ptr is None:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            raise error("ValueError", "`element_type` and `shape` are to be provided if pre-allocated memory is")
        else:
            self.outputs[name] = OrtValue(_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue

    def deliver(self, results: Mapping[str, np.ndarray]) -> None:
        for name, bound in self.outputs.items():
            y = results[name]
            if bound is not None and (bound.shape(), bound.data_type()) != (list(y.shape), type_of(y.dtype)):
                raise error(
                    "RuntimeError",
                    f"output {name!r} is {type_of(y.dtype)}{list(y.shape)}, but is bound to "
                    f"{bound.data_type()}{bound.shape()}",
                )
            if bound is not None:
                bound.update_inplace(y)
        self._results = [bound or OrtValue(results[name]) for name, bound in self.outputs.items()]

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results or filter(None, self.outputs.values()))

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self.outputs, self._results = {}, None

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """There is no device to wait for."""
