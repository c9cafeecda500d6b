"""A saved model's machine code in executable memory, and the threads that all models of a process share."""

import ctypes
import mmap
import os
import sys
import weakref
from array import array
from collections.abc import Mapping
from typing import Any

from stridewise import errors
from stridewise.saved.cores import default_threads
from stridewise.saved.format import SavedFile

_WORD = ctypes.c_int64


def _c_address(name: str) -> int:
    for library in (None, "libm.so.6"):
        if function := getattr(ctypes.CDLL(library), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise errors.UnsupportedError(f"this system's C library has no {name!r}, which the saved model calls")


def _function(address: int, parameters: int) -> Any:
    """A C function of words. Calling it releases the GIL."""
    return ctypes.CFUNCTYPE(_WORD, *[_WORD] * parameters)(address)


class _Block:
    """One architecture's code, which goes with this object."""

    def __init__(self, code: bytes, entry: Mapping[str, Any]) -> None:
        addresses = array("Q", map(_c_address, entry["imports"])).tobytes()
        size, libc = len(code), ctypes.CDLL(None)
        # Not an `mmap` object, which the interpreter would unmap as it exits, under the feet of our threads.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = _function(_c_address("mmap"), 6)(0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if start == -1:
            raise errors.AllocationError(f"cannot allocate {size:,} bytes for a saved model's code")
        weakref.finalize(self, libc.munmap, _WORD(start), _WORD(size)).atexit = False
        ctypes.memmove(start, code, size)
        ctypes.memmove(start + size - len(addresses), addresses, len(addresses))
        if libc.mprotect(_WORD(start), _WORD(size), mmap.PROT_READ | mmap.PROT_EXEC):
            raise errors.UnsupportedError(
                "this process may not make memory executable (systemd's MemoryDenyWriteExecute, SELinux or a seccomp "
                "filter), so it cannot load a saved model. The C object that export writes needs no such right"
            )
        self.entries = {name: start + offset for name, offset in entry["entries"].items()}

    def function(self, name: str, parameters: int) -> Any:
        """None if files of this version lack it."""
        return _function(self.entries[name], parameters) if name in self.entries else None


class _Pool:
    """It runs on the code of the model that came first, and ends when the last has gone."""

    def __init__(self, block: _Block) -> None:
        self.run, self.address = block.entries["run_on_threads"], block.function("open_pool", 1)(default_threads())
        if not self.address:
            raise errors.AllocationError("cannot allocate a pool of threads")
        weakref.finalize(self, _close, block.function("close_pool", 1), [self.address], block).atexit = False


_pools = weakref.WeakValueDictionary[None, _Pool]()


def _close(function: Any, handle: Any, *_needed: object) -> None:
    if handle[0]:
        function(handle[0])


class Code:
    """A file's code for this processor, and the model that it has started. Both go with this object.

    Attributes:
        status: Why the model could not be started, or 0.
    """

    def __init__(self, file: SavedFile, threads: int) -> None:
        block, index, self.target = _for_this_processor(file)
        self.run, self.seed = block.function("run_timed", 6), block.function("seed", 2)
        self.fit, self.call = block.function("fit", 2), block.function("call", 4)
        self.proceed, self.end = block.function("proceed", 4), block.function("end", 2)
        pool = None if file.version == 1 else _pools.get(None) or _pools.setdefault(None, _Pool(block))
        result = array("q", [0, pool.run, pool.address] if pool else [0])
        weakref.finalize(self, _close, block.function("destroy", 1), result, block, pool).atexit = False
        start = block.function("start", 5)
        self.status: int = start(os.dup(file.descriptor), file.start, index, threads, result.buffer_info()[0])
        self.handle = result[0]


def _for_this_processor(file: SavedFile) -> tuple[_Block, int, str]:
    """With the number and the name of the target to use."""
    architectures = file.description["architectures"]
    stored = ", ".join(name for entry in architectures.values() for name in entry["targets"])
    here = os.uname().machine if sys.platform == "linux" and sys.maxsize > 2**32 else sys.platform
    if here not in architectures:
        raise errors.UnsupportedError(
            f"{file.path} has no target for this processor: it has {stored}, for {' and '.join(architectures)} Linux, "
            f"and this is {here}. Export it again with other targets"
        )
    entry = architectures[here]
    block = _Block(file.part(f"code.{here}"), entry)
    mask = block.function("usable", 0)()
    usable = [name for bit, name in enumerate(entry["targets"]) if mask >> bit & 1]
    if not usable:
        raise errors.UnsupportedError(
            f"{file.path} has no target for this processor, which lacks instructions that each of {stored} needs"
        )
    name = os.environ.get("STRIDEWISE_TARGET") or usable[-1]
    if name not in usable:
        raise errors.UnsupportedError(
            f"STRIDEWISE_TARGET is {name!r}, but {file.path} has {stored}, of which this processor runs "
            f"{', '.join(usable)}"
        )
    return block, entry["targets"].index(name), name
