"""Indices inside a kernel. One that lies outside its table is reported, and stands for the first entry meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.codegen import I64, Address, Index, Int, Kernel, Pointer, Value
from stridewise.engines.procedure import Ref, Status


class Lookup(NamedTuple):
    """The indexed dimensions of a table."""

    sizes: tuple[Int, ...]
    strides: tuple[Int, ...]
    wraps: bool
    status: Address = Ref(Status("bad_index"))


def offset_of(k: Kernel, lookup: Lookup, indices: Sequence[Pointer]) -> Value:
    offset: Index = 0
    for place, size, stride in zip(indices, lookup.sizes, lookup.strides, strict=True):
        index = place.load().to(I64)
        if lookup.wraps:
            index = k.select(index < 0, index + size, index)
        inside = index.within(size)
        with k.when(~inside):
            lookup.status.cast(I64).store(1)
        offset = k.select(inside, index, 0) * stride + offset
    return k.unify(offset)[0]
