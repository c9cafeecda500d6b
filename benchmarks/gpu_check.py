"""Checks values on an NVIDIA GPU, then times stridewise beside eager and Inductor, and prints one table.

    python benchmarks/gpu_check.py

It needs timm and no network, and stops within 8 minutes. Each part runs in processes of its own, so one that fails or
overruns costs its rows and not the table. The status is 1 if any row fails. `--device cpu` tries the script itself.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import stridewise as sw
from stridewise.cli.models import load_model
from stridewise.cli.spec import ModelSpec
from stridewise.engines.cuda.device import has_extra
from stridewise.errors import StridewiseWarning
from stridewise.planning import hardware, tuner
from stridewise.testing import check, op_db

TOTAL_SECONDS, DATABASE_SECONDS, SECOND_PROCESS_SECONDS = 460, 90, 45
OVER_EAGER = 1.3


class Row(NamedTuple):
    what: str
    result: str
    passed: bool | None = None  # None for a figure that has no target


def error(actual: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((actual.double() - wanted.double()).norm() / wanted.double().norm()).item()


def database(device: str, share: int, shares: int, until: float) -> tuple[int, int, list[str]]:
    """A share of the operator database: the entries and cases that there was time for, and the failures."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    entries, cases, failures = 0, 0, []
    for info in op_db[share::shares]:
        if time.time() > until:
            break
        report = check(
            info, device=device, dtypes=[torch.float32, torch.float16], checks=["values", "strides"], limit=2
        )
        entries, cases = entries + 1, cases + sum(result.cases for result in report.results)
        failures += [failure.summary for failure in report.first_failures]
    return entries, cases, failures


def behaviour(device: str) -> list[Row]:
    """What only a card can show: streams, synchronisation, CUDA graphs, live weights, NaN and gradients."""
    torch.backends.cudnn.allow_tf32 = False
    model, (x,) = load_model(ModelSpec("resnet18", 4, (3, 64, 64), device=device, channels_last=True))
    fast, rows = sw.compile(model), []

    def compare(what: str, y: torch.Tensor) -> None:
        found = error(y, model(x))
        rows.append(Row(what, f"error {found:.1e}", found <= 1e-4))

    with torch.no_grad():
        compare("float32 without TF32", fast(x))
        model.bn1.weight.data.mul_(1.5)
        compare("a write through .data is seen", fast(x))
        poisoned = x.clone()
        poisoned[0, 0, 0, 0] = torch.nan
        rows.append(Row("NaN lands as in eager", "", torch.equal(fast(poisoned).isnan(), model(poisoned).isnan())))
        if x.is_cuda:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.set_sync_debug_mode("error")
                y = fast(x)
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
            compare("another stream, with no synchronisation", y)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = fast(x)
            x.normal_()
            model.bn1.bias.data.add_(0.5)
            graph.replay()
            compare("a CUDA graph, replayed on new inputs and weights", y)
    weights = list(model.parameters())
    ours, eager = (torch.autograd.grad(f(x).square().sum(), weights) for f in (fast, model))
    found = error(*(torch.cat([gradient.flatten() for gradient in each]) for each in (ours, eager)))
    return [*rows, Row("gradients", f"error {found:.1e}", found <= 1e-3)]  # a ReLU at its kink may go either way


def milliseconds(contenders: dict[str, Callable[..., Any]], x: torch.Tensor) -> dict[str, float]:
    """The median of 7 rounds of 20 calls. The contenders take turns, and a round ends when the card is idle."""
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(7):
        for name, function in contenders.items():
            function(x).sum().item()
            started = time.perf_counter()
            for _ in range(20):
                y = function(x)
            y.flatten()[0].item()
            rounds[name].append((time.perf_counter() - started) * 1e3 / 20)
    return {name: statistics.median(times) for name, times in rounds.items()}


