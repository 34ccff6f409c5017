"""Progress on standard error: a bar on a terminal, and a line for each step in a log."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Item = TypeVar("Item")


def with_progress(items: Sequence[Item], name: Callable[[Item], str]) -> Iterator[Item]:
    console = Console(stderr=True, highlight=False, markup=False)
    # Drawn only between items: a refreshing thread would disturb the timings.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, description=name(item), completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"[{done + 1}/{len(items)}] {name(item)}")
            yield item
