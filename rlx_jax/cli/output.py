"""Tables, progress bars and JSON for the commands."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

Figures = TypeVar("Figures")


def console() -> Console:
    """Returns standard output. A pipe or a file has no width to wrap at."""
    screen = Console(markup=False, highlight=False)
    return screen if screen.is_terminal else Console(markup=False, highlight=False, width=200)


def progress() -> Progress:
    """Returns a progress bar on standard error, which leaves nothing behind."""
    screen = Console(stderr=True)
    return Progress(
        console=screen, transient=True, disable=not screen.is_terminal, auto_refresh=False
    )


def reporter(bar: Progress) -> Callable[[str, float], None]:
    """Returns a function that shows what is under way, and what fraction of the work is done."""
    task = bar.add_task("", total=1)
    return lambda name, done: bar.update(task, description=name, completed=done, refresh=True)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    result = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    result.min_width = len(title)
    for row in rows:
        result.add_row(*row)
    return result


def megabytes(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"


def publish(figures: Figures, path: Path | None, show: Callable[[Figures], None]) -> None:
    """Shows the figures, and writes them to `path`. A path of `-` prints JSON and nothing else."""
    text = json.dumps(figures, indent=2)
    if path == Path("-"):
        print(text)
        return
    show(figures)
    if path:
        path.write_text(text + "\n")
