"""The interface between a world and whatever makes its frames.

Weights are shared and state is passed: a `Generator` serves any number of worlds, and each
world has a `Rollout` of its own.
"""

from collections.abc import Callable, Hashable
from collections.abc import Generator as Coroutine
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, Protocol, TypeVar, runtime_checkable

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.memory.cloud import Cloud
from worldengine.registry import ModelSpec
from worldengine.settings import Options, Settings
from worldengine.snapshot import Snapshot

T = TypeVar("T")

Work = Coroutine[None, None, T]
"""Work that pauses wherever other work may run, then returns a `T`."""

Progress = Callable[[str, int, int], None]
"""Told what is loading, how much of it is done, and the total."""


def finish(work: Work[T]) -> T:
    """Run `work` through its pauses."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        result: T = done.value
        return result


@dataclass(frozen=True)
class Request:
    """Where a world stands and where it is to go."""

    number: int
    """Of the step to make, from 1."""
    prompt: str
    poses: Pose
    """`[T + 1, 4, 4]`: the current pose, then one for each new frame."""
    frame: Pixels
    """The picture at the current pose."""
    depth: Depth
    """Its depth, complete, as its source gave it: not aligned to the cloud."""
    cloud: Cloud


@dataclass(frozen=True)
class Clip:
    """What a step made. The rollout is unchanged until `commit` is called."""

    frames: Pixels
    """`[T, H, W, 3]`, without the frame at the current pose."""
    commit: Callable[[], None] = lambda: None
    depth: Depth | None = None
    """Of the last frame, in the cloud's scale, if the generator knows it; else it is estimated."""
    cloud: Cloud | None = None
    """The cloud after this step, if the generator keeps it; else the last frame is added."""
    guide: Pixels | None = None
    """The last frame of the guide, for people to look at."""
    history: tuple[Pixels, ...] = ()
    """Thumbnails of the retrieved frames, best first."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds by stage."""


class Rollout(Protocol):
    """One world's share of a generator: caches, history, a GPU slot."""

    def step(self, request: Request) -> Work[Clip]:
        """Make the next frames. Failing or abandoning this leaves the rollout usable."""

    def snapshot(self) -> Snapshot:
        """What `Generator.restore` needs, at any step."""

    def close(self) -> None:
        """Give back what the rollout holds."""


class Generator(Protocol):
    identity: str
    """Names the weights and any approximation; a world resumes only on the same identity."""
    capacity: int
    """How many rollouts fit in memory at once. One more raises `AtCapacity`."""

    def start(self, photo: Pixels, camera: Camera, settings: Settings) -> Rollout: ...

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout: ...


@runtime_checkable
class Imaginer(Protocol):
    """A generator that can also start a world from a prompt alone."""

    def imagine(self, prompt: str, camera: Camera, settings: Settings) -> tuple[Pixels, Depth]: ...


@dataclass(frozen=True)
class Runtime:
    """What the generators of one engine have in common."""

    options: Options
    progress: Progress | None = None
    """Without one, loading draws a bar on the terminal."""
    large_models: int = 1
    """How many share the device's memory."""
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _locks: dict[Hashable, Lock] = field(default_factory=dict)

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build once for each key, so that models share their frozen encoders."""
        with self._locks.setdefault(key, Lock()):
            if key not in self._shared:
                self._shared[key] = build()
        value: T = self._shared[key]
        return value


Loader = Callable[[ModelSpec, Runtime], Generator]
