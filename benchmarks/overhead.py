"""What a warm call costs beside its kernels.

python benchmarks/overhead.py [MODEL ...] [--weights live|checked|frozen] [--train]

It is a call's time outside the native calls that run its kernels, directly and through Dynamo's guards. Both are timed
after our kernels, with equally cold caches. With `checked` the weights are read, as on a system that tracks no writes.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

import stridewise as sw
from stridewise.bench.models.loading import ModelSpec, load_model
from stridewise.bench.timing import alternate, time_calls
from stridewise.native.image import Bound
from stridewise.runtime.openmp import OpenMP

in_kernels = [0.0]  # seconds so far


class TimedPool(OpenMP):
    def run_on_threads(self, function: int, argument: int, threads: int) -> None:
        started = time.perf_counter()
        super().run_on_threads(function, argument, threads)
        in_kernels[0] += time.perf_counter() - started


def time_all_images() -> None:
    """Images are bound to a pool that times them. The check of the weights is no image, and counts as overhead."""
    bind = Bound.__init__
    Bound.__init__ = lambda self, image, code, _, *rest, **named: bind(self, image, code, TimedPool(), *rest, **named)


def split(before: Callable[[], Any], call: Callable[[], Any]) -> tuple[float, float]:
    """The call's milliseconds in kernels, and beside them."""
    before()
    in_kernels[0] = 0.0
    spent = time_calls(call, 0)
    return 1e3 * in_kernels[0], 1e3 * (spent - in_kernels[0])


def medians(pairs: list[tuple[Callable[[], Any], Callable[[], Any]]], rounds: int) -> list[list[float]]:
    turns = alternate([functools.partial(split, *pair) for pair in pairs], 3 + rounds)
    return [[statistics.median(part) for part in zip(*each[3:], strict=True)] for each in turns]


@torch.no_grad()
def inference(name: str, weights: str, rounds: int) -> None:
    model, inputs = load_model(ModelSpec(name, 1))
    fast = sw.compile(model, sw.Policy(weights=weights))
    marked = inputs[0].clone()
    marked.note = "an argument with attributes goes through Dynamo"
    direct, guarded = (lambda: fast(*inputs)), (lambda: fast(marked, *inputs[1:]))
    (kernels, beside), (_, with_guards) = medians([(direct, direct), (direct, guarded)], rounds)
    print(f"{name}: kernels {kernels:.2f} ms, beside them {beside:.3f}, or {with_guards:.3f} through Dynamo")


def training(name: str, rounds: int) -> None:
    model, inputs = load_model(ModelSpec(name, 8))
    fast, losses = sw.compile(model.train()), [None]

    def forward() -> None:
        losses[0] = fast(*inputs).sum()

    def backward() -> None:
        losses[0].backward()
        model.zero_grad()

    parts = medians([(model.zero_grad, forward), (forward, backward)], rounds)
    for part, (kernels, beside) in zip(("forward", "backward"), parts, strict=True):
        print(f"{name}, {part} at batch 8: kernels {kernels:.1f} ms, beside them {beside:.2f}")


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
    weights: str = "live",
    train: bool = False,
    rounds: int | None = None,
) -> None:
    """Without MODEL it takes MobileNetV2."""
    time_all_images()
    for name in names or ["mobilenetv2_100"]:
        torch.compiler.reset()
        if train:
            training(name, rounds or 5)
        else:
            inference(name, weights, rounds or 200)


if __name__ == "__main__":
    typer.run(main)
