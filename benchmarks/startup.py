"""What does the first call cost, and how much memory does a call need?

    python benchmarks/startup.py [MODEL...] [--batch N] [--no-inductor]

Each first call is timed in a new process, after torch and the model have loaded and before stridewise's backend has:

    cold      stridewise with an empty cache; should take at most half of Inductor's
    inductor  frozen Inductor with an empty cache
    warm      stridewise again; should take at most capture plus 1.5 s, and compile nothing with LLVM
    capture   Dynamo and AOTAutograd alone (backend="aot_eager")

Activation memory is the peak of the tensors that a later call allocates, plus our arena; it should not exceed eager's.

    python benchmarks/startup.py --saved FOLDER [MODEL...]

times a saved model, with every target of this architecture in it, from the start of a new process to its first answer.
It should be sooner than ONNX Runtime at any of its settings, with no more peak memory, and the file should take at most
110% of its weights. The files are made in FOLDER unless they are there already, and are read from the page cache.
"""

import compileall
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from memory import tensor_bytes
from zoo import HEADLINE

import stridewise as sw
from stridewise.bench.models.loading import ModelSpec, load_model, to_channels_last
from stridewise.bench.runners.onnx_runners import silence_telemetry
from stridewise.bench.timing import alternate
from stridewise.saved.format import SavedFile

WARM_ALLOWANCE = 1.5  # seconds over capture
STARTS = 7  # of each way to run a file; the median counts
FIRST_ANSWER = """
import numpy as np
x = np.load("input.npy")
{}
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), flush=True)
"""
ONNX_RUNTIME = """
import onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.{1}
ort.InferenceSession("{0}", options, providers=["CPUExecutionProvider"]).run(None, {{"x": x}})
"""
WAYS = {
    "Python and NumPy alone": "",
    "stridewise": "import stridewise as sw; sw.load('net.stridewise')(x)",
    "ONNX Runtime": ONNX_RUNTIME.format("net.onnx", "ORT_ENABLE_ALL"),
    "ONNX Runtime, not optimising": ONNX_RUNTIME.format("net.onnx", "ORT_DISABLE_ALL"),
    "ONNX Runtime, optimised ahead": ONNX_RUNTIME.format("optimised.onnx", "ORT_DISABLE_ALL"),
    "the same, with mapped weights": ONNX_RUNTIME.format("mapped.onnx", "ORT_DISABLE_ALL"),
}


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
    batch: int | None = None,
    inductor: Annotated[bool, typer.Option(help="Time Inductor's cold compile, which is most of the run.")] = True,
    repeats: Annotated[int, typer.Option(min=1, help="Of the warm call and of capture; the fastest counts.")] = 2,
    saved: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Start saved models, which are kept here.")
    ] = None,
) -> None:
    compileall.compile_dir(Path(sw.__file__).parent, quiet=1)  # as pip does, but for an editable install
    if saved:
        verdicts = [start_saved(ModelSpec(name, batch), saved / f"{name}-{batch or 1}") for name in names or HEADLINE]
        raise typer.Exit(not all(verdicts))
    print("model               cold s  inductor s  warm s  capture s  LLVM cold/warm  our MB  eager MB  verdict")
    failed = False
    for name in names or HEADLINE:
        spec = ModelSpec(name, batch)
        with tempfile.TemporaryDirectory() as caches:
            cold = in_new_process(caches, first_call, spec, "stridewise")
            runs = [in_new_process(caches, first_call, spec, way) for way in ("stridewise", "aot_eager") * repeats]
            warm, capture = min(runs[::2]), min(runs[1::2])
            rival = in_new_process(caches, first_call, spec, "inductor")[0] if inductor else float("nan")
            ours, eager = in_new_process(caches, activation_bytes, spec)
        missed = {
            "cold": cold[0] > rival / 2,
            "warm": warm[0] > capture[0] + WARM_ALLOWANCE or warm[1] > 0,
            "memory": ours > eager,
        }
        failed |= any(missed.values())
        verdict = ", ".join(f"{target} MISSED" for target, miss in missed.items() if miss) or "ok"
        print(
            f"{name:<18} {cold[0]:7.1f} {rival:11.1f} {warm[0]:7.1f} {capture[0]:10.1f} {cold[1]:>11} / {warm[1]}"
            f" {ours / 1e6:7.1f} {eager / 1e6:9.1f}  {verdict}",
            flush=True,
        )
    raise typer.Exit(failed)


