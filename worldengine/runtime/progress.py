"""Progress of slow loading, told to the runtime or drawn on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bar

from worldengine.runtime.context import Progress


@contextmanager
def reporting(progress: Progress | None, what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each further amount done."""
    if progress is None:
        console = Console(stderr=True)
        with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(what, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(what, done, total)

    advance(0)
    yield advance
