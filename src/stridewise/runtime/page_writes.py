"""Asks Linux which pages have been written, which costs a thirtieth of reading them. All that is Linux's is here.

Pages are write-protected through `userfaultfd` in its asynchronous mode (Linux 6.7), in which any write, the system's
own included, lifts the protection and goes on. `PAGEMAP_SCAN` then finds the pages that have lost it.

That shows only writes through this process's page tables. So a range is not tracked if it is shared or comes from a
file, or while any memory is pinned for a device.
"""

import bisect
import ctypes
import functools
import mmap
import os
import platform
import sys
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stridewise.codegen import I32, I64, U8, Function, Kernel, compile_kernel, host_target

Range = tuple[int, int]  # the first address and the end, both on page boundaries
PAGE = mmap.PAGESIZE

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # which needs no privilege
_API, _REGISTER, _UNREGISTER, _PROTECT, _SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06, 0xC0606610
_API_VERSION, _WP_UNPOPULATED, _WP_ASYNC, _REGISTER_WP, _PROTECT_WP = 0xAA, 1 << 13, 1 << 15, 2, 1
_REGISTERED, _WRITTEN, _PRESENT = 1, 2, 8  # what a scan can ask of a page
_SCAN_WORDS = 12
_MADV_WIPEONFORK = 18
_MOST_MAPPINGS = 30_000  # a tracked range can add two, and by default a process may have 65,530
_ScanCall = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class _Scan:
    """Sets the scratch's first word if none of `item` scans finds a page or fails.

    The arguments are the address of `ioctl`, the descriptor of the page map, and the scans.
    """

    def emit(self, k: Kernel) -> None:
        ioctl, pagemap = k.arguments.load_pointer(U8), (k.arguments + 1).load()
        done = k.var(0)
        with k.forever() as leave_if:
            leave_if(done.value >= k.item)
            scan = k.arguments + 2 + _SCAN_WORDS * done.value
            leave_if(k.call(ioctl, I32, pagemap, k.constant(_SCAN, I64), scan.address).ne(0))
            done.value += 1
        k.scratch(I64).store(done.value.eq(k.item))


@functools.cache
def _scanner() -> Function:
    target = host_target()
    assert target is not None
    return compile_kernel(_Scan(), (), target)


