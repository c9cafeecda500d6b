"""This machine's limits, measured, for `explain` to set each step's rates against."""

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import F32, Address, Kernel, Real, Target
from stridewise.engines.procedure import Launch, Ref

_CHAINS, _TURNS = 12, 20_000
_ITEM_BYTES = 1 << 20
MEMORY_BYTES = 256 << 20  # more than a processor's caches hold


class Operand(NamedTuple):
    value: Real | Address


@dataclass(frozen=True)
class MultiplyAdd:
    def emit(self, k: Kernel) -> None:
        lanes, sink = k.target.lanes(F32), k.scratch(F32)
        factor = k.read(Operand).value.to(F32).splat(lanes)
        sums = [k.var(factor + float(chain)) for chain in range(_CHAINS)]
        with k.loop(_TURNS):
            for total in sums:
                total.value = k.fma(factor, factor, total.value)
        for chain, total in enumerate(sums):
            (sink + chain * lanes).store(total.value)


@dataclass(frozen=True)
class Read:
    def emit(self, k: Kernel) -> None:
        count, lanes = _ITEM_BYTES // F32.size, 4 * k.target.lanes(F32)
        source, total = k.read(Operand).value.cast(F32) + k.item * count, k.var(k.constant(0, F32, lanes))
        with k.loop(0, count, lanes) as index:
            total.value += (source + index).load(lanes)
        k.scratch(F32).store(total.value)


def arithmetic_probe(target: Target, threads: int) -> tuple[Launch, int]:
    """A launch that only multiplies and adds, and its FLOP."""
    items = 64 * threads
    launch = Launch(MultiplyAdd(), Operand(0.5), items, _CHAINS * target.vector_bytes)
    return launch, 2 * items * _TURNS * _CHAINS * target.lanes(F32)


def memory_probe(target: Target, data: Ref) -> Launch:
    """A launch that reads `MEMORY_BYTES` once."""
    return Launch(Read(), Operand(data), MEMORY_BYTES // _ITEM_BYTES, 4 * target.vector_bytes)
