"""`explain`: how a model runs, step by step."""

import functools
import timeit
from collections.abc import Sequence
from typing import Any

import torch

from stridewise.codegen import Target, host_target
from stridewise.compat.capture import compile_options, uncompiled
from stridewise.compat.shadow import tree_leaves, tree_map_only
from stridewise.engines.cpu import peaks
from stridewise.engines.procedure import Launch
from stridewise.errors import ArgumentError
from stridewise.planning.policy import Policy
from stridewise.pytorch import api
from stridewise.pytorch.backend import policy_of
from stridewise.pytorch.reporting.recording import Recorder
from stridewise.pytorch.reporting.report import Report
from stridewise.runtime import run_launches
from stridewise.runtime.launches import address_of
from stridewise.runtime.memory import allocate_bytes


@functools.cache
def _peaks(target: Target, threads: int) -> tuple[float, float]:
    """GFLOP/s, and GB/s read from memory: the best of a few runs."""

    def seconds(launch: Launch) -> float:
        return min(timeit.repeat(lambda: run_launches([launch]), number=1, repeat=5))

    arithmetic, flops = peaks.arithmetic_probe(target, threads)
    data = allocate_bytes(peaks.MEMORY_BYTES, "cpu").zero_()
    return flops / seconds(arithmetic) / 1e9, data.nbytes / seconds(peaks.memory_probe(target, address_of(data))) / 1e9


def _leaves(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose `grad` a backward pass would fill."""
    pending = [output.grad_fn for output in outputs]
    seen: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [source for source, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _train(compiled: Any, arguments: tuple[Sequence[Any], dict[str, Any]], recorder: Recorder) -> None:
    """A forward pass, and a backward pass that leaves the gradients and the inputs' own graphs as they are."""
    steps = recorder.report.steps
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):  # a recorder sees one thread
        inputs, named = tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_() if x.grad_fn else x, arguments
        )
        with recorder.recording():
            result = compiled(*inputs, **named)
        forward = len(steps)
        outputs = [y for y in tree_leaves(result) if isinstance(y, torch.Tensor) and y.grad_fn]
        if not outputs:
            raise ArgumentError("explain: train=True, but no output depends on a tensor that requires a gradient")
        leaves, gradients = _leaves(outputs), list(map(torch.ones_like, outputs))
        with recorder.recording(backward=True):
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
    for number, step in enumerate(steps):
        step.stage = "forward" if number < forward else "backward"


def explain(model: Any, *inputs: Any, policy: Policy | None = None, train: bool = False, **named: Any) -> Report:
    """Call the model once, in the current grad mode, and report each step's operators, engine and time.

    Inputs go by position or by name. With `train`, gradients are on and a backward pass follows. A model that is
    compiled already keeps its own policy, unless another is given.
    """
    settings = compile_options(model)
    if policy is None:
        policy = policy_of(settings.get("options"), settings.get("mode"))
    compiled = api.compile(uncompiled(model), policy, dynamic=settings.get("dynamic"))
    recorder = Recorder(timed=True, strict=not policy.fallback)
    if train:
        _train(compiled, (inputs, named), recorder)
    else:
        with recorder.recording():
            compiled(*inputs, **named)
    report = recorder.report
    if (target := host_target()) and any(step.engine.startswith("cpu.") for step in report.steps):
        report.peak_gflops, report.peak_gbytes = _peaks(target, torch.get_num_threads())
    if any(not step.captured and step.stage != "backward" for step in report.steps):
        report.warnings.append("torch.compile did not capture all of the model; TORCH_LOGS=graph_breaks says why")
        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        is_ours = any(step.engine == "cpu.recurrent" for step in report.steps)
        if not is_ours and any(isinstance(part, torch.nn.RNNBase) for part in parts):
            report.warnings.append("an LSTM, GRU or RNN runs on ATen with gradients, dropout, autocast or packed input")
    return report
