"""`stridewise explain`: the plan for one model."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import stridewise as sw
from stridewise.bench.models.spec import ModelSpec
from stridewise.cli import files, options
from stridewise.errors import ArgumentError
from stridewise.explaining import draw_inputs, draw_shapes
from stridewise.optional import require

if TYPE_CHECKING:
    from stridewise.pytorch.reporting.report import Report


def explain(
    context: typer.Context,
    model: options.Model,
    batch: options.Batch = None,
    size: options.Size = None,
    shape: options.Shape = None,
    sequence_length: options.SequenceLength = None,
    dim: options.Dims = None,
    program: Annotated[int, typer.Option(min=0, help="Which of a saved model's programs; `info` lists them.")] = 0,
    dtype: options.DType = "float32",
    autocast: options.Autocast = False,
    device: options.Device = "cpu",
    channels_last: options.ChannelsLast = False,
    pretrained: options.Pretrained = False,
    train: options.Train = False,
    threads: options.Threads = None,
    precision: options.Precision = None,
    tune: options.Tune = False,
    fallback: options.Fallback = True,
    keep: options.Keep = None,
    as_json: options.Json = False,
) -> None:
    """Show each step of a model's plan: its operators, engine and time, and why other engines declined."""
    files.check_options(context, model)
    if files.is_file(model):
        if (dims := files.Dims.of(dim)).ranges and not files.is_source(model):
            raise ArgumentError(f"--dim takes only sizes for {model}, whose plans are fixed")
        with files.loaded(model, dims, [batch] if batch else None, threads, tune=tune, float32_precision=precision) as (
            saved,
            sizes,
        ):
            if program and program >= (count := len(saved.steps())):
                raise ArgumentError(f"--program {program}: {model} has {count}, numbered from 0")
            report = sw.explain(saved, *draw_inputs(saved, draw_shapes(saved, program, batch, sizes)))
    else:
        sample = options.sample_shape(size, shape)
        spec = ModelSpec(
            model, batch, sample, dtype, device, channels_last, pretrained, None, sequence_length, autocast
        )
        policy = sw.Policy(tune=tune, fallback=fallback, float32_precision=precision)
        report = report_on(spec, policy, train=train, threads=threads, keep=keep)
    print(report.to_json() if as_json else report)


def report_on(spec: ModelSpec, policy: "sw.Policy", *, train: bool, threads: int | None, keep: Path | None) -> "Report":
    """Load the model, and run it once under the policy."""
    if train:
        spec.check_trainable()

    torch = require("torch", f"the model {spec.name!r}", "torch")

    from stridewise.bench.models import loading

    if threads:
        torch.set_num_threads(threads)
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints is not part of the report
        module, inputs = loading.load_model(spec, keep=keep)
        if train:
            loading.check_trainable(spec.name, module.train())
        loading.try_model(spec.name, module, inputs)
        torch.compiler.reset()  # or a second batch size would be captured as dynamic
        with torch.set_grad_enabled(train), loading.autocast(spec):
            return sw.explain(module, *inputs, policy=policy, train=train)
