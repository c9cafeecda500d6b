"""`float32_precision="high"` against our own float32, by default for inference at batch 1.

    python benchmarks/precision/speed.py [MODEL ...] [--target avx2] [--rounds 15] [--train --batch 8]

Models are compiled; with `--target` they are exported for it, so that one processor can run another's machine code.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import stridewise as sw
from stridewise.bench.models.loading import load_model, tensors_in
from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.timing import race, retain_freed_memory
from stridewise.codegen import host_target

MODELS = ["vit_small_patch16_224", "convnext_tiny", "sentence-transformers/all-MiniLM-L6-v2"]


def step(model: torch.nn.Module, inputs: tuple) -> None:
    y = next(tensors_in(model(*inputs)))
    if y.requires_grad:
        model.zero_grad()
        y.square().mean().backward()


def prepared(model: torch.nn.Module, inputs: tuple, precision: str, target: str | None) -> Callable[[], object]:
    policy = sw.Policy(float32_precision=precision)
    if target is None:
        call = functools.partial(step, sw.compile(model, policy, dynamic=False), inputs)
    else:
        with tempfile.TemporaryDirectory() as folder:
            sw.export(model, inputs, path := Path(folder, "net.stridewise"), targets=target, policy=policy)
            call = functools.partial(sw.load(path, torch.get_num_threads()), *(x.numpy() for x in inputs))
    call()
    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--target")
    parser.add_argument("--train", action="store_true", help="a compiled forward and backward pass")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options, ratios = parser.parse_args(), []
    retain_freed_memory()
    torch.set_grad_enabled(options.train)
    print(f"{options.target or host_target().name}, {torch.get_num_threads()} threads\n")
    print('| Model | "highest", ms | "high", ms | Speed-up |\n|---|--:|--:|--:|')
    for name in options.models:
        torch.compiler.reset()
        model, inputs = load_model(ModelSpec(name, options.batch))
        model.train(options.train)
        calls = [prepared(model, inputs, precision, options.target) for precision in ("highest", "high")]
        highest, high = race(calls, options.rounds, seconds=0.15)
        ratios.append(highest / high)
        print(f"| {name} | {1e3 * highest:.1f} | {1e3 * high:.1f} | {ratios[-1]:.2f} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
