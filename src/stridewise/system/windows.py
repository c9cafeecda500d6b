"""Windows. `linux` says what each name does."""

# ruff: noqa: E402

import sys

assert sys.platform == "win32"  # a type checker on another system reads no further

import _winapi
import contextlib
import ctypes
import functools
import msvcrt
import os
import struct
import winreg
from collections.abc import Iterator
from typing import Any

NAME, IMPORTED = "windows", "dll_"
DENIED = "this process may not make memory executable (Windows' arbitrary code guard)"
_LIBRARIES = "kernel32", "ucrtbase", "api-ms-win-core-synch-l1-2-0"
_SYSTEM_FOLDER = 0x800  # LOAD_LIBRARY_SEARCH_SYSTEM32
_COMMIT_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO = 0x80000000, 7, 3, 0x02000000
_END_OF_FILE = 38
_AVX_FEATURES = {"avx": 39, "avx2": 40, "avx512f": 41}
_CORES, _THIS_PROCESS, _THIS_THREAD = 0, -1, -2


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"{name}.dll", use_last_error=True, winmode=_SYSTEM_FOLDER)


@functools.cache
def c_address(name: str) -> int:
    for library in _LIBRARIES:
        if function := getattr(_library(library), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


@functools.cache
def _c(name: str, result: Any, parameters: int) -> Any:
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * parameters, use_last_error=True)(c_address(name))


def _call(name: str, *arguments: Any, result: Any = ctypes.c_int) -> int:
    return _c(name, result, len(arguments))(*arguments)


# Code


def allocate(size: int) -> int:
    return _call("VirtualAlloc", 0, size, _COMMIT_RESERVE, _READ_WRITE, result=ctypes.c_int64)


def make_executable(start: int, size: int) -> bool:
    return bool(_call("VirtualProtect", start, size, _EXECUTE_READ, ctypes.byref(ctypes.c_ulong())))


def release(start: int, size: int) -> None:
    _call("VirtualFree", start, 0, _RELEASE)


# Files


def open_to_read(path: str | os.PathLike[str]) -> int:
    if "\0" in (name := os.fspath(path)):
        raise ValueError("embedded null character")
    settings = _GENERIC_READ, _SHARE_ALL, 0, _OPEN_EXISTING, _FOLDERS_TOO, 0
    if (handle := _call("CreateFileW", ctypes.create_unicode_buffer(name), *settings, result=ctypes.c_int64)) == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_into(descriptor: int, buffer: Any, offset: int) -> int:
    place, got = (ctypes.c_int64 * 4)(0, 0, offset, 0), ctypes.c_ulong()  # an OVERLAPPED
    start = ctypes.byref(ctypes.c_char.from_buffer(buffer)) if len(buffer) else 0
    done = _call("ReadFile", msvcrt.get_osfhandle(descriptor), start, len(buffer), ctypes.byref(got), place)
    if not done and ctypes.get_last_error() != _END_OF_FILE:
        raise ctypes.WinError(ctypes.get_last_error())
    return got.value


def handle_for_code(descriptor: int) -> int:
    process, handle = _winapi.GetCurrentProcess(), msvcrt.get_osfhandle(descriptor)
    return _winapi.DuplicateHandle(process, handle, process, 0, False, _winapi.DUPLICATE_SAME_ACCESS)


def _moved_aside(path: str | os.PathLike[str]) -> str:
    os.rename(path, aside := os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial"))
    return aside


def remove(path: str | os.PathLike[str]) -> None:
    """On some file systems, a file that is open keeps its name until it is closed."""
    aside = path if os.fspath(path).endswith(".partial") else _moved_aside(path)
    with contextlib.suppress(PermissionError):  # it may be on its way out already
        os.unlink(aside)


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """A file that is open cannot be replaced, but it can be moved aside, and goes when its last reader closes it."""
    try:
        return os.replace(source, target)
    except PermissionError:
        if not (os.path.isfile(target) and os.access(target, os.W_OK)):
            raise
    aside = _moved_aside(target)
    try:
        os.rename(source, target)
    except FileExistsError:  # another writer has come in between, and counts as the later one
        os.unlink(source)
    except BaseException:
        os.rename(aside, target)
        raise
    remove(aside)


# The machine


def machine() -> str:
    """The interpreter's, which may be emulated."""
    return "x86_64" if "(AMD64)" in sys.version else "arm64" if "(ARM64)" in sys.version else "x86"


def memory_bytes() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
    _call("GlobalMemoryStatusEx", status)
    return status[1]


def cpu_name() -> str:
    place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
        return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
    return ""


def instruction_sets() -> list[str]:
    """Windows names only a few of them, so the processor's name stands for the others."""
    return [cpu_name(), *(name for name, number in _AVX_FEATURES.items() if _call("IsProcessorFeaturePresent", number))]


def _cores() -> Iterator[int]:
    """For each core, a bit for each of its CPUs that this process may use.

    CPUs come in groups of at most 64. An affinity mask confines a process to one group; without one it may use all.
    """
    size, own, whole, here = ctypes.c_ulong(), ctypes.c_uint64(), ctypes.c_uint64(), (ctypes.c_uint16 * 8)()
    _call("GetLogicalProcessorInformationEx", _CORES, 0, ctypes.byref(size))
    records, start = ctypes.create_string_buffer(size.value), 0
    if not _call("GetLogicalProcessorInformationEx", _CORES, records, ctypes.byref(size)):
        return
    _call("GetProcessAffinityMask", _THIS_PROCESS, ctypes.byref(own), ctypes.byref(whole))
    _call("GetThreadGroupAffinity", _THIS_THREAD, here)
    while start < size.value:
        length, mask, group = struct.unpack_from("<4xI24xQH", records, start)
        yield mask if own.value in (0, whole.value) else mask & own.value if group == here[4] else 0
        start += length


def usable_cpus() -> int:
    return sum(mask.bit_count() for mask in _cores()) or 1


def cpu_quota() -> float | None:
    return None


def physical_cores() -> int:
    return sum(map(bool, _cores())) or 1
