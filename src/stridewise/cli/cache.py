"""`stridewise cache`: look at, empty, export and import the tuned plans."""

import collections
import json
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.bench.terminal import console, figures_table
from stridewise.cli import options
from stridewise.errors import ArgumentError

if TYPE_CHECKING:
    from stridewise.planning.record import Record

FORMAT_VERSION = 1
app = typer.Typer(help="List, clear, export and import tuned plans.", no_args_is_help=True)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _models(keys: Iterable[str]) -> int:
    from stridewise.saved.compiled import LOCATIONS

    return sum(not key.endswith(LOCATIONS) for key in keys)


def _is_local(record: "Record") -> bool:
    from stridewise.planning import hardware

    reachable = record.key.device == "cpu" or find_spec("torch") is not None
    return reachable and record.key.hardware in hardware.present(record.key.device)


def _foreign(records: Sequence["Record"]) -> list[str]:
    counts = collections.Counter(record.key.hardware for record in records if not _is_local(record))
    return [f"{_count(n, 'choice')} for other hardware, kept but not used: {name}" for name, n in counts.items()]


@app.command("list")
def list_choices(as_json: options.Json = False) -> None:
    """Show each stored choice, and the size of the cache."""
    from stridewise.codegen import cache_dir
    from stridewise.codegen.compiler import kernel_store
    from stridewise.planning import cache
    from stridewise.saved.compiled import model_store

    records, kernels, models = cache.records(), kernel_store.sizes(), model_store.sizes()
    if as_json:
        choices = [record.to_json() | {"for_this_machine": _is_local(record)} for record in records]
        summary = {"folder": str(cache_dir()), "kernels": len(kernels), "kernel_bytes": sum(kernels.values())}
        summary |= {"models": _models(models), "model_bytes": sum(models.values())}
        print(json.dumps({"version": FORMAT_VERSION, **summary, "choices": choices}, indent=2))
        return
    table = figures_table("problem", "threads", "choice", "ms")
    for record in filter(_is_local, records):
        best = (
            [str(record.ranking[0].identity), f"{record.ranking[0].milliseconds:.3f}"]
            if record.ranking
            else ["none", ""]
        )
        table.add_row(record.summary, str(record.key.threads or record.key.device), *best)
    if table.row_count:
        console().print(table)
    megabytes = (sum(kernels.values()) + sum(cache.store.sizes().values())) / 1e6
    print(f"{cache_dir()}: {_count(len(records), 'choice')} and {_count(len(kernels), 'kernel')}, {megabytes:.1f} MB")
    if models:
        print(f"{model_store.folder}: {_count(_models(models), 'ONNX model')}, {sum(models.values()) / 1e6:.1f} MB")
    for line in _foreign(records):
        print(line)


@app.command()
def clear(
    keep_kernels: Annotated[bool, typer.Option("--keep-kernels", help="Leave the compiled kernels.")] = False,
) -> None:
    """Delete the tuned choices, the compiled ONNX models and the compiled kernels."""
    from stridewise.codegen import cache_dir
    from stridewise.codegen.compiler import kernel_store
    from stridewise.planning import cache
    from stridewise.saved.compiled import model_store

    stores = {"choice": cache.store} | ({} if keep_kernels else {"kernel": kernel_store})
    counts = [_count(len(store.sizes()), noun) for noun, store in stores.items()]
    if models := _models(model_store.sizes()):
        counts.insert(0, _count(models, "ONNX model"))
    cache.forget()
    try:
        for store in (*stores.values(), model_store):
            store.clear()
    except OSError as error:
        raise ArgumentError(f"{error.filename} cannot be deleted: {error.strerror}") from None
    print(f"Deleted {' and '.join(counts)} from {cache_dir()}")


@app.command()
def export(file: Annotated[Path, typer.Argument(help="The JSON file to write.", show_default=False)]) -> None:
    """Write every stored choice to a file. It holds engines' names and knobs, and no code."""
    from stridewise.planning import cache

    records = cache.records()
    cache.write_export(records, file)
    print(f"Exported {_count(len(records), 'choice')} to {file}")


@app.command("import")
def import_choices(
    files: Annotated[list[Path], typer.Argument(help="Files that export wrote.", show_default=False)],
) -> None:
    """Add exported choices to the cache. They replace stored ones for the same problem and hardware."""
    from stridewise.codegen import cache_dir
    from stridewise.planning import cache

    records = [record for file in files for record in cache.read_export(file)]  # all are read before any is stored
    plans = cache.current()
    for stored, record in enumerate(records):
        if not plans.put(record):
            raise ArgumentError(
                f"the cache in {cache_dir()} cannot be written; {stored} of {len(records)} choices were imported"
            )
    print(f"Imported {_count(len(records), 'choice')} into {cache_dir()}", *_foreign(records), sep="\n")
