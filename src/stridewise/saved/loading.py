"""`load`, and the checks of its arguments. This module must stay quick to import."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from stridewise import errors, system
from stridewise.saved.format import is_saved_model
from stridewise.saved.model import Model, thread_count

if TYPE_CHECKING:
    from stridewise.planning.policy import Policy

_IR_VERSION = b"\x08"  # the field that an ONNX model starts with


def _is_onnx(path: str) -> bool:
    """Whatever is not, or cannot be read, gets the errors of a saved model."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return (file.peek()[:1] == _IR_VERSION or path.lower().endswith(".onnx")) and not is_saved_model(file)
    return False


def load(source: Any, threads: int | None = None, policy: "Policy | None" = None) -> Model:
    """Open a model as a function of NumPy arrays.

    Args:
        source: The path of a file that `export` wrote. It holds machine code, so trust it as you would a shared
            library. Or an ONNX model, as a path, bytes or a `ModelProto`, which is compiled for this processor with
            its open sizes open, and kept in the cache.
        threads: By default the number of physical cores that the affinity mask and the container's CPU quota allow.
        policy: Which plans an ONNX model may use. torch's switches for the precision of float32 are read now.
    """
    system.require("load")
    threads = system.default_threads() if threads is None else thread_count("load", threads)
    if policy is not None:
        from stridewise.planning.policy import Policy

        if not isinstance(policy, Policy):
            raise errors.ArgumentTypeError(f"load: policy must be a Policy, but got {type(policy).__name__}")
    if isinstance(source, str | os.PathLike):
        if not _is_onnx(source := os.fsdecode(source)):
            model = Model(source, threads)
            if policy is not None:
                raise errors.ArgumentError("load: a saved model's plans are fixed, so it takes no policy")
            return model
    elif isinstance(source, bytes | bytearray | memoryview):
        source = bytes(source)
    elif type(source).__name__ == "ModelProto":
        source = _serialized(source)
    else:
        raise errors.ArgumentTypeError(
            "load: expected the path of a saved model, or an ONNX model as a path, bytes or a ModelProto, "
            f"but got {type(source).__name__}"
        )
    from stridewise.saved.compiled import load_onnx

    return load_onnx(source, threads, policy)


def _serialized(proto: Any) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError):
        raise errors.UnsupportedError(
            "load: the ModelProto is above protobuf's limit of 2 GiB; save it with external data, and give the path"
        ) from None
