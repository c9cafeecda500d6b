"""What the commands share for writing to a terminal or a log."""

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

_LOG_WIDTH = 160


def console(stderr: bool = False) -> Console:
    """A console that prints text as it is. A log has no width, so its tables are not squeezed into 80 columns."""
    result = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = _LOG_WIDTH
    return result


def progress_bar() -> Progress:
    """A progress bar on stderr that vanishes when done, and is not drawn at all into a log."""
    output = console(stderr=True)
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=output,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,  # redrawing takes a core from whatever is being timed
        disable=not output.is_interactive,
    )


def figures_table(label: str, *headings: str) -> Table:
    """An empty table with one column of names and then columns of numbers."""
    table = Table(label, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def one_line(error: BaseException) -> str:
    """The type of an exception and the start of its message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:400]
