"""Windows' layer. It also serves POSIX's functions, and bridges the two calling conventions.

Python comes in by `enter(function, ...)`, OpenMP by `microtask`, and C by the `gates` that its object has.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stridewise.codegen.compiler import Source
from stridewise.codegen.loader import MATHS
from stridewise.codegen.routine import STACK_BYTES, Routine, Words, source_named, source_of, symbol_of
from stridewise.codegen.target import Target
from stridewise.codegen.values import I16, I32, I64, Type, Value

IMPORTED = "dll_"  # starts the name of an import from a DLL
_CONVENTION = "win64cc"
_COMMIT_RESERVE, _RELEASE, _READ_WRITE = 0x3000, 0x8000, 0x04
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _END_OF_FILE = 0x80000000, 7, 3, 38
_UTF8, _STRICTLY, _ANSI = 65001, 8, 0
_LONGEST_PATH = 32768  # characters
_FOREVER, _STACK_IS_RESERVED = -1, 0x10000
_CORES, _THIS_PROCESS, _THIS_THREAD = 0, -1, -2
_MOST_CORES = 4096


def _dll(k: Routine, name: str, *arguments: Any, result: Type = I32) -> Value:
    words = (k.unify(a.address if isinstance(a, Words) else a)[0] for a in arguments)
    return k.call(IMPORTED + name, result, *words, convention=_CONVENTION).to(I64)


# Memory


def allocate_pages(k: Routine, size: Value) -> None:
    k.give(_dll(k, "VirtualAlloc", 0, size + 1, _COMMIT_RESERVE, _READ_WRITE, result=I64))


def release_pages(k: Routine, address: Value, size: Value) -> None:
    _dll(k, "VirtualFree", address, 0, _RELEASE)


def aligned_alloc(k: Routine, alignment: Value, size: Value) -> None:
    k.give(_dll(k, "_aligned_malloc", size, alignment, result=I64))


def calloc(k: Routine, count: Value, size: Value) -> None:
    memory = k.invoke(aligned_alloc, 16, count * size)
    with k.when(memory.ne(0)):
        _dll(k, "memset", memory, 0, count * size)
    k.give(memory)


# Files. A descriptor is a handle.


def open_to_read(k: Routine, path: Value) -> None:
    """The path is in UTF-8, or failing that in the code page that `main` gets its arguments in."""
    wide, handle = k.invoke(aligned_alloc, 16, 2 * _LONGEST_PATH), k.var(-1)
    k.give(-1, when=wide.eq(0))
    for page, flags in ((_UTF8, _STRICTLY), (_ANSI, 0)):
        with k.when(handle.value.eq(-1)):
            with k.when(_dll(k, "MultiByteToWideChar", page, flags, path, -1, wide, _LONGEST_PATH).ne(0)):
                settings = _GENERIC_READ, _SHARE_ALL, 0, _OPEN_EXISTING, 0, 0
                handle.value = _dll(k, "CreateFileW", wide, *settings, result=I64)
    _dll(k, "_aligned_free", wide)
    k.give(handle.value)


def pread(k: Routine, handle: Value, buffer: Value, size: Value, offset: Value) -> None:
    place, got = k.local(4), k.local(1)  # an OVERLAPPED
    place[0], place[1], place[2], place[3], got[0] = 0, 0, offset, 0, 0
    with k.when(_dll(k, "ReadFile", handle, buffer, size, got, place).ne(0)):
        k.give(got[0])
    k.give(k.select(_dll(k, "GetLastError").eq(_END_OF_FILE), 0, -1))


# Time


def clock_gettime(k: Routine, clock: Value, result: Value) -> None:
    ticks, rate = k.local(1), k.local(1)
    _dll(k, "QueryPerformanceCounter", ticks)
    _dll(k, "QueryPerformanceFrequency", rate)
    Words(result)[0], Words(result)[1] = ticks[0] // rate[0], ticks[0] % rate[0] * 10**9 // rate[0]


def time(k: Routine, unused: Value) -> None:
    """From another epoch and in finer units, which does for a seed."""
    now = k.local(1)
    _dll(k, "GetSystemTimeAsFileTime", now)
    k.give(now[0])


# Threads


def sleep_on(k: Routine, address: Value, value: Value) -> None:
    expected = k.local(1)
    expected[0] = value
    _dll(k, "WaitOnAddress", address, expected, I32.size, _FOREVER)


def wake_sleepers(k: Routine, address: Value, count: Value) -> None:
    with k.loop(count):
        _dll(k, "WakeByAddressSingle", address)


def _list_cores(k: Routine, groups: Value) -> None:
    """Returns how many cores the process may use, and lists the group of each in 16 bits, from this thread's group on.

    CPUs come in groups of at most 64. An affinity mask confines a process to one group; without one it may use all.
    """
    size, masks, here, count = k.local(1), k.local(2), k.local(2), k.var(0)
    size[0], masks[0], masks[1], here[1] = 0, 0, 0, 0
    _dll(k, "GetLogicalProcessorInformationEx", _CORES, 0, size)
    records = k.invoke(aligned_alloc, 16, size[0] + 1)
    k.give(0, when=records.eq(0))
    _dll(k, "GetProcessAffinityMask", _THIS_PROCESS, masks, masks + 1)
    _dll(k, "GetThreadGroupAffinity", _THIS_THREAD, here)
    is_free, own_group = masks[0].eq(0) | masks[0].eq(masks[1]), here[1] & 0xFFFF
    with k.when(_dll(k, "GetLogicalProcessorInformationEx", _CORES, records, size).ne(0)), k.loop(2) as turn:
        start = k.var(0)
        with k.forever() as leave_if:
            leave_if((start.value >= size[0]) | (count.value >= _MOST_CORES))
            record = Words(records + start.value)
            mask, group = record[4], record[5] & 0xFFFF
            is_allowed = is_free | group.eq(own_group) & (mask & masks[0]).ne(0)
            with k.when(is_allowed & (group < own_group).to(I64).eq(turn)):
                (Words(groups).at(0).cast(I16) + count.value).store(group)
                count.value += 1
            start.value += record[0] >> 32
    _dll(k, "_aligned_free", records)
    k.give(count.value)


def count_cores(k: Routine) -> None:
    k.give(k.max(k.invoke(_list_cores, k.local(_MOST_CORES // 4)), 1))


def _begin_thread(k: Routine, address: Value) -> None:
    function, argument = Words(address)[0], Words(address)[1]
    _dll(k, "_aligned_free", address)
    k.invoke(function, argument)


def start_thread(k: Routine, function: Value, argument: Value, number: Value, handle: Value) -> None:
    """Before Windows 11 a thread stays in the group where it starts, so a worker is sent to that of a core for it."""
    job = Words(k.invoke(aligned_alloc, 16, 16))
    k.give(1, when=job.address.eq(0))
    job[0], job[1] = function, argument
    thread = _dll(
        k, "CreateThread", 0, STACK_BYTES, k.address_of("windows_thread"), job, _STACK_IS_RESERVED, 0, result=I64
    )
    with k.when(thread.eq(0)):
        _dll(k, "_aligned_free", job)
        k.give(1)
    Words(handle)[0] = thread
    with k.when(_dll(k, "GetActiveProcessorGroupCount", result=I16) > 1):
        groups, affinity = k.local(_MOST_CORES // 4), k.local(2)
        cores, listed = k.invoke(_list_cores, groups), groups.at(0).cast(I16)
        k.give(0, when=cores.eq(0))
        k.give(0, when=(listed + (cores - 1)).load().eq(listed.load()))
        affinity[1] = group = (listed + (number + 1) % cores).load().to(I64)
        affinity[0] = ~(k.constant(-2, I64) << _dll(k, "GetActiveProcessorCount", group) - 1)
        _dll(k, "SetThreadGroupAffinity", thread, affinity, 0)


def join_thread(k: Routine, handle: Value) -> None:
    _dll(k, "WaitForSingleObject", handle, _FOREVER)
    _dll(k, "CloseHandle", handle)


# Between the calling conventions


def _call(k: Routine, function: Value, a: Value, b: Value, c: Value, d: Value, e: Value, f: Value) -> None:
    """A function of fewer parameters ignores the rest, which are whatever the caller's stack holds."""
    k.give(k.invoke(function, a, b, c, d, e, f))


