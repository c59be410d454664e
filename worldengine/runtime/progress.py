"""Progress of long work: told to a callback, drawn on a terminal, or written as lines to a log."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Event, Thread
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress as Bar
from rich.progress import Task, TextColumn

from worldengine.runtime.context import Progress

T = TypeVar("T")

LINE_EVERY_S = 5.0


class Meter:
    """Call it with each further amount done. What it reports never passes the total."""

    def __init__(self, total: int, show: Callable[[int, str], None]) -> None:
        self._total, self._show, self._done = total, show, 0

    def __call__(self, amount: int = 1, note: str = "") -> None:
        """`note`, such as the latest loss, is shown beside the amount."""
        self.reach(self._done + amount, note)

    def reach(self, done: int, note: str = "") -> None:
        self._done = min(done, self._total)
        self._show(self._done, note)


@contextmanager
def reporting(progress: Progress | None, what: str, total: int) -> Iterator[Meter]:
    """Tells `progress` how far the work is, or without one shows it on standard error."""
    if progress is None:
        with _shown(what, total) as show:
            yield Meter(total, show)
    else:
        progress(what, 0, total)
        yield Meter(total, lambda done, _: progress(what, done, total))


def tracked(items: Collection[T], what: str) -> Iterator[T]:
    """The items, with the share that has been handled shown on standard error."""
    with reporting(None, what, len(items)) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def _shown(what: str, total: int) -> Iterator[Callable[[int, str], None]]:
    console = Console(stderr=True)
    title, note = (
        TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[note]")
    )
    columns = title, *Bar.get_default_columns()[1:], note
    bar = Bar(*columns, console=console, transient=True, disable=not console.is_interactive)
    task = bar.add_task(what, total=total, note="")
    with bar if console.is_interactive else _lines(bar.tasks[0]):
        yield lambda done, note: bar.update(task, completed=done, note=note)


@contextmanager
def _lines(task: Task) -> Iterator[None]:
    """Writes by the clock, so that one step of many minutes does not look like a hang."""
    finished = Event()

    def write() -> None:
        while not finished.wait(LINE_EVERY_S):
            elapsed = timedelta(seconds=int(task.elapsed or 0))
            line = f"{task.description}: {int(task.percentage)}% after {elapsed}"
            print(f"{line} {task.fields['note']}".rstrip(), file=sys.stderr, flush=True)

    Thread(target=write, name="progress", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
