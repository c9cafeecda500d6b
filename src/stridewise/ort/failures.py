"""Makes errors that can be caught as stridewise's, as `stridewise.ort`'s and as the real ONNX Runtime's."""

import builtins
import functools
import warnings

from stridewise import errors
from stridewise.ort import original
from stridewise.ort.capi import onnxruntime_pybind11_state as state

# ONNX Runtime's type depends on the operator and on the stage that notices, so ours is all that it might be.
OF_A_NODE = "Fail InvalidArgument RuntimeException"
_OF_A_GRAPH = "InvalidGraph Fail InvalidArgument"
UNSUPPORTED = "NotImplemented Fail InvalidGraph NotImplementedError"
REFUSALS = errors.UnsupportedError, errors.NoPlanError


@functools.cache
def _type(names: str, bases: tuple[type, ...]) -> type[Exception]:
    members = {"__module__": state.__name__, "__reduce__": lambda self: (_made, (names, str(self)))}
    return type(names.split()[0], bases, members)


def _made(names: str, message: str) -> Exception:
    homes = (state, original.errors(), builtins) if hasattr(state, names.split()[0]) else (builtins,)
    bases = [found for home in homes for name in names.split() if isinstance(found := getattr(home, name, 0), type)]
    has_own = any(issubclass(base, errors.Error) for base in bases)
    return _type(names, (*dict.fromkeys(bases), *[errors.Error] * (not has_own)))(message)


def error(names: str, message: object) -> Exception:
    """`names` are those of ONNX Runtime's types, or of Python's."""
    status = getattr(getattr(state, names.split()[0], None), "status", None)
    return _made(names, f"[ONNXRuntimeError] : {status} : {message}" if status else str(message))


def at_load(cause: errors.Error) -> Exception:
    if isinstance(cause, errors.MissingFileError):
        return error("NoSuchFile", cause)
    if isinstance(cause, errors.FormatError):
        is_garbled = "cannot be decoded" in str(cause) or "Git LFS" in str(cause)
        return error("InvalidProtobuf" if is_garbled else _OF_A_GRAPH, cause)
    return error(UNSUPPORTED if isinstance(cause, REFUSALS) else "Fail InvalidGraph", cause)


def in_a_call(cause: errors.Error) -> Exception:
    if isinstance(cause, errors.IndexRangeError | errors.DTypeError):
        return error("InvalidArgument Fail", cause)
    return error(UNSUPPORTED if isinstance(cause, REFUSALS) else OF_A_NODE, cause)


def of_original(cause: Exception) -> Exception:
    """The same as ours, if it is of a type that we have."""
    name = type(cause).__name__
    return _made(name, str(cause)) if hasattr(state, name) and not isinstance(cause, errors.Error) else cause


def warn(message: str) -> None:
    warnings.warn(message, errors.StridewiseWarning, stacklevel=4)
