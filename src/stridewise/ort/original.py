"""The real ONNX Runtime, behind `install`. It is imported only when something needs it."""

import importlib
import importlib.util
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_STATE = "onnxruntime.capi.onnxruntime_pybind11_state"
_spec: ModuleSpec | None = None
_module: ModuleType | None = None
_calls: dict[str, tuple[Any, ...]] = {}  # to make once it is imported
_lock = threading.RLock()


def find() -> list[str]:
    """Its folders, if it is installed. Call this while `onnxruntime` is still its name."""
    global _spec, _module
    _module = sys.modules.get("onnxruntime")
    spec = getattr(_module, "__spec__", None) if _module else importlib.util.find_spec("onnxruntime")
    _spec = spec if spec and spec.origin and spec.submodule_search_locations else None  # not just a folder of that name
    return list(_spec.submodule_search_locations or ()) if _spec else []


def is_there() -> bool:
    return _spec is not None


def module() -> Any:
    """It stays out of `sys.modules`, and finds its parts through our `__path__`."""
    global _module
    with _lock:
        if _module is None:
            assert _spec
            assert _spec.loader
            _module = importlib.util.module_from_spec(_spec)  # first, for it asks `onnxruntime` for names as it starts
            try:
                _spec.loader.exec_module(_module)
            except BaseException:
                _module = None
                raise
        while _calls and hasattr(_module, "InferenceSession"):
            function, *arguments = _calls.popitem()[1]
            getattr(_module, function)(*arguments)
    return _module


def attribute(name: str) -> Any:
    if name.isidentifier() and importlib.util.find_spec(f"onnxruntime.{name}"):
        return importlib.import_module(f"onnxruntime.{name}")
    return getattr(module(), name)


def configure(setting: str, function: str, *arguments: Any) -> None:
    with _lock:
        _calls[setting] = function, *arguments
        if is_there() and _STATE in sys.modules:
            module()


def has_devices() -> bool:
    """Whether it may have providers besides the CPU's, as the packages with a longer name do."""
    if not is_there():
        return False
    try:
        return importlib.import_module("onnxruntime.capi.build_and_package_info").package_name != "onnxruntime"
    except ImportError:
        return True


def errors() -> ModuleType | None:
    """Its error types, if a program could be catching them."""
    return importlib.import_module(_STATE) if is_there() else sys.modules.get(_STATE)
