"""stridewise: fused, tuned execution plans for neural nets, with eager PyTorch's values and strides.

Exports load on first use, so that only those that need torch ask for it.
"""

import importlib
from typing import Any

from stridewise import optional
from stridewise.errors import Error, NoPlanError, StridewiseWarning

__version__ = "0.2.0"

_EXPORTS = {
    "Graph": "stridewise.graph.builder",
    "Plan": "stridewise.graph.plan",
    "Policy": "stridewise.planning.policy",
    "compile": "stridewise.pytorch.api",
    "explain": "stridewise.explaining",
    "export": "stridewise.saved.export.api",
    "load": "stridewise.saved.loading",
    "refresh": "stridewise.pytorch.api",
    "use": "stridewise.planning.policy",
    "warmup": "stridewise.pytorch.api",
}
_NEED_TORCH = ("Graph", "Plan", "compile", "refresh", "warmup", "distributed", "functional", "testing")
_SUBMODULES = ("distributed", "functional", "layout", "ort", "testing")

__all__ = ["Error", "NoPlanError", "StridewiseWarning", *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        optional.require("torch", f"stridewise.{name}", "torch")
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_EXPORTS[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS, *_SUBMODULES})
