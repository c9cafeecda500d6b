"""Times a file: an ONNX model beside the runtimes that read it too, and a saved model alone."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stridewise.bench.case import Case
from stridewise.bench.contenders import OURS
from stridewise.bench.results import CaseResult, Entry
from stridewise.bench.runners.onnx_runners import loaded
from stridewise.bench.session import TOLERANCES, Session
from stridewise.bench.timing import alternate, time_calls
from stridewise.explaining import draw_inputs, draw_shapes, draw_stream, open_sizes_of
from stridewise.saved.model import Model, Shape


class Workload(NamedTuple):
    """The input shapes of each call in turn: of one, or of a stream that was drawn from `ranges`."""

    calls: Sequence[Sequence[Shape]]
    ranges: Mapping[str, tuple[int, int]]


def workloads(
    model: Model,
    batches: Sequence[int | None] | None,
    sizes: Mapping[str, int],
    ranges: Mapping[str, tuple[int, int]],
    count: int,
) -> list[Workload]:
    """One for each batch size; and where no size is open, for each program."""
    batches, is_open = batches or model.batch_sizes or [None], bool(open_sizes_of(model))
    if ranges := {name: (low, high) for name, (low, high) in ranges.items() if is_open or low < high}:
        return [Workload(draw_stream(model, batch, sizes, ranges, count), ranges) for batch in batches]
    programs = range(1 if is_open else len(model.steps()))
    return [Workload([draw_shapes(model, program, batch, sizes)], {}) for program in programs for batch in batches]


def _precision(model: Model) -> Literal["highest", "high"]:
    steps = (step for program in model.steps() for piece in program for step in piece["steps"])
    return "high" if any("scaled_int16" in step["notes"] for step in steps) else "highest"


def _result(name: str, model: Model, work: Workload, **more: Any) -> CaseResult:
    stream = {"calls": len(work.calls), "ranges": {name: list(ends) for name, ends in work.ranges.items()}}
    shapes, more["stream"] = list(map(list, work.calls[0])), stream if work.ranges else None
    more["precision"] = _precision(model)
    return CaseResult(
        name, "inference", "as saved", "cpu", model.threads, shapes, open_sizes=open_sizes_of(model), **more
    )


def alone(name: str, model: Model, work: Workload, rounds: int, seconds: float) -> CaseResult:
    """There is no other form of the model to check it against."""
    calls = [draw_inputs(model, shapes) for shapes in work.calls]
    target, runner = loaded(model.path, calls, model.threads, _precision(model))
    (times,) = alternate([functools.partial(time_calls, runner.call, seconds)], rounds)
    entry = Entry(settings=target, first_call_s=runner.first_call, rounds_ms=[1e3 * t / len(work.calls) for t in times])
    return _result(name, model, work, entries={OURS: entry})


def beside_peers(session: Session, case: Case, model: Model, work: Workload) -> CaseResult:
    """`model` is our export of the case's ONNX file."""

    def feed(shapes: Sequence[Shape]) -> dict[str, np.ndarray]:
        drawn = zip((port.name for port in model.inputs), draw_inputs(model, shapes), strict=True)
        # A mask of zeros would hide every token, and with them any wrong answer.
        return {port: np.ones_like(x) if "mask" in port and x.dtype.kind != "f" else x for port, x in drawn}

    result, case = _result(case.spec.name, model, work), dataclasses.replace(case, precision=_precision(model))
    return session.measure_file(case, result, model.path, list(map(feed, work.calls)), _tolerance(model))


def _tolerance(model: Model) -> float:
    """By the narrowest type that is computed in. Runtimes round 8-bit steps differently, so there any error passes."""
    problems = " ".join(step["problem"] for piece in model.steps()[0] for step in piece["steps"])
    limits = {"int8[": math.inf, "bfloat16[": TOLERANCES["bfloat16"], "float16[": TOLERANCES["float16"]}
    return next((limit for dtype, limit in limits.items() if dtype in problems), TOLERANCES["float32"])
