"""`stridewise conform`: the conformance checks, as a table of operator × dtype × check."""

import contextlib
import fnmatch
import importlib
import itertools
import json
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stridewise.bench.terminal import console, figures_table, one_line, progress_bar
from stridewise.cli import options
from stridewise.errors import ArgumentError, ArgumentTypeError
from stridewise.optional import require

if TYPE_CHECKING:
    from stridewise.testing import OpInfo, Report

_CELLS = {"passed": "ok", "failed": "FAIL", "skipped": "skip", "xfailed": "xfail", "n/a": "-"}


def _repeated(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", metavar="NAME", help=f"{help}; repeat for several.", show_default="all")


def conform(
    database: Annotated[
        str | None,
        typer.Argument(
            metavar="[package.module:db]", help="An OpInfo or a list of them.", show_default="stridewise's own"
        ),
    ] = None,
    pytorch: Annotated[bool, typer.Option("--pytorch", help="Run PyTorch's own samples and error inputs.")] = False,
    device: options.Device = "cpu",
    ops: Annotated[list[str] | None, _repeated("op", "An operator, or a pattern such as 'conv*'")] = None,
    dtypes: Annotated[list[str] | None, _repeated("dtype", "A dtype such as float32")] = None,
    checks: Annotated[list[str] | None, _repeated("check", "A check such as values")] = None,
    layouts: Annotated[list[str] | None, _repeated("layout", "A layout variant such as channels_last")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Run a seeded subset: this many cases a dtype.", show_default="all")
    ] = None,
    compiles: Annotated[int, typer.Option(min=1, help="Cases a dtype for checks that call torch.compile.")] = 2,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the samples and the subset.")] = 0,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Check operators against their references: values, strides, errors, gradients and more. Status 1 on a failure."""
    if pytorch and database:
        raise ArgumentError("give either a database or --pytorch, not both")

    torch = require("torch", "conform", "torch")

    from stridewise.testing import Report, check

    if threads:
        torch.set_num_threads(threads)
    for name in dtypes or ():
        if not isinstance(vars(torch).get(name), torch.dtype):
            raise ArgumentError(f"--dtype expects a name such as float32 or bfloat16, but got {name!r}")
    chosen: dict[str, Any] = {
        "dtypes": [getattr(torch, name) for name in dtypes or ()],
        "checks": checks,
        "layouts": layouts,
    }
    report = Report()
    with progress_bar() as bar, contextlib.redirect_stdout(sys.stderr):  # what operators print is not the report
        if pytorch:
            from stridewise.testing.pytorch import CHECKS

            chosen |= {"checks": checks or CHECKS, "layouts": layouts or "given"}
        default = "stridewise.testing.pytorch:pytorch_db" if pytorch else "stridewise.testing:op_db"
        entries = _matching(_load(database or default), ops)
        task = bar.add_task("", total=len(entries))
        for info in entries:
            bar.update(task, description=info.name)
            report.results += check(info, device=device, limit=limit, compiles=compiles, seed=seed, **chosen).results
            bar.advance(task)
    if not report.results:
        raise ArgumentError(f"no chosen operator claims {' or '.join(dtypes or ['a dtype'])} on {device}")
    if as_json:
        print(json.dumps({"version": 1, "results": [result.as_dict() for result in report.results]}, indent=1))
    else:
        _print(report)
    if report.failures:
        raise typer.Exit(1)


def _load(name: str) -> list["OpInfo"]:
    from stridewise.testing import OpInfo

    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise ArgumentError(f"expected package.module:db, but got {name!r}; to choose an operator, use --op")
    if os.getcwd() not in sys.path:  # a console script, unlike `python -m`, does not search the current folder
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        raise ArgumentError(f"cannot import {name}: {one_line(error)}") from error
    entries = list(found.values() if isinstance(found, dict) else found if isinstance(found, list | tuple) else [found])
    if not entries or not all(isinstance(entry, OpInfo) for entry in entries):
        raise ArgumentTypeError(f"{name} must be an OpInfo or a non-empty list of them, but is {found!r:.60}")
    return entries


def _matching(entries: list["OpInfo"], patterns: list[str] | None) -> list["OpInfo"]:
    for pattern in patterns or ():
        if not fnmatch.filter([info.name for info in entries], pattern):
            raise ArgumentError(f"--op {pattern!r} matches none of the {len(entries)} operators")
    return [info for info in entries if any(fnmatch.fnmatch(info.name, pattern) for pattern in patterns or ["*"])]


def _print(report: "Report") -> None:
    table = figures_table("operator", "dtype", *dict.fromkeys(result.check for result in report.results))
    for (op, dtype), row in itertools.groupby(report.results, lambda result: (result.op, result.dtype)):
        table.add_row(op, str(dtype).removeprefix("torch."), *(_CELLS[result.status] for result in row))
    output = console()
    output.width = max(output.width, output.measure(table, options=output.options.update_width(1000)).maximum)
    output.print(table)
    marked = [result for result in report.results if result.status in ("skipped", "xfailed")]
    for line in dict.fromkeys(f"{_CELLS[result.status]} {result.op}: {result.reason}" for result in marked):
        print(line)
    print(f"\n{report}")
