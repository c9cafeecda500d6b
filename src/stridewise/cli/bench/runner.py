"""A model that is ready to be timed, and the timing loop."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from stridewise.cli.bench.allocator import retain_freed_memory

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


def time_calls(call: Callable[[], object], seconds: float) -> float:
    """The median duration of the calls that fill `seconds`.

    The first of several is left out: it wakes the threads and refills the caches after another contender's turn.
    """
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:] or durations)


def alternate(calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float) -> dict[str, list[float]]:
    """The duration of each call in each of several alternating rounds in this process."""
    retain_freed_memory()
    timings = [{name: time_calls(call, seconds) for name, call in calls.items()} for _ in range(rounds)]
    return {name: [timing[name] for timing in timings] for name in calls}


def wait_until_idle() -> None:
    """Thread pools spin for a while after their last task, and would take the cores from the next contender."""
    deadline = time.monotonic() + _IDLE_TIMEOUT
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - before < _IDLE_WINDOW / 10:
            return


def fastest(variants: Mapping[str, Runner]) -> str:
    if len(variants) == 1:
        return next(iter(variants))
    timings: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(_TRIAL_ROUNDS):
        for name, runner in variants.items():
            wait_until_idle()  # each variant may have a pool of its own
            timings[name].append(time_calls(runner.call, _TRIAL_SECONDS))
    return min(timings, key=lambda name: min(timings[name]))  # in so short a trial: noise only ever adds time
