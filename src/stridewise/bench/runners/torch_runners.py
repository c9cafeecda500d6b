"""The contenders that run inside PyTorch, and the reference that all are checked against."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import stridewise as sw
from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.models import int8
from stridewise.bench.models.images import top_five
from stridewise.bench.models.loading import Inputs, autocast, map_tensors, tensors_in, to_channels_last
from stridewise.bench.runners.onnx_runners import loaded
from stridewise.bench.runners.state import as_array, load_float, read_state
from stridewise.bench.timing import Runner
from stridewise.compat.stored_graphs import inductor_binary_count

_FORMAT_NAMES = {False: "contiguous", True: "channels last"}


def stridewise(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    from stridewise.codegen import compile_count

    _configure(case, threads)
    model, inputs = _load(case, files, case.spec.channels_last)
    policy = sw.Policy(tune=case.tune, fallback=case.fallback, float32_precision=case.precision)
    runner = _first_call(case, model, inputs, lambda: sw.compile(model, policy, dynamic=False), compile_count)
    return {_FORMAT_NAMES[case.spec.channels_last] + (", tuned" if case.tune else ""): runner}


def tuned(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    return stridewise(dataclasses.replace(case, tune=True), files, threads)


def saved(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    """Exported for this processor."""
    from stridewise.codegen import host_target

    _configure(case, threads)
    model, inputs = _load(case, files, channels_last=False)
    path, target = files.folder / "model.stridewise", host_target()
    with autocast(case.spec):
        policy = sw.Policy(tune=case.tune, float32_precision=case.precision)
        sw.export(model, inputs, path, targets=target and target.name, policy=policy)
    arrays = [as_array(x) if x.dtype is torch.bfloat16 else x.numpy() for x in tensors_in(inputs)]
    return {"sw.load" + (", tuned" if case.tune else ""): loaded(path, [arrays], threads)[1]}


def eager(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    _configure(case, threads, autotune_cudnn=True)

    def variant(channels_last: bool) -> Runner:
        model, inputs = _load(case, files, channels_last)
        return _first_call(case, model, inputs, lambda: model)

    return {_FORMAT_NAMES[channels_last]: variant(channels_last) for channels_last in _formats(files)}


def inductor(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    _configure(case, threads, autotune_cudnn=True)
    if case.spec.quantized:
        int8.x86_quantizer()
    channels_last = _formats(files)[-1]
    model, inputs = _load(case, files, channels_last)
    runner = _first_call(case, model, inputs, lambda: torch.compile(model, dynamic=False), inductor_binary_count)
    return {_FORMAT_NAMES[channels_last] + (", own masks" * case.dropout if case.train else ", frozen"): runner}


def reference(case: Case, files: CaseFiles) -> str:
    """Write the outputs that all are checked against, and return their dtype.

    Float32 gradients are too noisy to serve as a reference, so only training pays for float64.
    """
    name = "float64" if case.train or case.spec.dtype == "float64" else "float32"
    dtype = getattr(torch, name)
    case = dataclasses.replace(case, spec=dataclasses.replace(case.spec, dtype=case.spec.float_dtype, autocast=False))
    _configure(case, torch.get_num_threads())
    model, inputs = load_float(case, files)
    inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    np.savez(files.outputs("reference"), *_first_call(case, model.to(dtype), inputs, lambda: model).outputs)
    return name


def classify(files: CaseFiles, contender: str, variant: int) -> list[tuple[str, float]] | None:
    """The top five of a contender's first sample, or None if the model is no classifier."""
    logits = next(iter(np.load(files.outputs(contender, variant)).values()))
    return top_five(torch.from_numpy(logits[0])) if logits.ndim == 2 else None


def _configure(case: Case, threads: int, autotune_cudnn: bool = False) -> None:
    torch.compiler.reset()  # a worker serves many models, and Dynamo gives up on a function after eight compiles
    torch.set_num_threads(threads)
    if case.spec.device != "cpu":
        torch.backends.cudnn.benchmark = autotune_cudnn
        torch.backends.cudnn.allow_tf32 = False


def _formats(files: CaseFiles) -> list[bool]:
    return read_state(files)["formats"]


def _load(case: Case, files: CaseFiles, channels_last: bool) -> tuple[nn.Module, Inputs]:
    if case.spec.quantized:
        model, inputs = int8.read_quantized(files.source), map_tensors(torch.clone, read_state(files)["inputs"])
    else:
        model, inputs = load_float(case, files)
    return to_channels_last(model, inputs) if channels_last else (model, inputs)


def _first_call(
    case: Case,
    model: nn.Module,
    inputs: Inputs,
    build: Callable[[], Callable[..., Any]],
    compile_count: Callable[[], int] | None = None,
) -> Runner:
    compiled_before = compile_count() if compile_count else 0
    start = time.perf_counter()
    forward = _under_autocast(case, build()) if case.spec.autocast else build()
    step = _training_step(model, forward, inputs) if case.train else _inference_step(forward, inputs)

    def call() -> Any:
        result = step()
        if case.spec.device != "cpu":
            torch.cuda.synchronize(case.spec.device)
        return result

    torch.manual_seed(0)  # so that all drop out alike
    outputs = list(tensors_in(call()))
    seconds = time.perf_counter() - start
    if case.train:  # as one vector: a bias before a batch norm has a gradient of zero, and so no relative error
        outputs.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    arrays = [as_array(x) for x in outputs]
    return Runner(call, arrays, seconds, compile_count() == compiled_before if compile_count else None)


def _under_autocast(case: Case, forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        with autocast(case.spec):
            return forward(*inputs)

    return call


def _inference_step(forward: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    def step() -> Any:
        with torch.no_grad():
            return forward(*inputs)

    return step


def _training_step(model: nn.Module, forward: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    """Forward, then backward from fixed random gradients of the outputs."""
    parameters = list(model.parameters())
    gradients: list[Tensor] = []

    def step() -> Any:
        for parameter in parameters:
            parameter.grad = None
        # As after an optimizer's step: nobody may reuse weights that were packed for the step before.
        torch.autograd.graph.increment_version([p for p in parameters if p.requires_grad])
        result = forward(*inputs)
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        if not gradients:
            generator = torch.Generator().manual_seed(0)
            gradients.extend(torch.randn(x.shape, generator=generator).to(x) for x in outputs)
        torch.autograd.backward(outputs, gradients)
        return result

    return step
