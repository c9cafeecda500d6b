"""Threads, borrowed from the OpenMP runtime that torch uses: a second pool would fight the first for cores."""

import ctypes
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from stridewise.errors import StridewiseWarning

_PAUSE_SOFT = 1
_serial = functools.lru_cache(maxsize=16)(ctypes.CFUNCTYPE(None, ctypes.c_void_p))


def _runtime() -> ctypes.CDLL | None:
    """Look where the dynamic linker does for torch: a preloaded runtime, such as Intel's, comes before its own."""
    if not torch.backends.openmp.is_available():
        return None
    for path in (None, str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")):
        try:
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        except OSError:
            continue
        if hasattr(library, "GOMP_parallel"):
            return library
    return None


@functools.cache
def _parallel() -> Any:
    library = _runtime()
    if library is None:
        message = "this build of torch has no OpenMP runtime that stridewise can share, so our kernels use one thread"
        warnings.warn(message, StridewiseWarning, stacklevel=2)
        return None
    parallel = library.GOMP_parallel
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    if hasattr(library, "omp_pause_resource_all"):
        # A forked child has none of the pool's threads and would wait for them for ever. The pool restarts on use.
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_PAUSE_SOFT))
    return parallel


class OpenMP:
    """The `Pool` of every program that runs on torch's tensors."""

    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        if threads > 1 and (parallel := _parallel()) is not None:
            parallel(function, argument, threads, 0)
        else:
            _serial(function)(argument)