def write_files(spec: ModelSpec, folder: Path) -> None:
    import onnxruntime as ort

    folder.mkdir(parents=True, exist_ok=True)
    model, (x,) = load_model(spec)
    sw.export(model, (x,), folder / "net.stridewise")
    torch.onnx.export(model, (x,), folder / "net.onnx", input_names=["x"], opset_version=20, dynamo=False)
    for name in ("optimised", "mapped"):
        settings = ort.SessionOptions()
        settings.optimized_model_filepath, settings.log_severity_level = str(folder / f"{name}.onnx"), 3
        if name == "mapped":
            settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "mapped.data")
        ort.InferenceSession(folder / "net.onnx", settings, providers=["CPUExecutionProvider"])
    np.save(folder / "input.npy", x.numpy())


def first_answer(code: str, folder: Path) -> tuple[float, float]:
    """Seconds from the start of a process, and its peak MB."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", FIRST_ANSWER.format(code)], cwd=folder, stdout=subprocess.PIPE
    ) as child:
        peak = int(child.stdout.readline())
        return time.perf_counter() - start, peak * 1024 / 1e6


def start_saved(spec: ModelSpec, folder: Path) -> bool:
    silence_telemetry()
    if not (folder / "input.npy").exists():
        write_files(spec, folder)
    rounds = alternate([functools.partial(first_answer, code, folder) for code in WAYS.values()], STARTS)
    found = dict(zip(WAYS, np.median(rounds, axis=1), strict=True))
    with SavedFile(str(folder / "net.stridewise")) as file:
        spans = [tensor["data_offsets"] for name, tensor in file.tensors.items() if name.startswith("weight.")]
        share = file.size / sum(end - start for start, end in spans)
        print(f"{spec.name}: {file.size / 1e6:.1f} MB, {share:.1%} of its weights")
    for way, (seconds, peak) in found.items():
        print(f"  {way:<30} {seconds:6.3f} s {peak:6.0f} MB")
    _, ours, *peers = found.values()
    return share <= 1.1 and all(ours[0] < peer[0] and ours[1] <= peer[1] for peer in peers)


def in_new_process(caches: str, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["STRIDEWISE_CACHE_DIR"] = os.path.join(caches, "stridewise")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches, "inductor")
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int("inductor" in arguments))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@torch.no_grad()
def first_call(spec: ModelSpec, backend: str) -> tuple[float, int]:
    """Seconds until the first result, and how many kernels LLVM compiled."""
    model, inputs = load_model(spec)
    start = time.perf_counter()
    torch.compile(model, backend=backend)(*inputs)
    seconds = time.perf_counter() - start

    from stridewise.codegen import compile_count

    return seconds, compile_count()


@torch.no_grad()
def activation_bytes(spec: ModelSpec) -> tuple[int, int]:
    """Ours, and the smaller of eager's two formats."""
    model, inputs = load_model(spec)
    arena = sw.explain(model, *inputs).arena_bytes
    ours = arena + peak_bytes(sw.compile(model), inputs)
    return ours, min(peak_bytes(model, inputs), peak_bytes(*to_channels_last(model, inputs)))


def peak_bytes(model: Callable[..., Any], inputs: tuple[Any, ...]) -> int:
    model(*inputs)
    return tensor_bytes(lambda: model(*inputs))


if __name__ == "__main__":
    typer.run(main)
