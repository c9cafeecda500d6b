"""Whether this process may run code that it has written to memory."""

import ctypes
import functools
import mmap
import warnings

from stridewise.errors import StridewiseWarning

DENIED = "this process may not make memory executable (systemd's MemoryDenyWriteExecute, SELinux or a seccomp filter)"
_denied = False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def may_execute() -> bool:
    """Try what LLVM's loader does, which ignores a refusal and leaves the first call to crash. Linux only.

    A server may give up the right after its start, so only a refusal is remembered. Asking takes microseconds.
    """
    global _denied
    if _denied:
        return False
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        if _libc().mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC) == 0:
            return True
    _denied = True
    warnings.warn(
        f"{DENIED}, so stridewise has no CPU kernels and ATen does the work. "
        "oneDNN needs that right too: set torch.backends.mkldnn.enabled = False",
        StridewiseWarning,
        stacklevel=2,
    )
    return False


def was_denied() -> bool:
    """Whether `may_execute` has met a refusal, and warned of it."""
    return _denied
