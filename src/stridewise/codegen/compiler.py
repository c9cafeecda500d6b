"""From a kernel's description to loaded code, through a cache in memory and one on disk."""

import dataclasses
import functools
import hashlib
import re
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm

from stridewise import debug
from stridewise.codegen.arguments import Signature
from stridewise.codegen.kernel import Kernel
from stridewise.codegen.loader import Function, llvm_lock, target_machine
from stridewise.codegen.target import Machine, Target
from stridewise.errors import CodegenError
from stridewise.store import BlobStore

kernel_store = BlobStore("kernels", max_bytes=256 << 20)
_compiled = 0


class Generator(Protocol):
    """A frozen dataclass whose fields are a kernel's compile-time constants."""

    def emit(self, k: Kernel) -> None: ...

    def __hash__(self) -> int: ...


def compile_count() -> int:
    """How many kernels LLVM has compiled in this process."""
    return _compiled


class Source(NamedTuple):
    """A kernel as an LLVM module. Equal symbols mean equal code, so kernels of any targets can share an object."""

    symbol: str
    text: str
    machine: Machine


def generate(generator: Generator, signature: Signature, target: Target) -> Source:
    """Nothing is compiled or loaded, so the target need not be this processor's."""
    fields: tuple[Any, ...] = dataclasses.fields(generator) if dataclasses.is_dataclass(generator) else ()
    words = [type(generator).__name__, *(repr(getattr(generator, field.name)) for field in fields if field.repr)]
    k = Kernel(target, signature)
    generator.emit(k)
    machine = target.machine
    # The digest is of the code itself: a `repr` may leave fields out, or differ from one process to the next.
    identity = f"{machine.triple} {machine.cpu}{machine.tuning} {sorted(machine.features)}\n{k.module('kernel')}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
    symbol = re.sub(r"[^A-Za-z0-9]+", "_", f"{'_'.join(words)[:80]}_{target.name}_{digest}")
    return Source(symbol, f'target triple = "{machine.triple}"\n{k.module(symbol)}', machine)


def _translate(symbol: str, text: str, machine: Machine, as_text: bool) -> Any:
    if machine.tuning:  # LLVM takes it only as an attribute of each function
        text = text.replace("attributes #0 = {", f'attributes #0 = {{ "tune-cpu"="{machine.tuning}"')
    with llvm_lock:
        emitter = target_machine(machine)
        try:
            # A context of its own, or the types and constants of every kernel would pile up in the global one.
            module = llvm.parse_assembly(f'target datalayout = "{emitter.target_data}"\n{text}', llvm.create_context())
            module.verify()
        except RuntimeError as error:
            raise CodegenError(f"kernel {symbol} is not valid LLVM IR: {error}") from None
        # Kernels arrive scheduled, so the only pass is the one that puts variables in registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(emitter, llvm.create_pipeline_tuning_options(speed_level=0)))
        return emitter.emit_assembly(module) if as_text else emitter.emit_object(module)


def assembly(generator: Generator, signature: Signature, target: Target) -> str:
    """The kernel's assembly for the target's machine, which need not be this one."""
    return _translate(*generate(generator, signature, target), as_text=True)


def object_code(source: Source) -> bytes:
    """An ELF object. The disk cache is keyed by the generated IR, the machine and LLVM's version."""
    global _compiled
    key = hashlib.sha256(f"{llvm.llvm_version_info} {source.symbol}".encode()).hexdigest()[:40]
    debug.show(debug.IR, lambda: source.text)
    debug.show(debug.ASSEMBLY, lambda: _translate(*source, as_text=True))
    code = kernel_store.get(key)
    if code is None:
        code = _translate(*source, as_text=False)
        _compiled += 1
        kernel_store.put(key, code)
    return code


@functools.lru_cache(maxsize=2048)
def compile_kernel(generator: Generator, signature: Signature, target: Target) -> Function:
    """Generate and load a kernel."""
    source = generate(generator, signature, target)
    return Function(source.symbol, object_code(source), source.machine)
