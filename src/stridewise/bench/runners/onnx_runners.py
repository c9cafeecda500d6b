"""The contenders that read the exported ONNX file. They run without torch in their process."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.bench.case import Case, CaseFiles
from stridewise.bench.runners import onnx_tools
from stridewise.bench.timing import Runner
from stridewise.explaining import is_onnx


def silence_telemetry() -> None:
    """The peers' tools report to their makers by default, from the moment of import. Call this first."""
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # OpenVINO has no such switch. It reports through its converter, which it imports if it can and does without if not.
    modules: dict[str, ModuleType | None] = sys.modules  # type: ignore[assignment]
    for name in ("openvino.tools.ovc", "openvino_telemetry"):
        modules.setdefault(name, None)


def _those_that_work(attempts: Sequence[Callable[[], tuple[str, Runner]]]) -> dict[str, Runner]:
    """A peer's tools fail on some models, and that should not cost it the variants that work."""
    variants, failures = [], []
    for attempt in attempts:
        try:
            variants.append(attempt())
        except Exception as error:
            traceback.print_exc()
            failures.append(error)
    if not variants:
        raise failures[0]
    return dict(variants)


def onnxruntime(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    transformer = onnx_tools.is_transformer(files)
    recipes: dict[str, Callable[[Path], Path]]
    if case.spec.quantized:
        forms = ("QDQ", "QOperator", "dynamic") if transformer else ("QDQ", "QOperator")
        recipes = {f"u8s8, {form}": partial(onnx_tools.quantized_for_ort, files, form=form) for form in forms}
    else:
        recipes = {"all optimisations": lambda export: export}
        if transformer:
            recipes["transformer optimiser"] = partial(onnx_tools.optimized_for_ort, files)

    def variant(name: str, label: str, export: Path) -> tuple[str, Runner]:
        return name + label, _ort_runner(recipes[name](export), files, threads)

    exports = onnx_tools.exports(files).items()
    return _those_that_work([partial(variant, name, *export) for export in exports for name in recipes])


def reference(files: CaseFiles) -> None:
    """For an ONNX file, write the outputs that all are checked against: ONNX Runtime's, with each node as it stands."""
    np.savez(files.outputs("reference"), *_ort_runner(files.source, files, 1, "ORT_DISABLE_ALL").outputs)


def _feeds(files: CaseFiles) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(files.inputs_of(call))) for call in range(files.calls)]


def _runner(run: Callable[[Any], Iterable[np.ndarray]], feeds: Sequence[Any], start: float) -> Runner:
    """Its call runs each feed in turn."""

    def call() -> None:
        for feed in feeds:
            run(feed)

    outputs = [y.copy() for y in run(feeds[0])]
    first_call = time.perf_counter() - start
    return Runner(call, outputs + [y.copy() for feed in feeds[1:] for y in run(feed)], first_call)


def loaded(
    path: str | Path, calls: Sequence[Iterable[np.ndarray]], threads: int | None, precision: str = "highest"
) -> tuple[str, Runner]:
    """A saved or ONNX model's target, and its runner. The first call includes loading the file."""
    policy = sw.Policy(float32_precision="high") if precision == "high" and is_onnx(os.fspath(path)) else None
    start = time.perf_counter()
    model = sw.load(path, threads, policy)

    def run(arrays: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        result = model(*arrays)
        return result if isinstance(result, tuple) else [result]

    return model.target, _runner(run, calls, start)


def exported(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    """Our own export of an ONNX file."""
    target, runner = loaded(files.source, [list(feed.values()) for feed in _feeds(files)], threads, case.precision)
    return {f"sw.load, {target}" + ", tuned" * case.tune: runner}


def _ort_runner(path: Path, files: CaseFiles, threads: int, level: str = "ORT_ENABLE_ALL") -> Runner:
    import onnxruntime as ort

    settings = ort.SessionOptions()
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    settings.intra_op_num_threads = threads
    settings.inter_op_num_threads = 1
    given, start = _feeds(files), time.perf_counter()
    session = ort.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
    feeds = [{port.name: arrays[port.name] for port in session.get_inputs()} for arrays in given]
    return _runner(partial(session.run, None), feeds, start)


def openvino(case: Case, files: CaseFiles, threads: int) -> dict[str, Runner]:
    import openvino as ov

    core = ov.Core()
    hints = ["bf16" if case.spec.dtype == "bfloat16" else "f32"]
    if case.spec.quantized and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        hints.append("bf16")  # for the layers that stay in float
    given = _feeds(files)

    def variant(hint: str, label: str, export: Path) -> tuple[str, Runner]:
        path = onnx_tools.quantized_for_openvino(files, export) if case.spec.quantized else export
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
        start = time.perf_counter()
        compiled = core.compile_model(str(path), "CPU", settings)
        request = compiled.create_infer_request()
        names = {name for port in compiled.inputs for name in port.get_names()}
        feeds = [{name: x for name, x in arrays.items() if name in names} for arrays in given]
        runner = _runner(lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).values(), feeds, start)
        used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()  # f32 on a CPU without bfloat16
        return f"latency hint, {'NNCF int8 and ' * case.spec.quantized}{used}{label}", runner

    exports = onnx_tools.exports(files).items()
    return _those_that_work([partial(variant, hint, *export) for export in exports for hint in hints])
