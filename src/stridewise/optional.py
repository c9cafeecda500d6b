"""Imports what needs an optional package, at the moment when it is needed."""

import importlib
from types import ModuleType

from stridewise.errors import UnsupportedError


def require(module: str, purpose: str, extra: str) -> ModuleType:
    """The module of this full name, ours or another's; or an error that names the extra, such as "torch" or "onnx"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{purpose} needs the package {error.name}, which the extra `{extra}` brings: "
            f"pip install 'stridewise[{extra}]'"
        ) from error
