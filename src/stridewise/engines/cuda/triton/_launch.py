"""Traced kernels, compiled by Triton and launched, or run in its interpreter."""

import ctypes
import functools
import hashlib
import linecache
import operator
import os
import shutil
import sysconfig
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from stridewise import debug
from stridewise.compat.cuda import current_stream, interpreted_reductions
from stridewise.engines.cuda.device import Device
from stridewise.engines.cuda.triton.language import Action, Launch, Source
from stridewise.engines.protocol import Declined
from stridewise.errors import UnsupportedError

VECTOR_BYTES = 16
_OLDEST = 80  # the oldest compute capability that Triton supports


def _function(source: Source, **helpers: Callable[..., Any]) -> Any:
    """Triton reads a function's source through `inspect`, which finds this one's in `linecache`."""
    filename = f"<stridewise {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    scope = {"__name__": "stridewise_kernels", "tl": tl, **helpers}
    exec(compile(source.text, filename, "exec"), scope)
    return scope[source.name]


def _abbreviated(name: str) -> str:
    return name.replace("float", "fp").replace("uint", "u").replace("int", "i")


@functools.lru_cache(maxsize=4096)
def compiled(source: Source, device: Device, misaligned: tuple[int, ...] = ()) -> Any:
    """The kernel for a device, given which of its pointers lie between vectors. Triton keeps the code on disk."""
    debug.show(debug.IR, lambda: source.text)
    signature = {f"p{i}": f"*{_abbreviated(name)}" for i, name in enumerate(source.pointers)}
    signature |= {f"n{i}": _abbreviated(source.index) for i in range(source.bounds)}
    hints = {(i,): [["tt.divisibility", VECTOR_BYTES]] for i in range(len(source.pointers)) if i not in misaligned}
    # On a card `%` of floats loses digits when the quotient is large. In the interpreter it is exact.
    function = triton.JITFunction(_function(source, block_sum=tl.sum, block_max=tl.max, fmod=libdevice.fmod))
    return triton.compile(
        ASTSource(function, signature, attrs=hints),
        GPUTarget("cuda", device.capability, 32),
        {"num_warps": source.warps},
    )


def _check_build_tools() -> None:
    """Triton compiles a Python extension before its first launch."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise Declined("Triton builds its launcher with a C compiler, and there is none")
    folders = [sysconfig.get_paths("posix_prefix")["include"]]
    folders += [path for name in ("CPATH", "C_INCLUDE_PATH") for path in os.environ.get(name, "").split(os.pathsep)]
    if not any(folder and os.path.isfile(os.path.join(folder, "Python.h")) for folder in folders):
        raise Declined(f"Triton builds its launcher with Python.h, which is not in {folders[0]}; install python3-dev")


def load(launch: Launch, device: Device) -> Action:
    """Compile now for aligned pointers, and for others when they come. The code is loaded at its first launch."""
    source, _, bounds, programs = launch
    if device.capability < _OLDEST:
        raise Declined(f"Triton needs compute capability {_OLDEST / 10}, and this GPU has {device.capability / 10}")
    if device.index is not None:
        _check_build_tools()
    compiled(source, device)
    launchers: dict[tuple[int, ...], Any] = {}

    def run(addresses: list[int]) -> None:
        misaligned = tuple([i for i, address in enumerate(addresses) if address % VECTOR_BYTES])
        if misaligned not in launchers:
            try:
                launchers[misaligned] = compiled(source, device, misaligned)[programs, 1, 1]
            except triton.OutOfResources as error:  # a limit of this card, which the check takes as a refusal
                raise UnsupportedError(f"{source.name} does not fit on {device.name}: {error}") from error
        launchers[misaligned](*addresses, *bounds, stream=current_stream(device.index))

    return run


@functools.lru_cache(maxsize=256)
def _interpreted(source: Source) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(_function(source, **interpreted_reductions(), fmod=operator.mod))


def interpret(launch: Launch) -> Action:
    """The launch on the CPU's memory. The interpreter patches Triton while it runs, so only one thread may use it."""
    source, _, bounds, programs = launch

    def pointer(address: int, name: str) -> torch.Tensor:
        dtype = getattr(torch, name)
        if not address:  # of an empty tensor, of which nothing is read
            return torch.empty(1, dtype=dtype)
        return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)

    def run(addresses: list[int]) -> None:
        with np.errstate(all="ignore"):
            _interpreted(source)[programs, 1, 1](*map(pointer, addresses, source.pointers), *bounds)

    return run
