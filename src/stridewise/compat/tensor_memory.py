"""Where torch keeps a tensor's address, sizes and strides, so that native code can watch them.

Reading them through Python costs a microsecond for each tensor. The offsets are found by looking at known tensors, and
no pointer is followed before it is known to be one. If anything is not as expected, `state_words` declines.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

TUPLE_ITEMS = tuple.__basicsize__  # bytes from the start of a tuple to its first item
_WORD = 8
_INLINE_RANK = 5  # a tensor holds this many sizes, then as many strides, in place
_IMPL_WORDS, _STORAGE_WORDS, _AUTOGRAD_WORDS = 22, 6, 20  # how far to look, which is within each object


class _Offsets(NamedTuple):
    """In words."""

    impl: int  # in the Python object
    storage: int  # these in the TensorImpl
    sizes: int  # after the rank; then come the strides, the storage offset, the count, the dtype, the dispatch keys
    data: int  # in the StorageImpl


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _find() -> _Offsets:
    """Raises ValueError for a layout that is not the expected one."""
    x = torch.empty(4096, dtype=torch.float32, device="cpu").as_strided((11, 13, 7), (301, 19, 2), 23)
    others = x.data, x.view(torch.int32)  # all stay alive, so that no address is used twice
    impl, data, integers = (_words(tensor._cdata, _IMPL_WORDS) for tensor in (x, *others))
    storage = impl.index(x.untyped_storage()._cdata)
    sizes = impl.index(11)
    strides, offset = sizes + _INLINE_RANK, sizes + 2 * _INLINE_RANK
    described = impl[sizes - 1 : sizes + 3], impl[strides : strides + 3], impl[offset : offset + 2]
    if described != ([3, 11, 13, 7], [301, 19, 2], [23, x.numel()]):
        raise ValueError("the sizes and strides are laid out in another way")
    if not data[offset + 2] & 0xFFFF == impl[offset + 2] & 0xFFFF != integers[offset + 2] & 0xFFFF:
        raise ValueError("the dtype does not follow them")
    if impl[offset + 3] != torch._C._dispatch_keys(x).raw_repr():
        raise ValueError("the dispatch keys do not follow that")
    return _Offsets(
        _words(id(x), torch._C.TensorBase.__basicsize__ // _WORD).index(x._cdata),
        storage,
        sizes,
        _words(impl[storage], _STORAGE_WORDS).index(x.untyped_storage().data_ptr()),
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


def state_words(tensor: torch.Tensor) -> dict[int, int] | None:
    """By address, words that change with the tensor's memory, layout, dtype or dispatch keys; None if unknown.

    The first lies in the Python object. Each other may be read as long as all before it are unchanged.
    """
    at, rank = _offsets(), tensor.dim()
    if at is None or rank > _INLINE_RANK:
        return None
    offset = at.sizes + 2 * _INLINE_RANK
    sizes, strides = range(at.sizes - 1, at.sizes + rank), range(offset - _INLINE_RANK, offset - _INLINE_RANK + rank)
    impl = tensor._cdata
    words = [id(tensor) + _WORD * at.impl]
    words += (impl + _WORD * word for word in (at.storage, *sizes, *strides, offset, offset + 2, offset + 3))
    words.append(tensor.untyped_storage()._cdata + _WORD * at.data)
    return {address: ctypes.c_int64.from_address(address).value for address in words}


def _changed(address: int, count: int, change: Callable[[], object]) -> list[int]:
    before = _words(address, count)
    change()
    return [index for index, word in enumerate(_words(address, count)) if word != before[index]]


@functools.cache
def _autograd_offsets() -> tuple[int, list[int]] | None:
    """Where a TensorImpl points to its autograd state, and which words of that hold the flag and the `grad_fn`."""
    with torch.inference_mode(False), torch.enable_grad():
        x, other = torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu", requires_grad=True)
        pointers = _changed(x._cdata, _IMPL_WORDS, x.requires_grad_)
        if len(pointers) != 1:
            return None
        state = _words(x._cdata, _IMPL_WORDS)[pointers[0]]
        flag = _changed(state, _AUTOGRAD_WORDS, lambda: x.requires_grad_(False))
        function = _changed(state, _AUTOGRAD_WORDS, lambda: x.add_(other))
    return (pointers[0], flag + function) if flag and function else None


def gradient_words(tensor: torch.Tensor) -> dict[int, int] | None:
    """Like `state_words`, and to follow them, for `requires_grad`. A view's also depends on its base's."""
    if (at := _autograd_offsets()) is None:
        return None
    pointer = tensor._cdata + _WORD * at[0]
    (state,) = _words(pointer, 1)
    return {pointer: state} | {state + _WORD * word: _words(state + _WORD * word, 1)[0] for word in at[1] if state}
