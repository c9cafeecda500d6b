"""What changing shapes cost: each model runs once on each of many shapes, from an empty cache, with fallback=False.

    python benchmarks/shapes.py [resnet18|conv1d] [--dynamic]

The time that torch.compile spends capturing is left out; all planning and code generation is counted.
Exits with 1 if a model takes more than eager's time plus 3 s.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time

import torch
from memory import resident_mib
from torch import nn
from torch._dynamo.callback import callback_handler

import stridewise as sw

ALLOWANCE = 3.0  # seconds


def resnet18(rng: random.Random) -> tuple[nn.Module, list[tuple[int, ...]]]:
    import timm

    shapes: dict[tuple[int, ...], None] = {}
    while len(shapes) < 100:
        shapes[rng.randint(1, 8), 3, rng.randint(64, 256), rng.randint(64, 256)] = None
    return timm.create_model("resnet18"), list(shapes)


def conv1d(rng: random.Random) -> tuple[nn.Module, list[tuple[int, ...]]]:
    layers: list[nn.Module] = []
    for inputs, outputs, taps, stride, dilation in [
        (80, 128, 5, 1, 1), (128, 128, 3, 2, 1), (128, 128, 3, 1, 2), (128, 256, 3, 1, 4), (256, 256, 3, 1, 8),
    ]:  # fmt: skip
        padding = dilation * (taps // 2)
        layers += [nn.Conv1d(inputs, outputs, taps, stride, padding, dilation), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(256, 32, 1)), [(1, 80, n) for n in rng.sample(range(50, 2000), 200)]


MODELS = {"resnet18": resnet18, "conv1d": conv1d}


class CaptureClock:
    """Times Dynamo's work on each frame. The backend plans nothing until the graph is called, which is after that."""

    def __init__(self) -> None:
        self.seconds, self.count, self._started = 0.0, 0, 0.0
        callback_handler.register_start_callback(self._start)
        callback_handler.register_end_callback(self._end)

    def _start(self, *_: object) -> None:
        self._started = time.perf_counter()

    def _end(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started
        self.count += 1


def timed(function, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    started = time.perf_counter()
    return function(x), time.perf_counter() - started


@torch.no_grad()
def measure(name: str, dynamic: bool | None) -> bool:
    torch.manual_seed(0)
    model, shapes = MODELS[name](random.Random(0))
    compiled, clock = sw.compile(model.eval(), sw.Policy(fallback=False), dynamic=dynamic), CaptureClock()
    ours, results, memory = 0.0, [], []
    for count, shape in enumerate(shapes, 1):
        result, seconds = timed(compiled, torch.randn(shape, generator=torch.Generator().manual_seed(count)))
        ours += seconds
        results.append(result.flatten()[:256].clone())
        if count % (len(shapes) // 5) == 0:
            memory.append(resident_mib())
    ours -= clock.seconds
    # Eager goes second, so that what oneDNN keeps for each shape is not in the memory figures.
    eager, error = 0.0, 0.0
    for count, (shape, result) in enumerate(zip(shapes, results, strict=True), 1):
        expected, seconds = timed(model, torch.randn(shape, generator=torch.Generator().manual_seed(count)))
        eager += seconds
        expected = expected.flatten()[:256]
        error = max(error, float((result - expected).norm() / expected.norm()))
    passed = ours <= eager + ALLOWANCE and error <= 1e-4
    print(f"{name}, {len(shapes)} shapes, {torch.get_num_threads()} threads: {'met' if passed else 'MISSED'}")
    print(f"  eager {eager:.2f} s, stridewise {ours:.2f} s ({ours - eager:+.2f} s); largest relative error {error:.1e}")
    print(f"  not counted: {clock.count} captures, {clock.seconds:.1f} s")
    print(f"  resident MiB after each fifth of the shapes: {', '.join(f'{mib:.0f}' for mib in memory)}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=MODELS, help="by default each, in a process of its own")
    parser.add_argument("--dynamic", action="store_const", const=True, help="in place of automatic dynamic shapes")
    options = parser.parse_args()
    if options.model is None:
        return max(subprocess.run([sys.executable, *sys.argv, name], check=False).returncode for name in MODELS)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STRIDEWISE_CACHE_DIR"] = folder
        return 0 if measure(options.model, options.dynamic) else 1


if __name__ == "__main__":
    sys.exit(main())