def _run_microtask(k: Routine, thread: Value, bound: Value, function: Value, argument: Value) -> None:
    k.invoke(function, argument)


def _bridge(name: str, callee: str, kind: str, parameters: int, is_gate: bool) -> str:
    """A gate is called by Windows and calls our code. Any other goes the other way."""
    own, other = (_CONVENTION, "") if is_gate else ("", _CONVENTION)
    listed = ", ".join(f"{kind} %a{index}" for index in range(parameters))
    signature = f"{other} {kind} @{callee}({listed})"
    declaration = f"declare hidden {signature}" if is_gate else f"declare {signature} nonlazybind"
    header = f"define {own} {kind} @{name}({listed}) nounwind noredzone"
    return f"{header} {{\n%result = call {signature}\nret {kind} %result\n}}\n{declaration}"


def gates(routines: Mapping[str, Callable[..., None]], target: Target) -> Source:
    """A function of each name, through which Windows' C can call that routine."""
    counts = {name: len(inspect.signature(body).parameters) - 1 for name, body in routines.items()}
    parts = (_bridge(name, symbol_of(body), "i64", counts[name], True) for name, body in routines.items())
    return source_named("gates", "\n".join(parts), target)


def _renamed() -> Sequence[tuple[str, str, str, int]]:
    """The imports that a DLL's function serves as it is: the two names, the type and the number of parameters."""
    maths = [
        (name + suffix, name + suffix, kind, 2 if name in ("pow", "fmod") else 1)
        for name in MATHS
        for suffix, kind in (("", "double"), ("f", "float"))
    ]
    return [
        *maths,
        *((name, name, "i64", 3) for name in ("memcpy", "memmove", "memset")),
        ("free", "_aligned_free", "i64", 1),
        ("close", "CloseHandle", "i64", 1),
        ("getpid", "GetCurrentProcessId", "i64", 0),
        ("sched_yield", "SwitchToThread", "i64", 0),
    ]


def sources(target: Target) -> list[Source]:
    routines = (
        *(allocate_pages, release_pages, aligned_alloc, calloc, open_to_read, pread, clock_gettime, time),
        *(sleep_on, wake_sleepers, _list_cores, count_cores, _begin_thread, start_thread, join_thread),
        *(_call, _run_microtask),
    )
    bridges = (_bridge(f"windows_{name}", IMPORTED + own, kind, count, False) for name, own, kind, count in _renamed())
    return [
        *(source_of(routine, target) for routine in routines),
        source_named("bridges", "\n".join(bridges), target),
        gates({"windows_enter": _call, "windows_thread": _begin_thread, "windows_microtask": _run_microtask}, target),
    ]
