"""Notices when weights change, so that what was packed from them stays live.

A version counter misses a write through `.data`, a fused optimizer's step and batch norm's running statistics, and a
full read would cost a tenth of a call. So a call looks at these, the cheapest first:

| What | Finds |
|---|---|
| each weight's address, layout and version | other tensors, and versioned writes |
| a few words of each large weight | a write to all of it |
| a mark that each optimizer's step renews; if it is new, every byte | any step |
| every byte of the small weights | any write to them |
| the next slice of the large weights | any other write, late |

No weight is referred to, even weakly, which `torch.utils.swap_tensors` forbids. Their storages are.
"""

import ctypes
import functools
import types
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stridewise import layout
from stridewise.codegen import host_target
from stridewise.compat.tensor_memory import TUPLE_ITEMS, state_words
from stridewise.compat.tensors import borrowed, has_version, is_orphan, version_of
from stridewise.errors import StridewiseWarning
from stridewise.layout import Layout
from stridewise.native.image import WORD
from stridewise.runtime.checksums import TURNS, Checksums, Words
from stridewise.runtime.memory import addresses

SMALL_IN_ALL, _SMALL = 1 << 20, 4 << 10  # bytes of all the weights, or of one, that are compared whole at each call
_SAMPLES, _SAMPLE_BYTES = 16, 2 * WORD
_LATE = (
    "part of a weight was written in a way that torch does not record (through .data or NumPy, or to a tensor made "
    f"under inference_mode), so up to {TURNS - 1} calls may have used its old values; this call has the new. "
    "Call stridewise.refresh after such a write, or compile with Policy(weights='checked')"
)

# Each mark is an object that is replaced. A count would make Dynamo compile a traced optimizer again at every step.
_marks = types.SimpleNamespace(refresh=[], step=[])


def invalidate() -> None:
    """Make every compiled model read its weights again."""
    _marks.refresh = []


def _mark_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _marks.step = []


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_mark_step)


