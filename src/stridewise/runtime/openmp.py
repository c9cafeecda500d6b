"""Threads, borrowed from the OpenMP runtime that torch has loaded: a second pool would fight the first for cores."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

_PAUSE_SOFT = 1
_Serial = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _parallel() -> Any:
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"), os.RTLD_NOLOAD)
        parallel = library.GOMP_parallel
    except (OSError, AttributeError):  # a torch built without OpenMP: run on one thread
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    if hasattr(library, "omp_pause_resource_all"):
        # A forked child has none of the pool's threads and would wait for them for ever. The pool restarts on use.
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_PAUSE_SOFT))
    return parallel


class OpenMP:
    """The `Pool` of every program that runs on torch's tensors."""

    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        parallel = _parallel()
        if threads == 1 or parallel is None:
            _Serial(function)(argument)
        else:
            parallel(function, argument, threads, 0)
