"""Times nets from their ONNX files, beside our own export from PyTorch, ONNX Runtime and OpenVINO, at batch 1.

    python benchmarks/onnx_speed.py FOLDER [MODEL...] [--threads N] [--prepare]

Files are made in FOLDER once; `--prepare` stops there. Delete its .stridewise files after a change to stridewise.
The peers get the fastest of their settings, and of the files, as in `stridewise bench`.
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

import numpy as np

import stridewise as sw
from stridewise.cli.bench import onnx_runners
from stridewise.cli.bench.allocator import retain_freed_memory
from stridewise.cli.bench.case import Case, CaseFiles
from stridewise.cli.bench.onnx_tools import FUSED, TRACED, is_transformer
from stridewise.cli.bench.runner import fastest, time_calls, wait_until_idle
from stridewise.cli.bench.session import relative_error
from stridewise.cli.kept import Shelf
from stridewise.cli.spec import ModelSpec

MODELS = ("resnet50", "mobilenetv2_100", "convnext_tiny", "vit_small_patch16_224")
ROUNDS, SECONDS = 9, 0.2


def prepare(name, files, threads):
    import torch

    from stridewise.cli.models import load_model
    from stridewise.codegen import host_target

    torch.set_num_threads(threads)
    model, (x,) = load_model(ModelSpec(name))
    folder, target = files.folder, host_target().name
    if not files.inputs.exists():
        torch.onnx.export(model, (x,), folder / TRACED, input_names=["x"], opset_version=20, dynamo=False)
        if is_transformer(files):
            torch.onnx.export(model, (x,), folder / FUSED, input_names=["x"], opset_version=23, external_data=False)
        np.savez(files.inputs, x=x.numpy())
    sw.export(folder / TRACED, None, folder / "onnx.stridewise", targets=target)
    sw.export(model, (x,), folder / "torch.stridewise", targets=target)


def measure(name, files, threads):
    case = Case(ModelSpec(name))
    variants = {
        f"from {source}": onnx_runners.loaded(
            case, dataclasses.replace(files, source=files.folder / f"{source}.stridewise"), threads
        )
        for source in ("onnx", "torch")
    }
    variants |= {peer: getattr(onnx_runners, peer)(case, files, threads) for peer in ("onnxruntime", "openvino")}
    runners = {who: options[fastest(options)] for who, options in variants.items()}
    assert all(relative_error(r.outputs, runners["onnxruntime"].outputs) < 1e-4 for r in runners.values())
    rounds = {who: [] for who in runners}
    for _ in range(ROUNDS):
        for who, runner in runners.items():
            wait_until_idle()
            rounds[who].append(time_calls(runner.call, SECONDS))
    return {who: 1e3 * statistics.median(times) for who, times in rounds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prepare", action="store_true")
    arguments = parser.parse_args()
    onnx_runners.silence_telemetry()
    retain_freed_memory()
    speedups = []
    for name in arguments.models:
        (folder := arguments.folder / name).mkdir(parents=True, exist_ok=True)
        files = CaseFiles(folder, Shelf(folder, ""), folder)
        if not (folder / "torch.stridewise").exists():
            prepare(name, files, arguments.threads)
        if not arguments.prepare:
            ms = measure(name, files, arguments.threads)
            speedups.append(min(ms["onnxruntime"], ms["openvino"]) / ms["from onnx"])
            times = ", ".join(f"{who} {time:.2f} ms" for who, time in ms.items())
            extra = ms["from onnx"] / ms["from torch"] - 1
            print(f"{name}: {times}; {extra:+.1%} beside torch's, {speedups[-1]:.2f}x the faster peer", flush=True)
    if speedups:
        print(f"geometric mean: {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
