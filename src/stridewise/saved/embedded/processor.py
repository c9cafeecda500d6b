"""Finds the instruction sets of the processor that a saved model runs on."""

import functools
import operator
from collections.abc import Iterable

from stridewise.codegen import I32, I64, Value
from stridewise.codegen.routine import Routine

# CPUID's leaf, subleaf, register (eax to edx) and bit, and the registers that the system must save: YMM, or ZMM too.
_YMM, _ZMM = 0x06, 0xE6
_X86 = {
    "fma": (1, 0, 2, 12, _YMM),
    "f16c": (1, 0, 2, 29, _YMM),
    "avx2": (7, 0, 1, 5, _YMM),
    "avxvnni": (7, 1, 0, 4, _YMM),
    "avx512f": (7, 0, 1, 16, _ZMM),
    "avx512dq": (7, 0, 1, 17, _ZMM),
    "avx512bw": (7, 0, 1, 30, _ZMM),
    "avx512vl": (7, 0, 1, 31, _ZMM),
    "avx512vnni": (7, 0, 2, 11, _ZMM),
    "avx512bf16": (7, 1, 0, 5, _ZMM),
}
_OSXSAVE = 1, 0, 2, 27
_HWCAP, _HWCAP2 = 16, 26
_ARM = {"neon": (_HWCAP, 1), "dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}
INTEL = "intel"  # no instruction set: who made the processor
_INTEL_WORD = int.from_bytes(b"Genu", "little")
_BITS = {name: bit for bit, name in enumerate((*_X86, *_ARM, INTEL))}

# LLVM has no intrinsic for CPUID, and llvmlite has an assembler only for the host.
X86_CODE = {
    # cpuid(leaf, subleaf, registers): push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; four stores; pop rbx
    "cpuid": bytes.fromhex("53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3"),
    "xgetbv": bytes.fromhex("31c9 0f01d0 c3"),  # xor ecx, ecx; xgetbv
}


def mask_of(names: Iterable[str]) -> int:
    """Features, as `features` gives them."""
    return sum(1 << _BITS[name] for name in names)


def features(k: Routine) -> None:
    """Returns a bit for each feature that this processor has and the system allows."""
    if not k.target.machine.is_x86:
        found = {name: k.c_long("getauxval", word) >> bit & 1 for name, (word, bit) in _ARM.items()}
    else:

        @functools.cache  # a hypervisor takes microseconds over each
        def cpuid(leaf: int, subleaf: int) -> list[Value]:
            registers = k.local(2)
            k.invoke("cpuid", leaf, subleaf, registers)
            return [(registers.at(0).cast(I32) + index).load().to(I64) for index in range(4)]

        def has(leaf: int, subleaf: int, register: int, bit: int) -> Value:
            return cpuid(leaf, subleaf)[register] >> bit & 1

        k.give(0, when=(cpuid(0, 0)[0] < 7) | has(*_OSXSAVE).eq(0))
        saved = k.invoke("xgetbv")
        found = {name: k.select((saved & state).eq(state), has(*where), 0) for name, (*where, state) in _X86.items()}
        found[INTEL] = cpuid(0, 0)[1].eq(_INTEL_WORD).to(I64)
    k.give(functools.reduce(operator.or_, (present << _BITS[name] for name, present in found.items())))


ROUTINES = (features,)
