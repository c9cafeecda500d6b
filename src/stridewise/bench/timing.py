"""The timing loop: contenders take turns, so that a shared machine's changes of speed fall on all alike."""

import ctypes
import functools
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

T = TypeVar("T")
Allocator = Literal["retaining", "system"]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIAL_ROUNDS = 3
_TRIAL_SECONDS = 0.05
_IDLE_WINDOW = 0.02  # seconds; longer than a scheduler tick, which is when other threads' CPU time is counted
_IDLE_TIMEOUT = 2.0


@dataclass(frozen=True)
class Runner:
    """One variant of a contender, after its first call."""

    call: Callable[[], object]  # returns when the work is done
    outputs: list[np.ndarray]
    first_call: float  # seconds, with compiling
    warm: bool | None = None  # whether a disk cache spared the first call all compiling; None if there is no such cache


def default_allocator() -> Allocator:
    return "retaining" if platform.libc_ver()[0] == "glibc" else "system"


def retain_freed_memory() -> None:
    """Stop glibc from handing freed memory back to the system, as jemalloc and tcmalloc would.

    By default whoever allocates its activations at each call, as eager and Inductor do, loses up to 40% to page faults.
    """
    if default_allocator() == "retaining":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)


def time_calls(call: Callable[[], object], seconds: float) -> float:
    """One turn: the median duration of the calls that fill `seconds`.

    The first of several is left out: it wakes the threads and refills the caches after another contender's turn.
    """
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:] or durations)


def alternate(turns: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """What each turn gave in each round. The order goes back and forth, so that a drift favours nobody."""
    results: list[list[T]] = [[] for _ in turns]
    for index in range(rounds):
        for turn, found in list(zip(turns, results, strict=True))[:: -1 if index % 2 else 1]:
            found.append(turn())
    return results


def race(calls: Sequence[Callable[[], object]], rounds: int = 7, seconds: float = 0.05) -> list[float]:
    """Each call's median seconds, after one to warm up. For calls that share this process's pool of threads."""
    retain_freed_memory()
    for call in calls:
        call()
    turns = [functools.partial(time_calls, call, seconds) for call in calls]
    return list(map(statistics.median, alternate(turns, rounds)))


def wait_until_idle() -> None:
    """Thread pools spin for a while after their last task, and would take the cores from the next contender."""
    deadline = time.monotonic() + _IDLE_TIMEOUT
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - before < _IDLE_WINDOW / 10:
            return


def quiet_turn(call: Callable[[], object], seconds: float) -> float:
    """A turn of one who has a pool of threads of its own."""
    duration = time_calls(call, seconds)
    wait_until_idle()
    return duration


def fastest(variants: Mapping[str, Runner]) -> str:
    if len(variants) == 1:
        return next(iter(variants))
    turns = [functools.partial(quiet_turn, runner.call, _TRIAL_SECONDS) for runner in variants.values()]
    best = map(min, alternate(turns, _TRIAL_ROUNDS))  # in so short a trial: noise only ever adds time
    return min(zip(best, variants, strict=True))[1]
