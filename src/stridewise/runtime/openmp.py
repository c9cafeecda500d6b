"""Threads, borrowed from the OpenMP runtime that torch uses: a second pool would fight the first for cores."""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from stridewise.codegen.loader import caller, host_layer
from stridewise.errors import StridewiseWarning

_Parallel = Callable[[int, int, int, int], None]  # as `GOMP_parallel`: a function, its argument, threads and flags
_PAUSE_SOFT = 1
_SOURCE = ctypes.create_string_buffer(b";unknown;unknown;0;0;;")
_PLACE = (ctypes.c_int64 * 3)(2 << 32, 0, ctypes.addressof(_SOURCE))  # an `ident_t`, with the flag of a compiler's call


@functools.lru_cache(maxsize=16)
def _serial(function: int) -> Callable[[int], None]:
    return caller(function, ctypes.c_void_p)


if sys.platform == "win32":

    def _find(folder: Path) -> _Parallel | None:
        """Intel's runtime, which has no GNU interface here. The layer's `microtask` calls our function."""
        layer = host_layer()
        if layer is None or not (folder / "libiomp5md.dll").exists():
            return None
        library, task = ctypes.CDLL("libiomp5md.dll"), layer.entries["microtask"]  # the one that torch has loaded
        number, limit = library["__kmpc_global_thread_num"], library["__kmpc_push_num_threads"]
        fork = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(("__kmpc_fork_call", library))

        def parallel(function: int, argument: int, threads: int, _: int) -> None:
            limit(_PLACE, number(_PLACE), threads)
            fork(_PLACE, 2, task, function, argument)

        return parallel

else:

    def _find(folder: Path) -> _Parallel | None:
        """Look where the dynamic linker does for torch: a preloaded runtime, such as Intel's, comes before its own."""
        for path in (None, str(folder / "libtorch_cpu.so")):
            try:
                library = ctypes.CDLL(path, os.RTLD_NOLOAD)
                parallel = library.GOMP_parallel
            except (OSError, AttributeError):
                continue
            parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
            if pause := getattr(library, "omp_pause_resource_all", None):
                # A forked child has none of the pool's threads and would wait for them for ever. It restarts on use.
                os.register_at_fork(before=functools.partial(pause, _PAUSE_SOFT))
            return parallel
        return None


@functools.cache
def _parallel() -> _Parallel | None:
    found = _find(Path(torch.__file__).parent / "lib") if torch.backends.openmp.is_available() else None
    if found is None:
        message = "this build of torch has no OpenMP runtime that stridewise can share, so our kernels use one thread"
        warnings.warn(message, StridewiseWarning, stacklevel=2)
    return found


class OpenMP:
    """The `Pool` of every program that runs on torch's tensors."""

    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        if threads > 1 and (parallel := _parallel()) is not None:
            parallel(function, argument, threads, 0)
        else:
            _serial(function)(argument)
