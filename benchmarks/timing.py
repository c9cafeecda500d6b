"""How the benchmarks measure time and memory."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stridewise.cli.bench.allocator import retain_freed_memory


def median_seconds(functions: Sequence[Callable[[], object]], budget: float, least_rounds: int = 5) -> list[float]:
    """Each function's median time, after one call to warm up. All the rounds take about `budget` seconds.

    The functions take turns in many short rounds, so that a shared machine's changes of speed disturb little.
    """
    retain_freed_memory()
    for function in functions:
        function()
    times: list[list[float]] = [[] for _ in functions]
    deadline = time.perf_counter() + budget
    while len(times[0]) < least_rounds or time.perf_counter() < deadline:
        for function, spent in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            spent.append(time.perf_counter() - started)
    return [statistics.median(spent) for spent in times]


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
