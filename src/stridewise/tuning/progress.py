"""The tuner's progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook. A log gets no bar."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def bar(total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each step begins. It is drawn only then: a thread would disturb the timings."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        "Tuning",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as shown:
        task, begun = shown.add_task("", total=total), 0

        def begin(description: str) -> None:
            nonlocal begun
            shown.update(task, description=description, completed=begun, total=max(total, begun + 1), refresh=True)
            begun += 1

        yield begin
