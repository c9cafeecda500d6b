"""Times a saved model alone: it has no eager form to be checked against."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType

import stridewise as sw
from stridewise.cli.bench.contenders import OURS
from stridewise.cli.bench.results import CaseResult, Entry, spread
from stridewise.cli.bench.runner import time_calls
from stridewise.cli.saved.files import draw_inputs
from stridewise.cli.terminal import figures_table


def measure(
    name: str, path: str, batches: Sequence[int] | None, threads: int | None, rounds: int, seconds: float
) -> list[CaseResult]:
    """A case for each program and batch size. Its first call includes loading the file."""
    model, results = sw.load(path, threads), []
    sizes: Sequence[Any] = batches or model.batch_sizes or [None]
    for program in range(len(model.outputs[0].shapes) // len(model.batch_sizes or [None])):
        for batch in sizes:
            inputs = draw_inputs(model, program, batch)
            del model
            start = time.perf_counter()
            model = sw.load(path, threads)
            model(*inputs)
            entry = Entry(settings=model.target, first_call_s=time.perf_counter() - start)
            entry.rounds_ms = [1e3 * time_calls(functools.partial(model, *inputs), seconds) for _ in range(rounds)]
            shapes = [list(x.shape) for x in inputs]
            results.append(
                CaseResult(name, "inference", "as saved", "cpu", model.threads, shapes, entries={OURS: entry})
            )
    return results


def table(cases: Sequence[CaseResult]) -> RenderableType:
    result = figures_table("", "ms", "spread", "load and first call", "threads", "target")
    for case in cases:
        entry = case.entries[OURS]
        times = f"{entry.median_ms:.3f}", f"{spread(entry.rounds_ms):.0%}", f"{entry.first_call_s:.3f} s"
        result.add_row(case.label, *times, str(case.threads), entry.settings)
    return result
