"""ONNX Runtime's Python interface, on stridewise. See docs/guide/onnxruntime.md."""

import sys
from typing import Any

from stridewise.ort import capi, original
from stridewise.ort.binding import IOBinding, OrtValue
from stridewise.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from stridewise.ort.session import CPU, InferenceSession, ModelMetadata, NodeArg, set_seed

__version__ = "1.32.0"  # of the interface; libraries compare it to learn what they may use
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def install() -> None:
    """From now on `import onnxruntime` gives this module. What we cannot do goes to the real one, if it is there."""
    this = sys.modules[__name__]
    if sys.modules.get("onnxruntime") is this:
        return
    if folders := original.find():  # its subpackages, such as `quantization`, stay within reach
        this.__path__ = folders
        vars(this).pop("capi", None)
    else:
        state = capi.onnxruntime_pybind11_state
        sys.modules.update({"onnxruntime.capi": capi, "onnxruntime.capi.onnxruntime_pybind11_state": state})
    sys.modules["onnxruntime"] = this


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not original.is_there():
        raise AttributeError(f"stridewise.ort has no {name!r}")
    return original.attribute(name)


def get_available_providers() -> list[str]:
    return original.module().get_available_providers() if original.has_devices() else [CPU]


def get_all_providers() -> list[str]:
    return original.module().get_all_providers() if original.has_devices() else [CPU]


def get_device() -> str:
    return original.module().get_device() if original.has_devices() else "CPU"


def get_version_string() -> str:
    return __version__


def preload_dlls(*arguments: Any, **named: Any) -> None:
    if original.has_devices():
        original.module().preload_dlls(*arguments, **named)


# stridewise sends nothing and keeps no log, so these are for the real one.


def disable_telemetry_events() -> None:
    original.configure("telemetry", "disable_telemetry_events")


def enable_telemetry_events() -> None:
    original.configure("telemetry", "enable_telemetry_events")


def set_default_logger_severity(severity: int) -> None:
    original.configure("severity", "set_default_logger_severity", severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    original.configure("verbosity", "set_default_logger_verbosity", verbosity)
