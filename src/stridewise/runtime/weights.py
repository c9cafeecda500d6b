"""Notices when weights change, so that what was packed from them stays live.

A version counter misses a write through `.data` or NumPy, a fused optimizer's step and batch norm's running statistics.
So a call compares each weight's address and layout, and the checksums of those that something was made from. A weight
that kernels read where it lies, such as an embedding table, needs none.

No weight is referred to, even weakly, which `torch.utils.swap_tensors` forbids. Their storages are.
"""

import functools
import types
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from stridewise import layout
from stridewise.codegen import host_target
from stridewise.codegen.loader import llvm_lock
from stridewise.compat.tensor_memory import TUPLE_ITEMS, state_words
from stridewise.compat.tensors import borrowed, is_orphan
from stridewise.layout import Layout
from stridewise.native.image import WORD
from stridewise.runtime.checksums import Checksums, Words
from stridewise.runtime.memory import addresses

_SMALL = 4 << 10  # bytes

# The mark is an object that is replaced. A count would make Dynamo compile a traced `refresh` again each time.
_marks = types.SimpleNamespace(refresh=[])


def invalidate() -> None:
    """Make every compiled model read its weights again."""
    _marks.refresh = []


def _size(weight: torch.Tensor) -> int:
    return layout.span(Layout(weight.shape, weight.stride())) * weight.element_size()


def _is_pinned(weight: torch.Tensor) -> bool:
    """A GPU writes to pinned memory unseen by the system."""
    return torch.cuda.is_initialized() and weight.is_pinned()


