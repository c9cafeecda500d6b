"""A run's figures as a bar chart."""

from pathlib import Path

import numpy as np

from stridewise.bench.contenders import CONTENDERS, EAGER
from stridewise.bench.results import Results
from stridewise.errors import ArgumentError
from stridewise.optional import require

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_PALETTE = ("#0072B2", "#56B4E9", "#F0E442", "#999999", "#E69F00", "#009E73", "#CC79A7", "#D55E00")
_COLORS = dict(zip(CONTENDERS, _PALETTE, strict=True))


def check_plot(path: Path) -> None:
    """Fail before the run, and not after it, if the chart could not be drawn."""
    formats = require("matplotlib.backend_bases", "--plot", extra="bench").FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ArgumentError(f"--plot needs a name that ends in an image format such as .png or .svg, but got {path}")


def plot(results: Results, path: Path) -> None:
    """One group of bars for each case: every contender's speed as a multiple of eager's, with its quartiles."""
    from matplotlib.figure import Figure

    cases = [case for case in results.cases if EAGER in case.running()]
    names = [name for name in CONTENDERS if any(name in case.running() for case in cases)]
    figure = Figure(figsize=(8, 1.4 + 0.17 * len(cases) * (len(names) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(names) + 1)
    for slot, name in enumerate(names):
        rows = [row for row, case in enumerate(cases) if name in case.running()]
        times = np.array([np.percentile(cases[row].entries[name].rounds_ms, [75, 50, 25]) for row in rows]).T
        low, speed, high = np.array([cases[row].entries[EAGER].median_ms for row in rows]) / times
        positions = np.array(rows) + (slot - (len(names) - 1) / 2) * height
        whiskers = [speed - low, high - speed]
        bars = axes.barh(positions, speed, height, color=_COLORS[name], label=name, xerr=whiskers, error_kw={"lw": 0.7})
        axes.bar_label(bars, [f"{median:.1f} ms" for median in times[1]], padding=3, fontsize=7)
    axes.set_yticks(range(len(cases)), [case.label.replace(" ", "\n", 1) for case in cases])
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("speed as a multiple of eager's (longer is faster)")
    axes.set_title(f"{results.environment['cpu']}: {results.cases[0].conditions}", fontsize=10, wrap=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(max(1, len(names)), 4), frameon=False)
    figure.savefig(path, dpi=150)
