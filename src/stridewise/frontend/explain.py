"""`explain`: how a model runs, step by step."""

import functools
import timeit
from typing import Any

import torch

from stridewise.codegen import Target, host_target
from stridewise.compat.capture import compile_options, uncompiled
from stridewise.engines.cpu import peaks
from stridewise.engines.procedure import Launch
from stridewise.frontend import api
from stridewise.frontend.backend import policy_of
from stridewise.frontend.reporting.recording import Recorder
from stridewise.frontend.reporting.report import Report
from stridewise.planning.policy import Policy
from stridewise.runtime import run_launches
from stridewise.runtime.link import address_of
from stridewise.runtime.memory import allocate_bytes


@functools.cache
def _peaks(target: Target, threads: int) -> tuple[float, float]:
    """GFLOP/s, and GB/s read from memory: the best of a few runs."""

    def seconds(launch: Launch) -> float:
        return min(timeit.repeat(lambda: run_launches([launch]), number=1, repeat=5))

    arithmetic, flops = peaks.arithmetic_probe(target, threads)
    data = allocate_bytes(peaks.MEMORY_BYTES, "cpu").zero_()
    return flops / seconds(arithmetic) / 1e9, data.nbytes / seconds(peaks.memory_probe(target, address_of(data))) / 1e9


def explain(model: Any, *inputs: Any, policy: Policy | None = None) -> Report:
    """Call the model once, in the current grad mode, and report each step's operators, engine and time.

    A model that is compiled already keeps its own policy, unless another is given.
    """
    if policy is None:
        settings = compile_options(model)
        policy = policy_of(settings.get("options"), settings.get("mode"))
    compiled = api.compile(uncompiled(model), policy)
    recorder = Recorder(timed=True, strict=not policy.fallback)
    with recorder.recording():
        compiled(*inputs)
    report = recorder.report
    if (target := host_target()) and any(step.engine.startswith("cpu.") for step in report.steps):
        report.peak_gflops, report.peak_gbytes = _peaks(target, torch.get_num_threads())
    if any(not step.captured for step in report.steps):
        report.warnings.append("torch.compile did not capture all of the model; TORCH_LOGS=graph_breaks says why")
    return report