def _samples(tensor: torch.Tensor, source: Layout, size: int) -> list[int]:
    """The addresses of words that a write to the whole tensor would change."""
    start, item, dense = tensor.data_ptr(), tensor.element_size(), layout.is_dense(source)

    def addresses_of(flat: np.ndarray) -> list[int]:
        offsets = flat if dense else np.dot(source.strides, np.unravel_index(flat, source.shape))
        return (start + np.minimum(offsets * item, size - _SAMPLE_BYTES)).tolist()

    # Steps of the golden ratio fall in with no row or filter length.
    places = addresses_of((source.numel * (np.arange(_SAMPLES) * 0.6180339887 % 1)).astype(np.int64))
    elements = np.frombuffer(memoryview((ctypes.c_char * size).from_address(start)), f"u{item}")
    # Scaling a pruned tensor leaves its zeros, of either sign, as they were. So watch where it has something too.
    magnitude = (1 << 8 * item - tensor.is_floating_point()) - 1
    if np.count_nonzero(elements[(np.array(places) - start) // item] & magnitude) < _SAMPLES // 2:
        if not dense:
            elements = np.lib.stride_tricks.as_strided(elements, source.shape, [item * s for s in source.strides])
        occupied = np.flatnonzero(elements & magnitude)
        places += addresses_of(occupied[:: len(occupied) // _SAMPLES + 1])
    return [place + offset for place in places for offset in range(0, _SAMPLE_BYTES, WORD)]


class WeightSet:
    """Weights as they were at one moment. `bindings` holds what each program has made from them.

    Equal `tokens` stand for equal values, so that sets can share what is made from them.
    """

    def __init__(self, weights: Sequence[torch.Tensor], frozen: bool = False) -> None:
        self.tensors, self.frozen = [weight.detach() for weight in weights], frozen
        self.layouts = tuple(Layout(weight.shape, weight.stride()) for weight in weights)
        self.tokens: list[Hashable] = [object() for _ in weights]
        self.checksums: Checksums | None = None
        self.outdated = False
        self.bindings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.family: int | None = None  # for the owner: a short name for the layouts and dtypes, which are slow to hash

    def verify(self) -> None:
        """Before packing: values that have changed unseen must not be filed under the tokens of the old ones."""
        if self.checksums and not self.checksums.all_agree():
            self.tokens, self.outdated = [object() for _ in self.tokens], not self.frozen


class _Watch:
    """A weight set, and the means to tell whether the arguments of a call are still those weights."""

    def __init__(self, arguments: tuple[Any, ...], positions: Sequence[int], mode: str, forget: Any) -> None:
        _follow_optimizers()
        self.key: Hashable = None  # its owner's
        weights = [arguments[position] for position in positions]
        self._positions, self._frozen = positions, mode == "frozen"
        # A call must hold the storages that are referred to weakly, so the many small ones are held here for good.
        storages = sorted((weight.untyped_storage() for weight in weights), key=torch.UntypedStorage.nbytes)
        self.held = [storage for storage in storages[:-1] if storage.nbytes() <= _SMALL]
        self.storages = [weakref.ref(storage, forget) for storage in storages[len(self.held) :]]
        # Marks and versions are read before values, so that a write that is under way shows at the next call.
        self.refresh, self._step = _marks.refresh, _marks.step
        self._state: list[Any] | None = self._read_state(arguments)
        starts = addresses(weights)
        sizes = [layout.span(Layout(weight.shape, weight.stride())) * weight.element_size() for weight in weights]
        self.set = WeightSet(list(map(borrowed, weights, sizes)), self._frozen)
        self._words: Words | None = None
        on_cpu = all(weight.is_cpu for weight in weights)
        self._blind = on_cpu and not self._frozen and host_target() is None  # no kernel can compare the values
        if not on_cpu or host_target() is None:
            return

        whole = mode != "live" or sum(sizes) <= SMALL_IN_ALL
        small = [index for index, size in enumerate(sizes) if whole or size <= _SMALL]
        large = [index for index, size in enumerate(sizes) if not (whole or size <= _SMALL)]
        states = [state_words(weight, with_version=not self._frozen) for weight in weights]
        offsets, words = [], []
        if None not in states:
            offsets = [TUPLE_ITEMS + WORD * position for position in positions]
            words, self._state = [word for state in states for word in state or ()], None
        words += [word for i in large for word in _samples(weights[i], self.set.layouts[i], sizes[i])]
        self._words = Words(arguments, offsets, words)
        self.set.checksums = checksums = Checksums([(starts[i], sizes[i]) for i in small + large], len(small))
        for i, digest in zip(small + large, checksums.digests, strict=True):
            self.set.tokens[i] = (starts[i], self.set.layouts[i], weights[i].dtype, digest)

    def _read_state(self, arguments: tuple[Any, ...]) -> list[Any]:
        """What `state_words` watches, the slow way."""
        return [
            (id(w), w.data_ptr(), w.shape, w.stride(), w.dtype, self._frozen or (has_version(w) and version_of(w)))
            for w in map(arguments.__getitem__, self._positions)
        ]

    def matches(self, arguments: tuple[Any, ...]) -> bool:
        if self.refresh is not _marks.refresh or self._blind:
            return False
        if self._state is not None and self._state != self._read_state(arguments):
            return False
        if self._words is not None and not self._words.agree(arguments):
            return False
        if self._frozen:
            return True
        checksums, step = self.set.checksums, _marks.step
        if step is not self._step:
            if checksums is None or not checksums.all_agree():
                return False
            self._step = step
        elif checksums is not None:
            if not checksums.first_agree():
                return False
            if not checksums.next_slice_agrees():
                self.set.outdated = True
        return not self.set.outdated


class WeightCache:
    """The current weight set of each model that one graph serves. An entry goes when its weights do.

    `mode` is `Policy.weights`. `positions` say which arguments of a call are the weights; by default all are.
    """

    def __init__(self, mode: str = "live", positions: Sequence[int] | None = None) -> None:
        self._mode, self._positions = mode, positions
        self._first = positions[0] if positions else 0
        self._watches: dict[Hashable, _Watch] = {}  # by where all the weights lie
        self._likely: dict[int, _Watch] = {}  # by the id of the first weight, which is quick to look up

    def current(self, weights: Sequence[torch.Tensor]) -> WeightSet:
        return self.lease(tuple(weights))[0]

    def lease(self, arguments: tuple[Any, ...]) -> tuple[WeightSet, list[Any]]:
        """The set, and the storages behind it. Hold those while using it, as another thread may assign to `.data`."""
        likely = self._likely.get(id(arguments[self._first]))
        if likely is not None:
            held = [storage() for storage in likely.storages]
            if likely.matches(arguments):
                return likely.set, held
        positions = self._positions or range(len(arguments))
        held = [arguments[position].untyped_storage() for position in positions]
        key = (*map(id, held), *[arguments[position].storage_offset() for position in positions])
        watch = old = self._watches.get(key)
        if watch is None or watch is likely or not watch.matches(arguments):
            watch = _Watch(arguments, positions, self._mode, functools.partial(_forget, weakref.ref(self), key))
            if old and old.refresh is watch.refresh and old.set.tokens == watch.set.tokens and not old.set.outdated:
                old.set.checksums, watch.set = watch.set.checksums, old.set  # the same values need no new packing
            for other in self._watches.copy().values():
                if any(map(is_orphan, other.held)):
                    self._drop(other.key)
            self._drop(key)
            watch.key, self._watches[key] = key, watch
        self._likely[id(arguments[self._first])] = watch
        if old and old.set.outdated:
            warnings.warn(_LATE, StridewiseWarning, stacklevel=2)
        return watch.set, held

    def _drop(self, key: Hashable) -> None:
        self._watches.pop(key, None)
        for first, watch in self._likely.copy().items():
            if watch.key == key:
                self._likely.pop(first, None)


def _forget(owner: "weakref.ref[WeightCache]", key: Hashable, _: Any) -> None:
    if (cache := owner()) is not None:
        cache._drop(key)