@torch.no_grad()
def race(spec: ModelSpec) -> list[Row]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    model, (x,) = load_model(spec)
    exact = copy.deepcopy(model).float()(x.float())
    ours = {"stridewise": sw.compile(model), "stridewise, tuned": sw.compile(model, sw.Policy(tune=True))}
    contenders = {"eager": model, "Inductor": torch.compile(model), **ours}
    errors = {name: error(function(x), exact) for name, function in contenders.items()}  # untuned before tuned
    times, rows = milliseconds(contenders, x), []
    for name in contenders:
        right = errors[name] <= max(2 * errors["eager"], 1e-4) if name in ours else None
        rows.append(Row(f"{spec.name}: {name}", f"{times[name]:.2f} ms, error {errors[name]:.1e}", right))
    for name in ours:
        eager, inductor = (times[peer] / times[name] for peer in ("eager", "Inductor"))
        rows.append(
            Row(
                f"{spec.name}: {name}, speed",
                f"{eager:.2f}× eager, {inductor:.2f}× Inductor",
                eager >= OVER_EAGER and inductor >= 1,
            )
        )
    return rows


@torch.no_grad()
def second_process(spec: ModelSpec) -> list[Row]:
    torch.backends.cudnn.allow_tf32 = False
    model, (x,) = load_model(spec)
    sw.compile(model, sw.Policy(tune=True))(x)
    count = tuner.measured_count()
    return [Row(f"{spec.name}: a second process tunes nothing", f"{count} candidates timed", count == 0)]


def _show_warnings() -> None:
    warnings.simplefilter("always", StridewiseWarning)  # a dropped plan is reported as one


def in_processes(jobs: list[tuple[Any, ...]], until: float) -> Iterator[Any]:
    """The result of each `(function, *arguments)`, all run at once, or a failed row in its place."""
    with multiprocessing.get_context("spawn").Pool(len(jobs), _show_warnings, maxtasksperchild=1) as pool:
        pending = [pool.apply_async(function, arguments) for function, *arguments in jobs]
        for (function, first, *_), result in zip(jobs, pending, strict=True):
            name = f"{function.__name__} on {getattr(first, 'name', first)}"
            try:
                yield result.get(max(until - time.time(), 0))
            except multiprocessing.TimeoutError:
                yield [Row(name, "it crashed or ran out of time", False)]
            except Exception as failure:  # it is reported, and the other parts still run
                traceback.print_exception(failure)
                yield [Row(name, repr(failure)[:200], False)]


def values(device: str, seconds: float) -> list[Row]:
    shares, until = max(1, min(12, (os.cpu_count() or 1) - 2)), time.time() + seconds
    jobs = [(behaviour, device), *((database, device, share, shares, until) for share in range(shares))]
    outcomes = list(in_processes(jobs, until + 30))
    done = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
    entries, cases = sum(part[0] for part in done), sum(part[1] for part in done)
    failures = [failure for part in done for failure in part[2]]
    print(*failures, sep="\n", file=sys.stderr)
    summary = f"{entries} of {len(op_db)} entries, {cases} cases, {len(failures)} failures"
    rows = [row for outcome in outcomes if isinstance(outcome, list) for row in outcome]
    return [Row("operator database, a seeded subset", summary, entries == len(op_db) and not failures), *rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["resnet50", "convnext_tiny"], help="timm's names")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--database-seconds", type=float, default=DATABASE_SECONDS)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.exit(2, "gpu_check: torch sees no NVIDIA GPU\n")
    if args.device != "cpu" and not has_extra():
        parser.exit(2, "gpu_check: it needs the cuda extra: pip install '.[cuda]'\n")

    end = time.time() + TOTAL_SECONDS
    specs = [ModelSpec(name, args.batch, None, args.dtype, args.device, channels_last=True) for name in args.models]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STRIDEWISE_CACHE_DIR"] = cache
        rows = values(args.device, args.database_seconds)
        for position, spec in enumerate(specs):  # one at a time, or they would spoil each other's timings
            share = (end - SECOND_PROCESS_SECONDS - time.time()) / (len(specs) - position)
            (found,) = in_processes([(race, spec)], time.time() + share)
            rows += found
        rows += [row for found in in_processes([(second_process, spec) for spec in specs], end) for row in found]

    setting = f"torch {torch.__version__}; {args.dtype}, channels last, batch {args.batch}"
    table = Table("check", "result", "", title=f"{hardware.describe(args.device)}; {setting}")
    for what, result, passed in rows:
        table.add_row(what, result, {True: "ok", False: "FAILED", None: ""}[passed])
    Console(width=140, markup=False).print(table)
    return int(any(row.passed is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
