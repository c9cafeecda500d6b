"""Where torch keeps a tensor's version, address, sizes and strides, so that native code can watch them.

Reading them through Python costs a microsecond for each tensor. The offsets are found by looking at known tensors, and
no pointer is followed before it is known to be one. If anything is not as expected, `state_words` declines.
"""

import ctypes
import functools
import sys
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

TUPLE_ITEMS = tuple.__basicsize__  # bytes from the start of a tuple to its first item
_WORD = 8
_INLINE_RANK = 5  # a tensor holds this many sizes, then as many strides, in place
_IMPL_WORDS, _STORAGE_WORDS, _COUNTER_WORDS = 22, 6, 3  # how far to look, which is within each object


class _Offsets(NamedTuple):
    """In words."""

    impl: int  # in the Python object
    storage: int  # these in the TensorImpl
    counter: int
    sizes: int  # after the rank; then come the strides, the storage offset, the element count and the dtype
    data: int  # in the StorageImpl
    version: int  # in the version counter


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _find() -> _Offsets:
    """Raises ValueError for a layout that is not the expected one."""
    x = torch.empty(4096, dtype=torch.float32, device="cpu").as_strided((11, 13, 7), (301, 19, 2), 23)
    version = 37
    torch.autograd.graph.increment_version([x] * (version - x._version))
    # An alias shares the counter, and `.data` has its own. All stay alive, so that no address is used twice.
    others = x.detach(), x.data, x.view(torch.int32)
    impl, alias, data, integers = (_words(tensor._cdata, _IMPL_WORDS) for tensor in (x, *others))
    storage = impl.index(x.untyped_storage()._cdata)
    sizes = impl.index(11)
    (counter,) = (word for word in range(storage, sizes) if impl[word] == alias[word] != data[word] != 0 != impl[word])
    strides, offset = sizes + _INLINE_RANK, sizes + 2 * _INLINE_RANK
    described = impl[sizes - 1 : sizes + 3], impl[strides : strides + 3], impl[offset : offset + 2]
    if described != ([3, 11, 13, 7], [301, 19, 2], [23, x.numel()]):
        raise ValueError("the sizes and strides are laid out in another way")
    if not data[offset + 2] & 0xFFFF == impl[offset + 2] & 0xFFFF != integers[offset + 2] & 0xFFFF:
        raise ValueError("the dtype does not follow them")
    return _Offsets(
        _words(id(x), torch._C.TensorBase.__basicsize__ // _WORD).index(x._cdata),
        storage,
        counter,
        sizes,
        _words(impl[storage], _STORAGE_WORDS).index(x.untyped_storage().data_ptr()),
        [word & 0xFFFFFFFF for word in _words(impl[counter], _COUNTER_WORDS)].index(version),
    )


@functools.cache
def _offsets() -> _Offsets | None:
    items = (None, Ellipsis)
    if sys.implementation.name != "cpython" or _words(id(items) + TUPLE_ITEMS, 2) != list(map(id, items)):
        return None
    try:
        with torch.inference_mode(False), _disable_current_modes():
            return _find()
    except (ValueError, IndexError, AttributeError):
        return None


def state_words(tensor: torch.Tensor, with_version: bool) -> list[int] | None:
    """Addresses of words that change when the tensor's memory, layout, dtype or version does; None if unknown.

    The first lies in the Python object. Each other may be read as long as all before it are unchanged.
    """
    at, rank = _offsets(), tensor.dim()
    if at is None or rank > _INLINE_RANK:
        return None
    offset = at.sizes + 2 * _INLINE_RANK
    sizes, strides = range(at.sizes - 1, at.sizes + rank), range(offset - _INLINE_RANK, offset - _INLINE_RANK + rank)
    impl = tensor._cdata
    words = [id(tensor) + _WORD * at.impl]
    words += (impl + _WORD * word for word in (at.storage, at.counter, *sizes, *strides, offset, offset + 2))
    words.append(tensor.untyped_storage()._cdata + _WORD * at.data)
    if with_version and (counter := _words(impl + _WORD * at.counter, 1)[0]):
        words.append(counter + _WORD * at.version)
    return words
