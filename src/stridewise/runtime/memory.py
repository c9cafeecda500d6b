"""Allocation: results, and the arenas that calls borrow."""

import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Sequence

import torch

from stridewise.compat.tensors import empty_strided_cpu, is_profiling
from stridewise.errors import AllocationError, ShapeError
from stridewise.native.arena import aligned

_HUGE_PAGE = 2 << 20
_WORTH_RETURNING, _PATIENCE = 32 << 20, 64  # bytes, and calls in a row that need less than an eighth of them


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Faulting in a fresh buffer page by page costs more than filling it; huge pages also spare the TLB."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and sys.platform == "linux":
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each tensor's address, checked: `storage.resize_(0)` leaves a tensor with a shape and no memory."""
    found = list(map(torch.Tensor.data_ptr, tensors))
    if 0 in found:
        for tensor in tensors:
            if tensor.numel() and not tensor.data_ptr():
                raise ShapeError(f"a tensor of shape {list(tensor.shape)} has no memory behind it")
    return found


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    try:
        if device == "cpu" and not is_profiling():  # the profiler should show who allocates
            tensor = empty_strided_cpu(shape, strides, dtype)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    except RuntimeError as error:
        raise AllocationError(f"cannot allocate a {dtype} tensor of shape {list(shape)} on {device}: {error}") from None
    advise_huge_pages(tensor)
    return tensor


def allocate_bytes(size: int, device: str) -> torch.Tensor:
    with torch.inference_mode(False):  # it outlives the call, and a later call may write to it in another mode
        return allocate((aligned(size),), (1,), torch.uint8, device)


def allocate_lasting(size: int, device: str) -> torch.Tensor:
    """Bytes that many calls will use, wholly on huge pages. The allocator's may be in small ones already."""
    if device != "cpu" or sys.platform != "linux" or size < _HUGE_PAGE // 2:
        return allocate_bytes(size, device)
    try:
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise AllocationError(f"cannot allocate {size} bytes on cpu: {error}") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(len(pages)), mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8, count=aligned(size), offset=-address % _HUGE_PAGE)


class ArenaPool:
    """The idle arenas of all CPU programs: as many as calls have overlapped, freed with the last program.

    An arena grows with room to spare, which costs nothing until it is touched. What one huge call grew is given back.
    """

    _shared: "weakref.ref[ArenaPool] | None" = None

    def __init__(self) -> None:
        self._idle: list[torch.Tensor] = []
        self._largest = self._small_calls = 0

    @classmethod
    def shared(cls) -> "ArenaPool":
        pool = cls._shared() if cls._shared else None
        if pool is None:
            pool = cls()
            cls._shared = weakref.ref(pool)
        return pool

    def take(self, size: int) -> torch.Tensor:
        if self._largest > _WORTH_RETURNING:
            self._small_calls = self._small_calls + 1 if size < self._largest // 8 else 0
            if self._small_calls > _PATIENCE:
                self._idle, self._largest, self._small_calls = [], 0, 0
        try:
            arena = self._idle.pop()
        except IndexError:
            return allocate_lasting(size, "cpu")
        if (capacity := arena.nbytes) >= size:
            return arena
        del arena  # freed first, so that both never exist at once
        return allocate_lasting(max(size, capacity + capacity // 8), "cpu")

    def give(self, arena: torch.Tensor) -> None:
        self._largest = max(self._largest, arena.nbytes)
        self._idle.append(arena)
