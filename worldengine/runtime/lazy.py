"""Values that are computed at most once: by their first reader, or ahead of it on a spare core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(thread_name_prefix="lazy")


class Lazy(Generic[T]):
    """The result of a pure function, so it does not matter when or on which thread that runs.

    Calling it gives the result. A reader waits for a computation that is under way and makes one
    that is not, so busy threads cannot hold it up. A failure is not kept: the next reader tries
    again. Once there is a result, the function and all that it refers to are let go.
    """

    _result: T

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute: Callable[[], T] | None = compute
        self._lock = Lock()

    def __call__(self) -> T:
        with self._lock:
            if self._compute:
                self._result, self._compute = self._compute(), None
        return self._result

    def start(self) -> Self:
        """Begin on another thread."""
        _THREADS.submit(self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the result itself."""
        return resolved, (self(),)


def resolved(value: T | Lazy[T]) -> T:
    return value() if isinstance(value, Lazy) else value
