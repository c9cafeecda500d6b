"""`stridewise tune`: measure a model's steps, and store the winners."""

import time
from pathlib import Path
from typing import Annotated

import typer

import stridewise as sw
from stridewise.bench.models.spec import ModelSpec
from stridewise.cli import files, options
from stridewise.cli.explain import report_on
from stridewise.errors import ArgumentError
from stridewise.optional import require


def tune(
    context: typer.Context,
    model: options.Model,
    batch: options.Batches = None,
    size: options.Size = None,
    shape: options.Shape = None,
    sequence_length: options.SequenceLength = None,
    dim: options.Dims = None,
    dtype: options.DType = "float32",
    autocast: options.Autocast = False,
    device: options.Device = "cpu",
    channels_last: options.ChannelsLast = False,
    train: options.Train = False,
    threads: options.Threads = None,
    precision: options.Precision = None,
    benchmark_limit: Annotated[int, typer.Option(min=0, help="Candidates to measure for each step; 0 is all.")] = 10,
    errata: Annotated[Path | None, typer.Option(help="A JSON file of blocked engines.")] = None,
    fallback: options.Fallback = True,
    keep: options.Keep = None,
) -> None:
    """Tune a model. Later runs with the same shapes, layouts and thread count use the result."""
    if files.is_file(model) and not files.is_source(model):
        raise ArgumentError(f"the plans in {model} are fixed; tune the model that it came from, and export it again")
    files.check_options(context, model)
    sample, dims = options.sample_shape(size, shape), files.Dims.of(dim)

    torch = require("torch", "tune", "torch")

    from stridewise.codegen import cache_dir
    from stridewise.planning import cache
    from stridewise.tuning import tuner

    policy = sw.Policy(
        tune=True, benchmark_limit=benchmark_limit, errata=errata, fallback=fallback, float32_precision=precision
    )
    for count in dict.fromkeys(batch or [0]):
        spec = ModelSpec(
            model,
            count or None,
            sample,
            dtype,
            device,
            channels_last,
            sequence_length=sequence_length,
            autocast=autocast,
        )
        started, before = time.perf_counter(), tuner.measured_count()
        if files.is_source(model):
            with files.loaded(model, dims, [count] if count else None, threads, **policy.as_options()) as (saved, _):
                steps, threads = sw.explain(saved).steps, saved.threads
        else:
            steps = report_on(spec, policy, train=train, threads=threads, keep=keep).steps
        tuned, stored = (sum(step.source == source for step in steps) for source in ("tuned", "cache"))
        name, seconds = f"{model}, batch {count}" if count else model, time.perf_counter() - started
        print(
            f"{name}: {len(steps)} steps, {tuned} tuned and {stored} from the cache; "
            f"{tuner.measured_count() - before} candidates measured in {seconds:.1f} s"
        )
    if cache.current().unsaved:
        raise ArgumentError(f"the cache in {cache_dir()} cannot be written, so the choices are not stored")
    print(f"The choices are in {cache_dir()}, for {threads or torch.get_num_threads()} threads")
