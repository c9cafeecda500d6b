"""One allocator for all who are timed."""

import ctypes
import platform
from typing import Literal

Allocator = Literal["retaining", "system"]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def available() -> Allocator:
    return "retaining" if platform.libc_ver()[0] == "glibc" else "system"


def retain_freed_memory() -> None:
    """Stop glibc from handing freed memory back to the system, as jemalloc and tcmalloc would.

    By default whoever allocates its activations at each call, as eager and Inductor do, loses up to 40% to page faults.
    """
    if available() == "retaining":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
