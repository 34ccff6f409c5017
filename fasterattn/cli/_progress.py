"""Progress on standard error: a bar on a terminal, and a line for each step in a log."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Item = TypeVar("Item")


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function to call with the number of items done, and what is being done now."""
    console = Console(stderr=True, highlight=False, markup=False)
    # Drawn only between steps: a refreshing thread would disturb the timings.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=total)

        def show(done: int, step: str) -> None:
            progress.update(task, description=step, completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"[{done + 1}/{total}] {step}")

        yield show


def with_progress(items: Sequence[Item], name: Callable[[Item], str]) -> Iterator[Item]:
    with progress_bar(len(items)) as show:
        for done, item in enumerate(items):
            show(done, name(item))
            yield item
