"""Linux. The docstrings here hold for every system."""

import contextlib
import ctypes
import functools
import mmap
import os
from pathlib import Path
from typing import Any

NAME = "linux"
IMPORTED = ""  # starts the name of an import from the system's libraries, if they have another calling convention
DENIED = "this process may not make memory executable (systemd's MemoryDenyWriteExecute, SELinux or a seccomp filter)"
SIBLINGS = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"  # the CPUs of one core, from the lowest
_WORD = ctypes.c_int64

# Code


@functools.cache
def c_address(name: str) -> int:
    """Of a function of the system's libraries, or 0."""
    for library in (None, "libm.so.6"):
        if function := getattr(ctypes.CDLL(library), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


@functools.cache
def _c(name: str, result: Any, parameters: int) -> Any:
    return ctypes.CFUNCTYPE(result, *[_WORD] * parameters)(c_address(name))


def allocate(size: int) -> int:
    """Writable pages, or 0. Not an `mmap` object, which the interpreter would unmap as it exits, under our threads."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return max(_c("mmap", _WORD, 6)(0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0), 0)


def make_executable(start: int, size: int) -> bool:
    """And no longer writable. Says whether the process may."""
    return not _c("mprotect", ctypes.c_int, 3)(start, size, mmap.PROT_READ | mmap.PROT_EXEC)


def release(start: int, size: int) -> None:
    _c("munmap", ctypes.c_int, 2)(start, size)


# Files


def open_to_read(path: str | os.PathLike[str]) -> int:
    """A descriptor that does not stand in the way of `replace`, or of removing the file."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would wait for a writer


def read_into(descriptor: int, buffer: Any, offset: int) -> int:
    """One read of less than 2 GiB. Returns how many bytes it got."""
    return os.preadv(descriptor, [buffer], offset)


def handle_for_code(descriptor: int) -> int:
    """A copy, as generated code reads and closes it."""
    return os.dup(descriptor)


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Whoever has the target from `open_to_read` keeps the old file."""
    os.replace(source, target)


def remove(path: str | os.PathLike[str]) -> None:
    """Likewise. The name is free at once."""
    os.unlink(path)


# The machine


def machine() -> str:
    return os.uname().machine


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cpu_name() -> str:
    """Or nothing."""
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")


def instruction_sets() -> list[str]:
    """Processors that agree in these get the same target."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        words = next((line.split() for line in file if line.startswith(("flags", "Features"))), [])
        return sorted(word for word in words if word.startswith(("avx", "fma", "f16c", "asimd", "bf16")))
    return []


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> float | None:
    """How many CPUs' worth of time this process may use: the tightest limit on its cgroup (v1 or v2) or above."""
    mount = root / "sys/fs/cgroup"
    limits = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                limits.append(_read(mount / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append([_read(mount / "cpu" / folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    # No limit is spelt "max" in v2 and "-1" in v1.
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return min(quotas, default=None)


def physical_cores(root: Path = Path("/")) -> int:
    """Among the CPUs that this process may use. Two threads on one core would share its vector units."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(usable_cpus())
    return len({_read(root / SIBLINGS.lstrip("/").replace("%ld", str(cpu))) or str(cpu) for cpu in cpus})


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
