"""Instruction sets as data."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from stridewise import system
from stridewise.codegen.permission import may_execute
from stridewise.codegen.values import Type
from stridewise.errors import ArgumentError


@dataclass(frozen=True)
class Machine:
    """What LLVM emits code for."""

    triple: str
    cpu: str
    features: frozenset[str]
    tuning: str = ""  # a processor to order the instructions for, in place of `cpu`; it allows no more of them

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


@dataclass(frozen=True)
class Target:
    """The facts that a schedule rests on, and the machine that runs it.

    The two are independent: LLVM splits vectors that are too wide, so any schedule runs on any machine.
    """

    name: str
    vector_bytes: int
    registers: int
    tiles: tuple[tuple[int, int], ...]  # (rows, vectors) of the product micro-kernel, the usual one first
    l2_bytes: int
    machine: Machine
    byte_dot: str | None = None  # four-way int8 dot product: "unsigned" (VNNI: u8 × i8) or "signed" (Arm: i8 × i8)
    pair_dot: bool = True  # two-way int16 dot product; NEON multiplies the two halves apart
    half_dot: bool = False  # two-way bfloat16 dot product into float32 (AVX512-BF16, Arm's BFDOT)
    slab_bytes: int = 64 << 10  # of weights, that a product uses for many rows before it goes on; they stay in L2
    slow_half_dot: bool = False  # it has that instruction, but two FMAs take less time
    vector_passes: int = 1  # that a vector takes through the arithmetic units
    slow_l3: bool = False  # does L3, or another core's L2, give hardly more than memory does?

    def lanes(self, element: Type) -> int:
        """How many elements fill a register, once widened for arithmetic."""
        return self.vector_bytes // element.computed.size

    def on_host(self) -> "Target":
        """This schedule, emitted for the processor we are running on."""
        unit = _UNIT_BYTES.get(host_machine().cpu, self.vector_bytes)
        return replace(self, machine=host_machine(), vector_passes=max(self.vector_bytes // unit, 1))


def _triple(architecture: str) -> str:
    """On every system: `codegen.system` bridges the differences."""
    return f"{architecture}-unknown-linux-gnu"


def _machine(architecture: str, cpu: str, features: str) -> Machine:
    return Machine(_triple(architecture), cpu, frozenset(features.split()))


_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512vl avx512bw avx512dq"
_avx2 = Target("avx2", 32, 16, ((6, 2), (5, 2), (4, 3)), 512 << 10, _machine("x86_64", "haswell", _AVX2))
_avx512 = Target(
    "avx512",
    64,
    32,
    ((6, 4), (5, 4), (12, 2), (10, 2)),
    1 << 20,
    _machine("x86_64", "skylake-avx512", _AVX512),
    slab_bytes=24 << 10,  # in L1: the L2 of Skylake and its heirs is too slow for two such multiply-adds a cycle
    slow_l3=True,
)
_neon = Target(
    "neon", 16, 32, ((5, 4), (4, 4), (8, 2)), 1 << 20, _machine("aarch64", "generic", "neon"), pair_dot=False
)

# Processors whose arithmetic units are narrower than their registers, by LLVM's name.
_UNIT_BYTES = {"znver1": 16, "znver4": 32}

# The host takes the last one whose features it has, unless that one adds a bfloat16 dot product which does not pay.
TARGETS = {
    target.name: target
    for target in (
        _avx2,
        replace(
            _avx2, name="avx2-vnni", byte_dot="unsigned", machine=_machine("x86_64", "alderlake", f"{_AVX2} avxvnni")
        ),
        _avx512,
        replace(
            _avx512,
            name="avx512-vnni",
            byte_dot="unsigned",
            machine=_machine("x86_64", "cascadelake", f"{_AVX512} avx512vnni"),
        ),
        replace(
            _avx512,
            name="avx512-bf16",
            byte_dot="unsigned",
            half_dot=True,
            slab_bytes=128 << 10,
            slow_l3=False,
            machine=_machine("x86_64", "cooperlake", f"{_AVX512} avx512vnni avx512bf16"),
        ),
        _neon,
        replace(_neon, name="neon-dot", byte_dot="signed", machine=_machine("aarch64", "neoverse-n1", "neon dotprod")),
        replace(
            _neon,
            name="neon-bf16",
            byte_dot="signed",
            half_dot=True,
            machine=_machine("aarch64", "neoverse-n1", "neon dotprod bf16"),
        ),
    )
}


@functools.cache
def baseline(architecture: str) -> Target:
    """For code that runs before the processor is known, or that gains nothing from knowing it."""
    first = next(target for target in TARGETS.values() if target.machine.triple == _triple(architecture))
    return replace(first, machine=_machine(architecture, "x86-64" if first.machine.is_x86 else "generic", ""))


def _cpuinfo_features() -> frozenset[str]:
    spelling = {"asimd": "neon", "asimddp": "dotprod"}
    try:
        with open("/proc/cpuinfo") as file:
            words = {spelling.get(word, word.replace("_", "")) for word in file.read().split()}
    except OSError:
        return frozenset()
    return frozenset(words & {feature for target in TARGETS.values() for feature in target.machine.features})


@functools.cache
def host_machine() -> Machine:
    """This processor. A feature that it lacks is listed with a leading minus."""
    triple = _triple(system.host.machine())
    try:
        found = llvm.get_host_cpu_features()
    except RuntimeError:
        found = {}
    if not found:  # the CPU's name alone would promise features that a hypervisor may have hidden
        return Machine(triple, "generic", _cpuinfo_features())
    if "neon" in found:  # on Arm Linux, LLVM passes over the kernel's `asimddp` and `bf16`
        found = dict.fromkeys(_cpuinfo_features(), True) | found
    features = frozenset(name if present else f"-{name}" for name, present in found.items())
    return Machine(triple, llvm.get_host_cpu_name(), features)


def host_target() -> Target | None:
    """The target for this processor, or None where we generate no code. `STRIDEWISE_TARGET` picks another schedule."""
    target = _host_target(os.environ.get("STRIDEWISE_TARGET", ""))
    return target if target and may_execute() else None


@functools.cache
def _host_target(requested: str) -> Target | None:
    if requested not in ("", "none", *TARGETS):
        raise ArgumentError(f"STRIDEWISE_TARGET is {requested!r}; expected one of {', '.join(TARGETS)} or none")
    if requested == "none" or not system.architecture():
        return None
    usable = [target for target in TARGETS.values() if target.machine.features <= host_machine().features]
    if not usable:
        return None
    if not requested and usable[-1].half_dot and not _half_dot_pays(host_machine()):
        return replace(usable[-2], half_dot=True, slow_half_dot=True).on_host()  # a stored plan may still ask for it
    return (TARGETS[requested] if requested else usable[-1]).on_host()


def _half_dot_pays(machine: Machine) -> bool:
    """By published figures it has half the FMA's rate on Intel's Sapphire Rapids, and 0.6 of it on Apple's M4."""
    return machine.cpu.startswith("znver") if machine.is_x86 else not machine.cpu.startswith("apple")
