"""Linux's layer. Its C library serves POSIX's functions as they are."""

from stridewise.codegen.compiler import Source
from stridewise.codegen.routine import STACK_BYTES, Routine, source_of
from stridewise.codegen.target import Target
from stridewise.codegen.values import I64, Value
from stridewise.system.linux import SIBLINGS

_LARGEST_PAGE, _HUGE_PAGE = 64 << 10, 2 << 20
_READ_WRITE, _PRIVATE_ANONYMOUS, _MADV_HUGEPAGE = 3, 0x22, 14
_WAIT, _WAKE = 128, 129  # private futexes
_SIGSET_WORDS, _SIG_SETMASK = 16, 2
_ATTRIBUTE_WORDS = 8  # a pthread_attr_t has 56 or 64 bytes
_MASK_WORDS = 128  # 8,192 CPUs
_PATH_WORDS = 16
_O_CLOEXEC = 0x80000


def _above(size: Value, unit: int) -> Value:
    return (size + unit) & -unit


def allocate_pages(k: Routine, size: Value) -> None:
    """On huge pages memory is faulted in several times sooner, and spares the TLB."""
    size = _above(size, _LARGEST_PAGE)
    mapped = k.c_long("mmap", 0, size + _HUGE_PAGE, _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0)
    k.give(0, when=mapped.eq(-1))
    start = _above(mapped, _HUGE_PAGE)
    k.c_int("munmap", mapped, start - mapped)
    with k.when(start < mapped + _HUGE_PAGE):
        k.c_int("munmap", start + size, mapped + _HUGE_PAGE - start)
    k.c_int("madvise", start, size, _MADV_HUGEPAGE)
    k.give(start)


def release_pages(k: Routine, address: Value, size: Value) -> None:
    k.c_int("munmap", address, _above(size, _LARGEST_PAGE))


def _futex(k: Routine, address: Value, operation: int, value: Value) -> None:
    k.c_long("syscall", 202 if k.target.machine.is_x86 else 98, address, operation, value, 0)


def sleep_on(k: Routine, address: Value, value: Value) -> None:
    _futex(k, address, _WAIT, value)


def wake_sleepers(k: Routine, address: Value, count: Value) -> None:
    _futex(k, address, _WAKE, count)


def start_thread(k: Routine, function: Value, argument: Value, number: Value, handle: Value) -> None:
    """It blocks all signals, which are the program's own threads' to handle."""
    blocked, before, attributes = k.local(_SIGSET_WORDS), k.local(_SIGSET_WORDS), k.local(_ATTRIBUTE_WORDS)
    k.c_int("pthread_attr_init", attributes)
    k.c_int("pthread_attr_setstacksize", attributes, STACK_BYTES)
    k.c_int("sigfillset", blocked)
    k.c_int("pthread_sigmask", _SIG_SETMASK, blocked, before)
    error = k.c_int("pthread_create", handle, attributes, function, argument)
    k.c_int("pthread_sigmask", _SIG_SETMASK, before, 0)
    k.c_int("pthread_attr_destroy", attributes)
    k.give(error)


def join_thread(k: Routine, handle: Value) -> None:
    k.c_int("pthread_join", handle, 0)


def count_cores(k: Routine) -> None:
    """Those that the affinity mask has CPUs of, or the container's CPU quota if that is less."""
    mask, seen, count = k.local(_MASK_WORDS), k.local(_MASK_WORDS), k.var(0)
    pattern, path, core = k.text(SIBLINGS.encode()), k.local(_PATH_WORDS), k.local(1)
    k.c_long("memset", seen, 0, _MASK_WORDS * I64.size)
    with k.when(k.c_int("sched_getaffinity", 0, _MASK_WORDS * I64.size, mask).eq(0)), k.loop(_MASK_WORDS * 64) as cpu:
        with k.when((mask[cpu >> 6] >> (cpu & 63) & 1).ne(0)):
            core[0] = cpu
            k.c_int("snprintf", path, _PATH_WORDS * I64.size, pattern, cpu)
            file = k.c_long("fopen", path, k.text(b"re"))
            with k.when(file.ne(0)):
                k.c_int("fscanf", file, k.text(b"%ld"), core, 0)
                k.c_int("fclose", file)
            word, bit = core[0] >> 6 & _MASK_WORDS - 1, k.constant(1, I64) << (core[0] & 63)
            count.value += (seen[word] & bit).eq(0).to(I64)
            seen[word] |= bit
    quota = k.local(2)  # microseconds of work, in a period of so many
    quota[0], quota[1] = 0, 0
    for name, first in ((b"cpu.max", 0), (b"cpu/cpu.cfs_quota_us", 0), (b"cpu/cpu.cfs_period_us", 1)):
        file = k.c_long("fopen", k.text(b"/sys/fs/cgroup/" + name), k.text(b"re"))
        with k.when(file.ne(0)):
            k.c_int("fscanf", file, k.text(b"%ld" if first else b"%ld %ld"), quota + first, quota + 1)
            k.c_int("fclose", file)
    with k.when((quota[0] > 0) & (quota[1] > 0)):
        count.value = k.min(count.value, quota[0] // quota[1])
    k.give(k.max(count.value, 1))


def open_to_read(k: Routine, path: Value) -> None:
    k.give(k.c_int("open", path, _O_CLOEXEC))


def sources(target: Target) -> list[Source]:
    memory, threads = (allocate_pages, release_pages), (sleep_on, wake_sleepers, start_thread, join_thread)
    return [source_of(routine, target) for routine in (*memory, *threads, count_cores, open_to_read)]
