"""The steps of a saved model, timed."""

import json
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.cli.saved.files import draw_inputs
from stridewise.errors import ArgumentError
from stridewise.pytorch.reporting.report import Report, StepReport
from stridewise.saved.format import SavedFile

_RUNS = 7


def plans_of(path: str) -> dict[str, list[list[dict[str, Any]]]]:
    """By target, program and batch size."""
    with SavedFile(path) as file:
        return json.loads(file.part("steps"))


def report_on(path: str, program: int, batch: int | None, threads: int | None) -> Report:
    model = sw.load(path, threads)
    programs, sizes = plans_of(path)[model.target], model.batch_sizes
    if program >= len(programs):
        raise ArgumentError(f"--program {program}: {path} has {len(programs)}, numbered from 0")
    if batch and sizes and batch not in sizes:
        raise ArgumentError(f"--batch {batch}: {path} has plans for batches of {', '.join(map(str, sizes))}")
    plan = programs[program][sizes.index(batch) if batch and sizes else 0]
    inputs, counts = draw_inputs(model, program, batch), [step.pop("launches") for step in plan["steps"]]
    model(*inputs)
    runs = np.array([model.launch_seconds(inputs, sum(counts)) for _ in range(_RUNS)])
    spent = [part.sum(axis=1) for part in np.split(runs, np.cumsum(counts), axis=1)]
    steps = [
        StepReport(**step, milliseconds=1e3 * float(np.median(seconds)))
        for step, seconds in zip(plan["steps"], spent, strict=False)
    ]
    return Report(steps, regions=1, arena_bytes=plan["arena"])