class WeightSet:
    """Weights with the values that they had when first read. `bindings` holds what each program has made from them.

    `mode` is `Policy.weights`, or None for tensors that do not change while the set is in use.
    """

    def __init__(self, weights: Sequence[torch.Tensor], mode: str | None = None) -> None:
        self.tensors, self.frozen = [weight.detach() for weight in weights], mode == "frozen"
        self.layouts = tuple(Layout(weight.shape, weight.stride()) for weight in weights)
        self.bindings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.family: int | None = None  # for the owner: a short name for the layouts and dtypes, which are slow to hash
        self._tracks = mode == "live"
        self._summed = mode is not None and all(weight.is_cpu for weight in weights) and host_target() is not None
        self._outdated = not self._summed  # values that cannot be compared serve one call
        self._tokens: dict[int, Hashable] = {}
        self._checksums: list[Checksums] = []
        self._sums: dict[int, tuple[Checksums, int]] = {}  # for a weight, which range of which checksums it is
        # A plan may build in integers, such as zero points.
        self.tokens(index for index, weight in enumerate(weights) if not weight.is_floating_point())

    def tokens(self, indices: Iterable[int]) -> dict[int, Hashable]:
        """Names for the values of weights that are about to be read, and that are followed from now on.

        Equal tokens stand for equal values, so that sets can share what is made from them.
        """
        wanted = sorted(set(indices))
        with llvm_lock:
            new = [index for index in wanted if index not in self._tokens]
            if new and self._summed:
                tensors, tracks = [self.tensors[index] for index in new], self._tracks
                ranges = [(tensor.data_ptr(), _size(tensor)) for tensor in tensors]
                checksums = Checksums(ranges, lambda place: tracks and not _is_pinned(tensors[place]))
                self._checksums.append(checksums)
                for place, (index, digest) in enumerate(zip(new, checksums.digests, strict=True)):
                    self._sums[index] = checksums, place
                    self._tokens[index] = ranges[place], self.layouts[index], tensors[place].dtype, digest
            return {index: self._tokens.setdefault(index, object()) for index in wanted}

    def steady(self, index: int) -> tuple[torch.Tensor, bool]:
        """A weight to pack from, and whether it holds the values that its token names.

        It is a copy, since another thread or process could change the weight during the packing, and change it back.
        """
        weight, sums = self.tensors[index], self._sums.get(index)
        if sums is None:
            return weight, True
        copy = copied(weight)
        agrees = sums[0].copy_agrees(sums[1], copy.data_ptr())
        self._outdated |= not agrees
        return copy, agrees

    def is_current(self) -> bool:
        return self.frozen or (not self._outdated and all(map(Checksums.agree, self._checksums)))


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, whatever they are."""
    with torch.inference_mode(False):
        memory = tensor.as_strided((_size(tensor) // tensor.element_size(),), (1,)).clone()
        return memory.as_strided(tensor.shape, tensor.stride())


class _Watch:
    """A weight set, and the means to tell whether the arguments of a call are still those weights."""

    def __init__(self, arguments: tuple[Any, ...], positions: Sequence[int], forget: Any) -> None:
        self.key: Hashable = None  # these two are its owner's
        self.set: WeightSet
        weights = [arguments[position] for position in positions]
        self._positions, self.refresh = positions, _marks.refresh
        # A call must hold the storages that are referred to weakly, so the many small ones are held here for good.
        storages = sorted((weight.untyped_storage() for weight in weights), key=torch.UntypedStorage.nbytes)
        self.held = [storage for storage in storages[:-1] if storage.nbytes() <= _SMALL]
        self.storages = [weakref.ref(storage, forget) for storage in storages[len(self.held) :]]
        addresses(weights)
        self.places = self._read_places(arguments)
        self._words: Words | None = None
        states = list(map(state_words, weights))
        if None not in states and all(weight.is_cpu for weight in weights) and host_target() is not None:
            offsets = {TUPLE_ITEMS + WORD * position: id(arguments[position]) for position in positions}
            self._words = Words(offsets, {place: word for state in states for place, word in (state or {}).items()})

    def _read_places(self, arguments: tuple[Any, ...]) -> list[Any]:
        """What `state_words` watches, the slow way."""
        return [(w.data_ptr(), w.shape, w.stride(), w.dtype) for w in map(arguments.__getitem__, self._positions)]

    def matches(self, arguments: tuple[Any, ...]) -> bool:
        """Whether the weights lie where they did. Their values are the set's concern."""
        if self.refresh is not _marks.refresh:
            return False
        return self._words.agree(arguments) if self._words else self.places == self._read_places(arguments)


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
        watch = self._likely.get(id(arguments[self._first]))
        held: list[Any] = [storage() for storage in watch.storages] if watch else []
        if watch is None or None in held or not watch.matches(arguments):
            watch, held = self._find(arguments)
        weights = watch.set
        if not weights.is_current():
            watch.set = weights = WeightSet(weights.tensors, self._mode)
        return weights, held

    def _find(self, arguments: tuple[Any, ...]) -> tuple[_Watch, list[Any]]:
        positions = self._positions or range(len(arguments))
        held = [arguments[position].untyped_storage() for position in positions]
        key = (*map(id, held), *[arguments[position].storage_offset() for position in positions])
        watch = old = self._watches.get(key)
        if watch is None or not watch.matches(arguments):
            watch = _Watch(arguments, positions, functools.partial(_forget, weakref.ref(self), key))
            if old and (old.refresh is watch.refresh and old.places == watch.places):
                watch.set = old.set  # other tensors on the same memory need no new packing
            else:
                watch.set = WeightSet([borrowed(arguments[i], _size(arguments[i])) for i in positions], self._mode)
            for other in self._watches.copy().values():
                if any(map(is_orphan, other.held)):
                    self._drop(other.key)
            self._drop(key)
            watch.key, self._watches[key] = key, watch
        self._likely[id(arguments[self._first])] = watch
        return watch, held

    def _drop(self, key: Hashable) -> None:
        self._watches.pop(key, None)
        for first, watch in self._likely.copy().items():
            if watch.key == key:
                self._likely.pop(first, None)


def _forget(owner: "weakref.ref[WeightCache]", key: Hashable, _: Any) -> None:
    if (cache := owner()) is not None:
        cache._drop(key)
