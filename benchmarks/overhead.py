"""What a warm call costs beside its kernels.

python benchmarks/overhead.py [MODEL ...] [--weights live|checked|frozen] [--train]

A call's time outside the native calls that run its kernels is set against a backend that does nothing, which is
Dynamo's guards and its fetching of arguments. Both are timed after our kernels, with equally cold caches.
"""

import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

import stridewise as sw
from stridewise.cli import options
from stridewise.cli.models import ModelSpec, load_model
from stridewise.native.image import Bound
from stridewise.runtime.openmp import OpenMP

MOST_MS = 0.3
in_kernels = [0.0]  # seconds so far


class TimedPool(OpenMP):
    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        started = time.perf_counter()
        super().run_on_threads(function, argument, threads)
        in_kernels[0] += time.perf_counter() - started


def time_all_images() -> None:
    """Images are bound to a pool that times them. The check of the weights is no image, and counts as overhead."""
    bind = Bound.__init__
    Bound.__init__ = lambda self, image, code, _, *rest: bind(self, image, code, TimedPool(), *rest)


def split(call: Callable[[], Any]) -> tuple[float, float]:
    """Milliseconds in kernels, and beside them."""
    before, started = in_kernels[0], time.perf_counter()
    call()
    spent, kernels = time.perf_counter() - started, in_kernels[0] - before
    return 1e3 * kernels, 1e3 * (spent - kernels)


def medians(calls: list[Callable[[], Any]], seconds: float) -> list[list[float]]:
    for call in calls * 3:
        call()
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append([split(call) for call in calls])
    return [[statistics.median(part) for part in zip(*each, strict=True)] for each in zip(*rounds, strict=True)]


@torch.no_grad()
def inference(name: str, weights: str, seconds: float) -> bool:
    model, inputs = load_model(ModelSpec(name, 1))
    fast, result = sw.compile(model, sw.Policy(weights=weights)), model(*inputs)
    idle = torch.compile(model, backend=lambda *_: lambda *_: (result,))
    # The first call of ours is not counted: it finds the model's Python objects in cache.
    ours, nothing = (lambda: fast(*inputs)), (lambda: idle(*inputs))
    _, (kernels, beside), (_, dynamo) = medians([ours, ours, nothing], seconds)
    print(f"{name}: kernels {kernels:.2f} ms, a backend that does nothing {dynamo:.3f}, ours {beside - dynamo:.3f}")
    return beside - dynamo <= MOST_MS


def training(name: str, seconds: float) -> None:
    model, inputs = load_model(ModelSpec(name, 8))
    fast, losses = sw.compile(model.train()), []

    def backward() -> None:
        losses.pop().backward()
        model.zero_grad()

    parts = medians([lambda: losses.append(fast(*inputs).sum()), backward], seconds)
    for part, (kernels, beside) in zip(("forward", "backward"), parts, strict=True):
        print(f"{name}, {part} at batch 8: kernels {kernels:.1f} ms, beside them {beside:.2f}")


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=options.MODEL_HELP)] = None,
    weights: str = "live",
    train: bool = False,
    seconds: float = 3,
) -> None:
    """Without MODEL it takes MobileNetV2, and fails if a call costs more than 0.3 ms of ours."""
    time_all_images()
    for name in names or ["mobilenetv2_100"]:
        torch.compiler.reset()
        if train:
            training(name, seconds)
        elif not inference(name, weights, seconds) and not names:
            raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
