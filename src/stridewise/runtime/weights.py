"""Notices when weights change, so that what was packed from them stays live.

`_version` misses a write through `.data`, a fused optimizer's step and batch norm's running statistics, and a full read
would cost a tenth of a call. So each call compares addresses, versions, and a few sampled bytes of every tensor.
"""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise import layout
from stridewise.codegen import I32, I64, U8, Address, Int, Kernel, compile_kernel, host_target
from stridewise.compat.tensors import IdentityMap, has_version, version_of
from stridewise.engines.procedure import Launch, Ref
from stridewise.layout import Layout
from stridewise.runtime.memory import addresses

_SAMPLES, _SAMPLE_BYTES = 8, 32
_serials: Any = IdentityMap()
_counter = itertools.count()
_epoch = 0


def invalidate() -> None:
    """Make every compiled model read its weights again."""
    global _epoch
    _epoch += 1


class _Samples(NamedTuple):
    addresses: Address
    saved: Address
    wide: Int
    narrow: Int
    differs: Address


@dataclass(frozen=True)
class _Compare:
    """Sets `differs` if memory at any of `addresses` is not what `saved` holds: `wide` samples, then single bytes."""

    def emit(self, k: Kernel) -> None:
        a = k.read(_Samples)
        watched, saved, wide = a.addresses.cast(I64), a.saved.cast(U8), a.wide
        lanes = _SAMPLE_BYTES // I32.size
        changed, changed_byte = k.var(k.constant(0, I32, lanes)), k.var(k.constant(0, U8))
        with k.loop(wide) as i:
            now, before = (watched + i).load_pointer(I32), (saved + i * _SAMPLE_BYTES).cast(I32)
            changed.value |= now.load(lanes) ^ before.load(lanes)
        with k.loop(a.narrow) as i:
            changed_byte.value |= (watched + wide + i).load_pointer(U8).load() ^ (
                saved + wide * _SAMPLE_BYTES + i
            ).load()
        a.differs.cast(I64).store(changed.value.ne(0).any() | changed_byte.value.ne(0))


@functools.cache
def _comparer() -> Any:
    target = host_target()
    assert target is not None
    function = compile_kernel(
        _Compare(), Launch(_Compare(), _Samples(Ref(None), Ref(None), 0, 0, Ref(None)), 1).signature, target
    )
    return function, ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(function.address)


def _sample_addresses(tensor: torch.Tensor, source: Layout) -> tuple[list[int], list[int]]:
    """Where to watch a tensor: the starts of wide samples, or for a tiny tensor each of its bytes."""
    start, item = tensor.data_ptr(), tensor.element_size()
    size = layout.span(source) * item
    if size < _SAMPLE_BYTES:
        return [], list(range(start, start + size))
    last = start + size - _SAMPLE_BYTES
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return [*range(start, last, _SAMPLE_BYTES), last], []

    def address(flat: int) -> int:
        offset = flat
        if not dense:
            offset = sum(
                int(i) * stride for i, stride in zip(np.unravel_index(flat, source.shape), source.strides, strict=True)
            )
        return min(start + offset * item, last)

    # Steps of the golden ratio fall in with no row or filter length.
    dense = layout.is_dense(source)
    wide = [address(int(source.numel * (index * 0.6180339887 % 1))) for index in range(_SAMPLES)]
    if dense and sum(any(ctypes.string_at(at, _SAMPLE_BYTES)) for at in wide) < _SAMPLES // 2:
        # Scaling a pruned tensor leaves its zeros as they were, so watch where it has something.
        occupied = np.flatnonzero(np.frombuffer((ctypes.c_char * size).from_address(start), f"u{item}"))
        wide += [address(int(flat)) for flat in occupied[:: len(occupied) // _SAMPLES + 1]]
    return wide, []


class WeightSet:
    """Weights as they were at one moment. `bindings` holds what each program has made from them."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.epoch = _epoch
        # Aliases keep the memory valid while it is watched, without keeping the weights themselves alive.
        self.tensors = [weight.detach() for weight in weights]
        self.layouts = tuple(Layout(weight.shape, weight.stride()) for weight in weights)
        self.bindings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.family: int | None = None  # for the owner: a short name for `layouts`, which are slow to hash
        self._versioned = list(map(has_version, weights))
        self._state = self._read_state(weights)
        samples = [
            _sample_addresses(t, source) if t.is_cpu else ([], [])
            for t, source in zip(weights, self.layouts, strict=True)
        ]
        wide = [b"".join(ctypes.string_at(at, _SAMPLE_BYTES) for at in starts) for starts, _ in samples]
        narrow = [b"".join(ctypes.string_at(at, 1) for at in starts) for _, starts in samples]
        self.tokens: list[Hashable] = [
            (_serials.setdefault(weight, next(_counter)), _epoch, weight.data_ptr(), has and version_of(weight), a + b)
            for weight, has, a, b in zip(weights, self._versioned, wide, narrow, strict=True)
        ]
        self._addresses = np.array([at for part in (0, 1) for sample in samples for at in sample[part]], np.int64)
        self._saved = np.frombuffer(b"".join(wide + narrow), np.uint8)
        count = sum(len(starts) for starts, _ in samples)
        if len(self._addresses) and host_target():
            _comparer()  # now, so that one call warms up, and fills a cache with, all that the next ones need
        self._differs = ctypes.c_int64(0)
        self._arguments = (ctypes.c_int64 * 5)(
            self._addresses.ctypes.data,
            self._saved.ctypes.data,
            count,
            len(self._addresses) - count,
            ctypes.addressof(self._differs),
        )

    def _read_state(self, weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        return addresses(weights), list(map(version_of, itertools.compress(weights, self._versioned)))

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        if self.epoch != _epoch or self._read_state(weights) != self._state:
            return False
        if len(self._addresses):
            if host_target() is None:  # no kernel can compare the samples, so nothing made from the weights is kept
                return False
            _comparer()[1](self._arguments)
        return not self._differs.value


class WeightCache:
    """The current weight set of each model that one graph serves. An entry goes when any of its weights does."""

    def __init__(self) -> None:
        self._sets: dict[tuple[int, ...], tuple[WeightSet, list[Any]]] = {}

    def current(self, weights: Sequence[torch.Tensor]) -> WeightSet:
        key = tuple(map(id, weights))
        entry = self._sets.get(key)
        if entry is not None and entry[0].matches(weights):
            return entry[0]
        owner = weakref.ref(self)

        def forget(_: Any) -> None:
            if (cache := owner()) is not None:
                cache._sets.pop(key, None)

        fresh = WeightSet(weights)
        self._sets[key] = fresh, [weakref.ref(weight, forget) for weight in weights]
        return fresh
