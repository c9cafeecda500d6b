"""Turns object code into a callable address."""

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from stridewise.codegen.module import Module
from stridewise.codegen.permission import may_execute
from stridewise.codegen.target import Machine
from stridewise.errors import CodegenError, UnsupportedError
from stridewise.system import host
from stridewise.system.block import Block, through

MATHS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow", "fmod")
C_FUNCTIONS = frozenset(  # what a kernel may call
    {*MATHS, *(f"{name}f" for name in MATHS), "memcpy", "memmove", "memset", "sched_yield", "clock_gettime", "pread"}
)
_layers: dict[None, Block] = {}  # threads that arrive together keep the first

# Held around all LLVM work, and across a fork, so that a child never inherits LLVM in the middle of a call.
llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _renew = llvm_lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=_renew)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(machine: Machine) -> llvm.TargetMachine:
    _initialise()
    features = ",".join(name if name.startswith("-") else f"+{name}" for name in sorted(machine.features))
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, features, opt=2, reloc="pic", codemodel="small")


def check_imports(symbol: str, imports: Iterable[str]) -> None:
    if unknown := set(imports) - C_FUNCTIONS:
        raise CodegenError(f"kernel {symbol} refers to unknown symbols: {', '.join(sorted(unknown))}")


@functools.cache
def host_layer() -> Block | None:
    """This system's layer, if kernels need it."""
    if not host.IMPORTED:
        return None
    from stridewise.codegen.system import layer  # which is compiled as kernels are

    module = layer(host.machine(), host.NAME)
    return _layers.setdefault(None, Block(*module.flat(), module.served()))


def caller(address: int, *parameters: Any, holds_gil: bool = False) -> Any:
    """A Python function that calls a kernel. `parameters` are types of ctypes."""
    return through(host_layer(), address, parameters, holds_gil)


class Function:
    """A loaded kernel. Its code is freed with this object."""

    def __init__(self, symbol: str, code: bytes, machine: Machine) -> None:
        if not may_execute():
            raise UnsupportedError(f"a kernel that was planned earlier cannot be loaded: {host.DENIED}")
        module = Module(machine.triple.partition("-")[0])
        module.add_object(code)
        if symbol not in module.symbols:
            raise CodegenError(f"the object code of kernel {symbol} does not define it")
        flat, imports = module.flat()
        check_imports(symbol, imports)
        self._block = Block(flat, imports, module.symbols, host_layer())
        self.symbol, self.address = symbol, self._block.entries[symbol]