class _Process:
    """This process's descriptors and trackers. Raises OSError where the system does not track writes."""

    def __init__(self) -> None:
        # A forked child inherits descriptors that speak of its parent. It finds this byte zero, however it was forked.
        self.is_own = mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE)
        self.is_own.madvise(_MADV_WIPEONFORK)
        self.is_own[0] = 1
        self.lock = threading.Lock()
        self.trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()
        self._libc = ctypes.CDLL(None)
        self._found = array("Q", [0, 0, 0])  # where a scan describes the page that it finds; never read
        with open("/proc/self/pagemap", "rb") as pagemap:
            self._faults = self._libc.syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
            if self._faults < 0:
                raise OSError("userfaultfd is denied")
            if not self._request(_API, _API_VERSION, _WP_UNPOPULATED | _WP_ASYNC, 0):
                os.close(self._faults)
                raise OSError("userfaultfd has no asynchronous mode")
            self._pagemap = os.dup(pagemap.fileno())
        self._scan = _ScanCall(_scanner().address)

    def _request(self, request: int, *words: int) -> bool:
        return self._libc.ioctl(self._faults, ctypes.c_ulong(request), (ctypes.c_uint64 * len(words))(*words)) == 0

    def register(self, start: int, end: int) -> bool:
        return self._request(_REGISTER, start, end - start, _REGISTER_WP, 0)

    def protect(self, start: int, end: int) -> bool:
        return self._request(_PROTECT, start, end - start, _PROTECT_WP)

    def release(self, ranges: Iterable[Range]) -> None:
        """Another tracker of these pages then takes them for written, and starts anew."""
        for start, end in ranges if self.is_own[0] else ():
            self._request(_UNREGISTER, start, end - start)

    def scans(self, ranges: Sequence[Range]) -> "array[int]":
        """Each looks for one page that is written, or absent as after `madvise`, or unregistered as after a remap."""
        table = array("Q", [ctypes.cast(self._libc.ioctl, ctypes.c_void_p).value or 0, self._pagemap])
        found, inverted = self._found.buffer_info()[0], _REGISTERED | _PRESENT
        for start, end in ranges:
            table.extend((8 * _SCAN_WORDS, 0, start, end, 0, found, 1, 1, inverted, 0, inverted | _WRITTEN, _WRITTEN))
        return table

    def find_nothing(self, scans: "array[int]") -> bool:
        nothing = array("q", [0])
        self._scan(scans.buffer_info()[0], len(scans) // _SCAN_WORDS, nothing.buffer_info()[0])
        return nothing[0] == 1


_process: _Process | None = None
_refused = sys.platform != "linux" or platform.machine() not in _USERFAULTFD


def _this_process() -> _Process | None:
    """Threads that arrive together may each make one. A range belongs to the first that registers it."""
    global _process, _refused
    if not _refused and (_process is None or not _process.is_own[0]):
        try:
            _process = _Process()
        except OSError:
            _refused = True
    return None if _refused else _process


def _merged(ranges: Sequence[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _last_before(merged: Sequence[Range], address: int) -> Range:
    """The last range that starts below an address, or an empty one."""
    index = bisect.bisect_left(merged, (address, 0))
    return merged[index - 1] if index else (0, 0)


def _private(ranges: Sequence[Range]) -> list[Range]:
    """Those that lie in anonymous memory of this process alone."""
    mappings = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    bounds = [fields[0].split(b"-") for fields in mappings if fields[1].endswith(b"p") and fields[4] == b"0"]
    private = _merged([(int(start, 16), int(end, 16)) for start, end in bounds])
    room = max(0, (_MOST_MAPPINGS - len(mappings)) // 2)
    return [(start, end) for start, end in ranges if _last_before(private, start + 1)[1] >= end][:room]


def _has_pinned_memory() -> bool:
    """As for RDMA or io_uring. To pin a page later counts as a write to it."""
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return any(int(line.split()[1]) for line in lines if line.startswith(b"VmPin:"))


class Tracker:
    """Tells whether ranges of memory may have changed. Any number of trackers may cover the same pages."""

    def __init__(self, ranges: Sequence[Range]) -> None:
        self._wanted = ranges
        self._registered: set[Range] = set()
        self._tracked: list[Range] = []
        self._session: tuple[_Process, array[int]] | None = None  # made anew by each `start`
        if ranges and not _refused:
            _scanner()  # in a model's first call, so that workers forked after it compile nothing

    def start(self, confirm: Callable[[set[Range]], bool]) -> bool:
        """Track from now on, where the system allows. False if `confirm` objects.

        `confirm` is given the ranges that can be tracked, once they are.
        """
        process = _this_process() if self._wanted else None
        if process is None:
            return True
        with process.lock:
            self._session = None
            try:
                tracked = self._protect(process)
            except OSError:  # /proc cannot be read
                tracked = []
            if not confirm(set(tracked)):
                return False
            self._tracked = _merged(tracked)
            self._session = process, process.scans(self._tracked)
            return True

    def _protect(self, process: _Process) -> list[Range]:
        if self not in process.trackers:
            process.trackers.add(self)
            self._registered = set()
            weakref.finalize(self, process.release, self._registered).atexit = False
        ranges = [each for each in _private(self._wanted) if process.register(*each)]
        self._registered.update(ranges)
        written = [each for each in ranges if not process.find_nothing(process.scans([each]))]
        # Protection wipes out the evidence of a write, so whoever has yet to see it is told first.
        for other in process.trackers:
            if any(_last_before(other._tracked, end)[1] > start for start, end in written):
                other._session = None
        refused = {each for each in written if not process.protect(*each)}
        return [] if _has_pinned_memory() else [each for each in ranges if each not in refused]

    def is_clean(self) -> bool:
        """Whether no tracked page has changed since `start`."""
        session = self._session
        if session is None:
            return False
        process, scans = session
        return bool(process.is_own[0]) and process.find_nothing(scans) and self._session is session
