"""What the models of one engine share: its options, and whatever is loaded only once."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple, TypeVar

from worldengine.errors import GroupLost
from worldengine.settings import Options

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Told what is loading, how much of it is done, and the total."""
OnLoss = Callable[[GroupLost], None]
"""Told, on any thread and before any call fails, that the engine's group of devices is lost."""


class GpuNeeds(NamedTuple):
    """Of all the large models that share a device."""

    models: int = 1
    least_gb: float = 0
    """The smallest GPU that holds them."""
    roomy_gb: float = 0
    """The smallest that holds them without trading speed for memory."""


@dataclass(frozen=True)
class Runtime:
    """What the generators of one engine have in common."""

    options: Options
    progress: Progress | None = None
    """Without one, loading draws a bar on the terminal."""
    needs: GpuNeeds = field(default_factory=GpuNeeds)
    on_loss: OnLoss | None = None
    closing: ExitStack = field(default_factory=ExitStack)
    """What to end when the engine closes."""
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _locks: dict[Hashable, Lock] = field(default_factory=dict)

    def has(self, key: Hashable) -> bool:
        return key in self._shared

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build once for each key, so that models share their frozen encoders."""
        with self._locks.setdefault(key, Lock()):
            if key not in self._shared:
                self._shared[key] = build()
        value: T = self._shared[key]
        return value
