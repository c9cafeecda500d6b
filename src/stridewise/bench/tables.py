"""A run's figures as text."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from stridewise.bench.contenders import CONTENDERS, EAGER, OURS, SAVED, TUNED
from stridewise.bench.results import FASTEST_PEER, CaseResult, Entry, Results, spread
from stridewise.bench.terminal import figures_table
from stridewise.explaining import spelled_sizes


def _open_sizes(cases: Sequence[CaseResult]) -> list[Text]:
    lines = (f"{case.model} has the open size {line}" for case in cases for line in spelled_sizes(case.open_sizes))
    return [Text(line, style="dim") for line in dict.fromkeys(lines)]


def describe_case(case: CaseResult) -> Iterator[RenderableType]:
    yield Text(f"{case.label} ({case.conditions})", style="bold")
    yield from _open_sizes([case])
    table = figures_table("", "ms", "spread", "we are", "error", "first call", "settings")
    speedups = case.speedups()
    for name, entry in case.running().items():
        table.add_row(
            name,
            f"{entry.median_ms:.2f}",
            f"{spread(entry.rounds_ms):.0%}",
            f"{speedups[name]:.2f}x" if name in speedups else "",
            f"{entry.error:.1e}",
            f"{entry.first_call_s:.1f} s" + (" warm" if entry.warm_cache else ""),
            entry.settings,
            style="bold" if name == OURS else None,
        )
    yield table
    for name, entry in case.entries.items():
        if entry.status != "ok":
            yield Text(f"{name} {entry.status}: {entry.reason}", style="dim" if entry.status == "skipped" else "red")
    ours, eager = (case.entries.get(name, Entry()).top_five for name in (OURS, EAGER))
    if ours and eager:
        table = figures_table("top five", OURS, "", EAGER, "")
        for rank, pair in enumerate(zip(ours, eager, strict=True), start=1):
            table.add_row(str(rank), *(cell for name, probability in pair for cell in (name, f"{probability:.2%}")))
        yield from ("", table)
    yield ""


def timed_alone(cases: Sequence[CaseResult]) -> RenderableType:
    table = figures_table("", "ms", "spread", "load and first call", "threads", "target")
    for case in cases:
        entry = case.entries[OURS]
        times = f"{entry.median_ms:.3f}", f"{spread(entry.rounds_ms):.0%}", f"{entry.first_call_s:.3f} s"
        table.add_row(case.label, *times, str(case.threads), f"{entry.settings}{', high precision' * case.is_high}")
    return Group(table, *_open_sizes(cases))


def _speedups(results: Results, subject: str, batch: int) -> Iterator[RenderableType]:
    speedups = [case.speedups(subject) for case in results.cases]
    names = [name for name in (*CONTENDERS, FASTEST_PEER) if any(name in row for row in speedups)]
    if not names:
        return
    subject_at = subject + ' at "high" precision' * any(case.is_high for case in results.cases)
    table = figures_table(f"batch {batch}: speedup of {subject_at} over", *names, "which is")
    rows = [(case.label, row, case.fastest_peer()) for case, row in zip(results.cases, speedups, strict=True)]
    if len(rows) > 1:
        rows.append(("geometric mean", results.geometric_means(subject), None))
    for label, row, peer in rows:
        table.add_row(label, *(f"{row[name]:.2f}x" if name in row else "-" for name in names), peer)
    yield from (table, "")


def summarize(results: Results) -> Iterator[RenderableType]:
    if len(results.cases) > 1:
        for subject in (OURS, TUNED, SAVED):
            for batch, part in results.by_batch().items():
                yield from _speedups(part, subject, batch)

    reference = f"eager in {results.cases[0].reference}"
    if EAGER not in results.cases[0].entries:
        reference = "ONNX Runtime without its optimisations. Our first call is from the exported file"
    notes = [
        '"we are": how many times as fast stridewise is. Spread: interquartile range of the rounds.',
        f"Error: relative L2 distance from {reference}.",
    ]
    if any(case.is_high for case in results.cases):
        notes.append(
            'stridewise ran at "high" precision, with an error of up to TF32\'s. The peers ran in full float32.'
        )
    if results.cases[0].dtype == "int8":
        notes.append("ONNX Runtime and OpenVINO run what their own quantisers made; the others run torchao's model.")
    if results.environment["setup_jobs"] > 1:
        notes.append("First calls ran side by side; --jobs 1 times each alone.")
    if any(entry.warm_cache for case in results.cases for entry in case.entries.values()):
        notes.append('"warm": the compiled code came from a disk cache.')
    yield Text("\n".join(notes), style="dim")
