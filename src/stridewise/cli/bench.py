"""The command line of `stridewise bench`."""

import os
import platform
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from stridewise import __version__
from stridewise.bench import contenders, kept, machine, tables, timing
from stridewise.bench import plot as plots
from stridewise.bench.case import Case
from stridewise.bench.files import Workload, alone, beside_peers, workloads
from stridewise.bench.models.spec import ModelSpec
from stridewise.bench.results import CaseResult, Results, compare
from stridewise.bench.session import FILE_REFERENCE, Session
from stridewise.bench.terminal import console, progress_bar
from stridewise.bench.worker import WorkerError
from stridewise.cli import files, options
from stridewise.errors import ArgumentError, Error
from stridewise.saved.model import Model

_USUAL_PEERS = "eager,inductor,onnxruntime,openvino"

Against = Annotated[
    str,
    typer.Option(
        metavar="NAMES",
        help="Peers, separated by commas; `all` adds ncnn. `tuned` and `saved` are stridewise, tuned or from a file.",
    ),
]
FreezeNorm = Annotated[bool, typer.Option("--freeze-norm", help="With --train: keep batch norm in eval mode.")]
Dropout = Annotated[bool, typer.Option("--dropout", help="With --train: leave dropout and stochastic depth on.")]
Stream = Annotated[int, typer.Option(min=1, max=4096, help="Shapes to draw from the ranges that --dim gives a file.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")]
RoundSeconds = Annotated[float, typer.Option(min=0, max=60, help="Length of a turn; it holds at least one call.")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Contenders to set up at once.", show_default="one for each CPU")]
Output = Annotated[Path | None, typer.Option("--output", "-o", dir_okay=False, help="Also write the JSON to a file.")]
Plot = Annotated[Path | None, typer.Option(dir_okay=False, help="Draw a bar chart into a .png, .svg or .pdf file.")]
Baseline = Annotated[
    Path | None,
    typer.Option(dir_okay=False, help="The JSON of an earlier run; fail if a ratio to eager fell by over its spread."),
]
Allocator = Annotated[
    timing.Allocator | None,
    typer.Option(
        metavar="NAME",
        help="For every contender: `retaining` keeps freed memory, `system` is left as it is.",
        show_default="the baseline's, or retaining",
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the contenders' warnings and tracebacks.")]


def bench(
    context: typer.Context,
    models: options.Models,
    batch: options.Batches = None,
    size: options.Size = None,
    shape: options.Shape = None,
    sequence_length: options.SequenceLength = None,
    dim: options.Dims = None,
    stream: Stream = 32,
    dtype: options.DType = "float32",
    autocast: options.Autocast = False,
    device: options.Device = "cpu",
    channels_last: options.ChannelsLast = False,
    pretrained: options.Pretrained = False,
    image: options.Image = None,
    train: options.Train = False,
    freeze_norm: FreezeNorm = False,
    dropout: Dropout = False,
    threads: options.Threads = None,
    precision: options.Precision = None,
    tune: options.Tune = False,
    fallback: options.Fallback = True,
    against: Against = _USUAL_PEERS,
    rounds: Rounds = 11,
    round_seconds: RoundSeconds = 0.15,
    jobs: Jobs = None,
    allocator: Allocator = None,
    keep: options.Keep = None,
    as_json: options.Json = False,
    output: Output = None,
    plot: Plot = None,
    baseline: Baseline = None,
    verbose: Verbose = False,
) -> None:
    """Check a model's outputs, then time it on stridewise, eager, Inductor, ONNX Runtime, OpenVINO and ncnn."""
    if len({files.is_file(model) for model in models}) > 1:
        raise ArgumentError("files and models that are built have different peers: give them in separate runs")
    for name in models:
        files.check_options(context, name)
    if files.is_file(models[0]):
        _check_destinations(output, None, None)
        results, pace = Results(_environment(1, "system")), {"rounds": rounds, "round_seconds": round_seconds}
        dims, ranges = _with_ranges(files.Dims.of(dim))
        for name in models:
            readers = _readers(name, against)
            with files.loaded(name, dims, batch, threads, tune=tune, float32_precision=precision) as (model, sizes):
                work = workloads(model, batch, sizes, ranges, stream)
                timed = _beside(readers, Case(ModelSpec(name), tune=tune), model, work, verbose=verbose, **pace)
                results.cases += timed or [alone(name, model, each, rounds, round_seconds) for each in work]
            for result in () if as_json else timed:
                console().print(*tables.describe_case(result), sep="\n")
        if output:
            output.write_text(results.to_json() + "\n")
        if as_json:
            print(results.to_json())
        else:
            if checked := [case for case in results.cases if case.reference]:
                console().print(*tables.summarize(Results(results.environment, checked)), sep="\n")
            if unchecked := [case for case in results.cases if not case.reference]:
                console().print(tables.timed_alone(unchecked))
        if failures := [failure for case in results.cases for failure in _failures(case)]:
            raise Error("; ".join(failures))
        return
    if (freeze_norm or dropout) and not train:
        raise ArgumentError(f"{'--freeze-norm' if freeze_norm else '--dropout'} applies only with --train")
    sample = options.sample_shape(size, shape)
    batches: list[int | None] = [*batch] if batch else [None]
    specs = [
        ModelSpec(model, n, sample, dtype, device, channels_last, pretrained, image, sequence_length, autocast)
        for model in models
        for n in batches
    ]
    cases = [Case(spec, train, freeze_norm, tune, fallback, dropout, precision or "highest") for spec in specs]
    chosen = contenders.choose(against)
    earlier = Results.read(baseline) if baseline else None
    _check_destinations(output, plot, baseline)
    if plot:
        plots.check_plot(plot)

    jobs = jobs or machine.usable_cpus()
    text = console(stderr=as_json)
    if allocator is None and earlier and earlier.environment.get("allocator") != "retaining":
        # Eager is slower on the system's allocator, so a ratio to it would seem to have fallen.
        allocator = "system"
        text.print("The baseline was timed on the system's allocator, and so is this run.")
    allocator = "system" if allocator == "system" else timing.default_allocator()
    results = Results(_environment(jobs, allocator))
    problems = []
    with Session(
        chosen,
        threads=threads,
        rounds=rounds,
        round_seconds=round_seconds,
        jobs=jobs,
        allocator=allocator,
        keep=kept.open_folder(keep) if keep else None,
        verbose=verbose,
    ) as run:
        for index, case in enumerate(cases):
            try:
                result = _measure(run, case, index, len(cases))
            except Error as error:  # one bad name must not cost the rest of a long run
                problems.append(str(error))
                continue
            results.cases.append(result)
            if output:
                output.write_text(results.to_json() + "\n")
            if not as_json:
                text.print(*tables.describe_case(result), sep="\n")
            problems += _failures(result)

    if results.cases:
        if as_json:
            print(results.to_json())
        else:
            text.print(*tables.summarize(results), sep="\n")
        if warning := machine.thread_warning(results.cases[0].threads, machine.usable_cpus(), machine.cpu_quota()):
            console(stderr=True).print(f"warning: {warning}")
        if plot:
            plots.plot(results, plot)
        if earlier:
            problems += _report_changes(results, earlier, text)
    if problems:
        raise Error("; ".join(dict.fromkeys(problems)))


def _with_ranges(dims: files.Dims) -> tuple[files.Dims, dict[str, tuple[int, int]]]:
    """The ranges to draw a stream from. Unless a size says otherwise, the middle of each is typical."""
    ranges = {}
    for name, (low, high) in dims.ranges.items():
        if high is None:
            raise ArgumentError(f"--dim {name!r}: a range to draw shapes from needs an upper end")
        ranges[name] = min(1, high) if low is None else low, high
    return dims._replace(sizes={name: [sum(ends) // 2] for name, ends in ranges.items()} | dims.sizes), ranges


def _readers(name: str, against: str) -> list[str]:
    """The peers that are named and read the file. There are none without the reference, which runs if any does."""
    chosen = [each.name for each in contenders.choose(against) if each.conversion == "conversions:onnx"]
    if not chosen or not files.is_onnx(name):
        return []
    if find_spec(FILE_REFERENCE) is None:
        console(stderr=True).print(f"{name} is timed alone; the `onnx-peers` extra brings ONNX Runtime and OpenVINO")
        return []
    return list(dict.fromkeys([FILE_REFERENCE, *chosen]))


def _beside(peers: list[str], case: Case, model: Model, work: Sequence[Workload], **pace: Any) -> list[CaseResult]:
    """A result for each workload; none if there are no peers, or if the reference cannot run the file."""
    if not peers:
        return []
    everyone = [contenders.CONTENDERS[name] for name in (contenders.OURS, *peers)]
    try:
        with Session(everyone, threads=model.threads, jobs=1, allocator="system", **pace) as session:
            return [beside_peers(session, case, model, each) for each in work]
    except WorkerError as error:
        console(stderr=True).print(f"{case.spec.name} is timed alone, since ONNX Runtime cannot run it: {error}")
        return []


def _check_destinations(output: Path | None, plot: Path | None, baseline: Path | None) -> None:
    for path in filter(None, (output, plot)):
        if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ArgumentError(f"cannot write {path}: its folder is missing or read-only")
        if baseline and path.resolve() == baseline.resolve():
            raise ArgumentError(f"writing {path} would overwrite the baseline")


def _environment(jobs: int, allocator: str) -> dict[str, Any]:
    from stridewise.planning.hardware import cpu_name

    packages = ("torch", "llvmlite", *machine.MODEL_PACKAGES, *machine.PEER_PACKAGES)
    return {
        "cpu": cpu_name(),
        "cpus": machine.usable_cpus(),
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": {"stridewise": __version__, **{name: machine.version_of(name) for name in packages}},
        "setup_jobs": jobs,
        "allocator": allocator,
    }


def _measure(session: Session, case: Case, index: int, count: int) -> CaseResult:
    with progress_bar() as bar:
        task = bar.add_task(case.spec.name, total=count, completed=index)
        return session.measure(case, lambda stage: bar.update(task, description=f"{case.spec.name}: {stage}"))


def _failures(result: CaseResult) -> list[str]:
    """A peer may fail, but not stridewise itself."""
    return [
        f"{name} {entry.status} on {result.label}: {entry.reason}"
        for name, entry in result.entries.items()
        if name not in contenders.PEERS and entry.status != "ok"
    ]


def _report_changes(results: Results, earlier: Results, text: Console) -> list[str]:
    """Print each case beside the baseline, and return the reasons to fail."""
    changes = [compare(result, earlier) for result in results.cases]
    for result, change in zip(results.cases, changes, strict=True):
        text.print(str(change or f"{result.label} ({result.conditions}): not timed in both runs"))
    if not any(changes):
        return ["the baseline has no case in common with this run"]
    return [f"{change.label} is slower than in the baseline" for change in changes if change and change.regressed]
