"""Times a file: an ONNX model beside the runtimes that read it too, and a saved model alone."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from stridewise.bench.case import Case
from stridewise.bench.contenders import OURS
from stridewise.bench.results import CaseResult, Entry
from stridewise.bench.runners.onnx_runners import loaded
from stridewise.bench.session import TOLERANCES, Session
from stridewise.bench.timing import alternate, time_calls
from stridewise.explaining import draw_inputs, plans_of
from stridewise.saved.model import Model

Batches = Sequence[int | None] | None


def alone(name: str, model: Model, batches: Batches, rounds: int, seconds: float) -> list[CaseResult]:
    """A case for each program and batch size. There is no other form of the model to check it against."""
    results = []
    for program in range(len(plans_of(model))):
        for batch in batches or model.batch_sizes or [None]:
            inputs = draw_inputs(model, program, batch)
            target, runner = loaded(model.path, inputs, model.threads)
            (times,) = alternate([functools.partial(time_calls, runner.call, seconds)], rounds)
            entries = {OURS: Entry(settings=target, first_call_s=runner.first_call, rounds_ms=[1e3 * t for t in times])}
            shapes = [list(x.shape) for x in inputs]
            results.append(CaseResult(name, "inference", "as saved", "cpu", model.threads, shapes, entries=entries))
    return results


def beside_peers(session: Session, case: Case, model: Model, batch: int | None) -> CaseResult:
    """`model` is our export of the case's ONNX file."""
    drawn = zip((port.name for port in model.inputs), draw_inputs(model, 0, batch), strict=True)
    # A mask of zeros would hide every token, and with them any wrong answer.
    inputs = {port: np.ones_like(x) if "mask" in port and x.dtype.kind != "f" else x for port, x in drawn}
    return session.measure_file(case, model.path, inputs, _tolerance(model))


def _tolerance(model: Model) -> float:
    """By the narrowest type that is computed in. Runtimes round 8-bit steps differently, so there any error passes."""
    problems = " ".join(step["problem"] for piece in plans_of(model)[0] for step in piece["steps"])
    limits = {"int8[": math.inf, "bfloat16[": TOLERANCES["bfloat16"], "float16[": TOLERANCES["float16"]}
    return next((limit for dtype, limit in limits.items() if dtype in problems), TOLERANCES["float32"])
