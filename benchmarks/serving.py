"""A compiled model as a server uses it.

python benchmarks/serving.py scaling [MODEL]   # two threads against one, and batch 80 against batch 8
python benchmarks/serving.py memory [MODEL]    # 10,000 calls from 8 threads, then models made and dropped
"""

import functools
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import torch
import typer
from memory import resident_mib
from torch import Tensor, nn

import stridewise as sw
from stridewise.bench.models.loading import ModelSpec, load_model
from stridewise.bench.timing import race
from stridewise.codegen import host_target
from stridewise.engines.cpu.peaks import arithmetic_probe
from stridewise.runtime.launches import run_launches

LEAST_SCALING = 1.8
MOST_FOR_TEN_TIMES_THE_BATCH = 11
CALLERS, CALLS, MODELS, PARTS = 8, 10_000, 50, 5

Name = Annotated[str, typer.Argument(metavar="[MODEL]")]

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@torch.no_grad()
def call(fast: nn.Module, x: Tensor, threads: int | None = None) -> Tensor:
    if threads:
        torch.set_num_threads(threads)
    return fast(x)


def multiply(threads: int) -> None:
    """Arithmetic with no memory traffic. Two virtual CPUs may share one core, and then not even this scales."""
    torch.set_num_threads(threads)
    run_launches([arithmetic_probe(host_target(), 2)[0]])


def milliseconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    return [1e3 * seconds for seconds in race(calls, rounds, seconds=0.15)]


@app.command()
def scaling(name: Name = "resnet50", rounds: int = 15) -> None:
    """Medians of alternating rounds. The largest batch gets a third as many."""
    model, (x,) = load_model(ModelSpec(name, 1))
    fast, failed = sw.compile(model, dynamic=False), False
    inputs = {batch: torch.randn(batch, *x.shape[1:]) for batch in (1, 8, 80)}
    for batch in (1, 8):
        calls = [functools.partial(call, fast, inputs[batch], threads) for threads in (1, 2)]
        one, two, *bare = milliseconds([*calls, *(functools.partial(multiply, n) for n in (1, 2))], rounds)
        figures = f"one thread {one:.1f} ms, two {two:.1f} ms: {one / two:.2f}x"
        print(f"batch {batch}: {figures}; bare arithmetic {bare[0] / bare[1]:.2f}x")
        failed |= one / two < LEAST_SCALING
    calls = [functools.partial(call, fast, inputs[batch], 2) for batch in (8, 80)]
    small, large = milliseconds(calls, max(rounds // 3, 3))
    print(f"batch 8 {small:.0f} ms, batch 80 {large:.0f} ms: {large / small:.2f}x")
    raise typer.Exit(failed or large / small > MOST_FOR_TEN_TIMES_THE_BATCH)


@app.command()
def memory(name: Name = "resnet18", size: int = 64) -> None:
    """Prints the resident memory after each fifth of the work. Every result is compared with the first."""
    spec = ModelSpec(name, 1, (3, size, size))
    model, (x,) = load_model(spec)
    fast = sw.compile(model)
    expected, levels = call(fast, x), []
    with ThreadPoolExecutor(CALLERS) as pool:
        for _ in range(PARTS):
            if not all(pool.map(lambda _: torch.equal(call(fast, x), expected), range(CALLS // PARTS))):
                raise SystemExit("concurrent calls gave different results")
            levels.append(resident_mib())
    print(f"{CALLS:,} calls from {CALLERS} threads, MiB: {', '.join(f'{mib:.0f}' for mib in levels)}")
    levels = []
    for _ in range(PARTS):
        for _ in range(MODELS // PARTS):
            call(sw.compile(load_model(spec, calibrate=False)[0]), x)
            gc.collect()  # a compiled module refers to itself
        levels.append(resident_mib())
    print(f"{MODELS} models made, called and dropped, MiB: {', '.join(f'{mib:.0f}' for mib in levels)}")


if __name__ == "__main__":
    app()
