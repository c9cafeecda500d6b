"""Machine code in executable memory. Kernels and saved models are both loaded here."""

import ctypes
import functools
import weakref
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.errors import AllocationError, UnsupportedError
from stridewise.system import host


class Block:
    """What `codegen.module.Module.flat` gives. The memory goes with this object.

    Its imports come from the system's layer, which is a block too, or else from the system's libraries.
    """

    def __init__(
        self, code: bytes, imports: Sequence[str], entries: Mapping[str, int], layer: "Block | None" = None
    ) -> None:
        self._layer = layer
        addresses, size = array("Q", map(self._imported, imports)).tobytes(), len(code)
        if not (start := host.allocate(size)):
            raise AllocationError(f"cannot allocate {size:,} bytes for machine code")
        weakref.finalize(self, host.release, start, size).atexit = False
        ctypes.memmove(start, code, size)
        ctypes.memmove(start + size - len(addresses), addresses, len(addresses))
        if not host.make_executable(start, size):
            raise UnsupportedError(
                f"{host.DENIED}, so it cannot load a model. The C object that export writes needs no such right"
            )
        self.entries = {name: start + offset for name, offset in entries.items()}

    def _imported(self, name: str) -> int:
        if self._layer and name in self._layer.entries:
            return self._layer.entries[name]
        if name.startswith(host.IMPORTED) and (address := host.c_address(name.removeprefix(host.IMPORTED))):
            return address
        raise UnsupportedError(f"this system's libraries have no {name!r}, which the model calls")

    def function(self, name: str, parameters: int) -> Any:
        """An entry that takes and returns words, or None if there is none. Calling it releases the GIL."""
        if name not in self.entries:
            return None
        return through(self._layer, self.entries[name], [ctypes.c_int64] * parameters)


def through(layer: Block | None, address: int, parameters: Sequence[Any], holds_gil: bool = False) -> Any:
    """A Python function that calls generated code: by the layer's `enter`, where C has another calling convention."""
    prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    if layer is None or "enter" not in layer.entries:
        return prototype(ctypes.c_int64, *parameters)(address)
    return functools.partial(prototype(ctypes.c_int64, ctypes.c_int64, *parameters)(layer.entries["enter"]), address)


def may_execute() -> bool:
    """Whether this process may run code that it has written to memory. Asking takes microseconds."""
    page = host.allocate(1)
    try:
        return not page or host.make_executable(page, 1)
    finally:
        if page:
            host.release(page, 1)
