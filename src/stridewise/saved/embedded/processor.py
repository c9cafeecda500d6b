"""What a saved model asks of the machine that it runs on: its instruction sets, and how many CPUs it may use."""

import functools
import operator
from collections.abc import Iterable

from stridewise.codegen import I32, I64, Value
from stridewise.codegen.routine import Routine
from stridewise.system.linux import SIBLINGS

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
_BITS = {name: bit for bit, name in enumerate((*_X86, *_ARM))}
_MASK_WORDS = 128  # 8,192 CPUs
_PATH_WORDS = 16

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
    k.give(functools.reduce(operator.or_, (present << _BITS[name] for name, present in found.items())))


def cpus(k: Routine) -> None:
    """Returns how many cores the affinity mask has CPUs of, or the container's CPU quota if that is less."""
    mask, seen, count = k.local(_MASK_WORDS), k.local(_MASK_WORDS), k.var(0)
    pattern, path, core = k.text(SIBLINGS.encode()), k.local(_PATH_WORDS), k.local(1)
    k.c_long("memset", seen, 0, _MASK_WORDS * I64.size)
    with k.when(k.c_int("sched_getaffinity", 0, _MASK_WORDS * I64.size, mask).eq(0)), k.loop(_MASK_WORDS * 64) as cpu:
        with k.when((mask[cpu >> 6] >> (cpu & 63) & 1).ne(0)):
            core[0] = cpu
            k.c_int("snprintf", path, _PATH_WORDS * I64.size, pattern, cpu)
            file = k.c_long("fopen", path, k.text(b"re"))
            with k.when(file.ne(0)):
                k.c_int("fscanf", file, k.text(b"%ld"), core, 0)
                k.c_int("fclose", file)
            word, bit = core[0] >> 6 & _MASK_WORDS - 1, k.constant(1, I64) << (core[0] & 63)
            count.value += (seen[word] & bit).eq(0).to(I64)
            seen[word] |= bit
    quota = k.local(2)  # microseconds of work, in a period of so many
    quota[0], quota[1] = 0, 0
    for name, first in ((b"cpu.max", 0), (b"cpu/cpu.cfs_quota_us", 0), (b"cpu/cpu.cfs_period_us", 1)):
        file = k.c_long("fopen", k.text(b"/sys/fs/cgroup/" + name), k.text(b"re"))
        with k.when(file.ne(0)):
            k.c_int("fscanf", file, k.text(b"%ld" if first else b"%ld %ld"), quota + first, quota + 1)
            k.c_int("fclose", file)
    with k.when((quota[0] > 0) & (quota[1] > 0)):
        count.value = k.min(count.value, quota[0] // quota[1])
    k.give(k.max(count.value, 1))


ROUTINES = (features, cpus)
