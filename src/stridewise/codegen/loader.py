"""Turns object code into a callable address."""

import ctypes
import functools
import os
import struct
import threading
from typing import Any

import llvmlite.binding as llvm

from stridewise.codegen.permission import DENIED, may_execute
from stridewise.codegen.target import Machine
from stridewise.errors import CodegenError, UnsupportedError

_MATHS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow", "fmod")
C_FUNCTIONS = frozenset(
    {*_MATHS, *(f"{name}f" for name in _MATHS), "memcpy", "memmove", "memset", "sched_yield", "clock_gettime"}
)

# Held around all LLVM work, and across a fork, so that a child never inherits LLVM in the middle of a call.
llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _renew = llvm_lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=_renew)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    libraries = (ctypes.CDLL("libm.so.6"), ctypes.CDLL(None))
    for name in C_FUNCTIONS:
        function = next(getattr(library, name) for library in libraries if hasattr(library, name))
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


def target_machine(machine: Machine) -> llvm.TargetMachine:
    _initialise()
    features = ",".join(name if name.startswith("-") else f"+{name}" for name in sorted(machine.features))
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, features, opt=2, reloc="pic", codemodel="small")


def undefined_symbols(code: bytes) -> set[str]:
    """The names that an ELF object expects from elsewhere."""
    parsed = llvm.ObjectFileRef.from_data(code)
    tables = {
        section.name(): section.data() for section in parsed.sections() if section.name() in (b".symtab", b".strtab")
    }
    starts = (
        name for name, _, _, section, _, _ in struct.iter_unpack("<IBBHQQ", tables[b".symtab"]) if name and not section
    )
    return {tables[b".strtab"][start:].split(b"\0", 1)[0].decode() for start in starts}


def caller(address: int, *parameters: Any, holds_gil: bool = False) -> Any:
    """A Python function that calls a kernel. `parameters` are types of ctypes."""
    return (ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE)(None, *parameters)(address)


class Function:
    """A loaded kernel. Its code is freed with this object."""

    def __init__(self, symbol: str, code: bytes, machine: Machine) -> None:
        if not may_execute():
            raise UnsupportedError(f"a kernel that was planned earlier cannot be loaded: {DENIED}")
        with llvm_lock:
            # LLVM aborts the process on a symbol that it cannot resolve.
            if unknown := undefined_symbols(code) - C_FUNCTIONS:
                raise CodegenError(f"kernel {symbol} refers to unknown symbols: {', '.join(sorted(unknown))}")
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(machine), use_lmm=True)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.symbol = symbol
            self.address: int = self._engine.get_function_address(symbol)
        if not self.address:
            raise CodegenError(f"the object code of kernel {symbol} does not define it")
