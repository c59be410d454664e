"""A rollout on a group: every member has its own, and the leader takes them through each step.

All run the same code on the same request, so they make the same exchanges and hold the same
history. The leader's alone gives the frames and the snapshots, which therefore do not depend on
the number of members.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from sys import maxsize

import numpy as np

from worldengine.camera import Camera
from worldengine.errors import CheckpointMismatch, GroupLost
from worldengine.family import Generator, Rollout, StepInput, StepOutput, Work
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.patch import Patch
from worldengine.runtime.context import Runtime
from worldengine.runtime.parallel.group import Group, Shared, open_group
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot


class Lockstep:
    """The followers' copies of the leader's generator, each made by `load` from its runtime."""

    def __init__(self, ours: Generator, load: Callable[[Runtime], Generator], runtime: Runtime):
        self._group = group = open_group(runtime)
        arguments = load, group.runtime, ours.identity
        self._generator = group.share(ours, _load, *arguments, background=True)

    def run(self, function: Callable[..., None], *arguments: object) -> None:
        """Call `function` with every member's generator and these arguments."""
        self._group.run(function, self._generator, *arguments)

    def lead(
        self, ours: Rollout, snapshot: Snapshot, camera: Camera, settings: Settings, geometry: bool
    ) -> Rollout:
        """Have the followers restore the same rollout as `ours`. With `geometry` it reads depth."""
        arguments = self._generator, snapshot, camera, settings
        replica = self._group.share(Replica(ours), _restore, *arguments)
        reads_cloud = settings.memory or settings.text_on_unseen
        return LockstepRollout(self._group, replica, reads_cloud, geometry)


def _load(load: Callable[[Runtime], Generator], runtime: Runtime, identity: str) -> Generator:
    generator = load(runtime)
    if generator.identity != identity:
        raise CheckpointMismatch(
            f"It has {generator.identity}, and the leader has {identity}. Use GPUs of one kind."
        )
    generator.capacity = maxsize  # the leader, which holds the most, decides what fits
    return generator


def _restore(
    generator: Generator, snapshot: Snapshot, camera: Camera, settings: Settings
) -> "Replica":
    return Replica(generator.restore(snapshot, camera, settings))


class Replica:
    """One member's rollout, with the step in hand. A new step replaces an abandoned one."""

    def __init__(self, rollout: Rollout):
        self.rollout = rollout
        self.patches: dict[int, Patch] = {}
        self._work: Work[StepOutput]
        self._accept: Callable[[], None] | None = None

    def begin(self, request: StepInput, cloud: list[int], new: dict[int, Patch]) -> None:
        known = self.patches | new
        self.patches, self._accept = {key: known[key] for key in cloud}, None
        self._work = self.rollout.step(replace(request, cloud=Cloud(tuple(self.patches.values()))))

    def advance(self) -> StepOutput | None:
        """Run until the next pause, or to the end."""
        try:
            next(self._work)
        except StopIteration as done:
            output: StepOutput = done.value
            self._accept = output.accept
            return output
        return None

    def accept(self) -> None:
        accept, self._accept = self._accept, None
        assert accept is not None
        accept()

    def close(self) -> None:
        self.rollout.close()


class LockstepRollout(Rollout):
    """The leader's `Rollout`.

    It waits for and sends the depth and the cloud only if they are read, and of the cloud only
    the new patches.
    """

    def __init__(
        self, group: Group, replica: Shared[Replica], reads_cloud: bool, reads_depth: bool
    ):
        self._group, self._replica = group, replica
        self._reads_cloud, self._reads_depth = reads_cloud, reads_depth

    def step(self, request: StepInput) -> Work[StepOutput]:
        run, replica = self._group.run, self._replica
        patches = {id(p): p for p in request.cloud.patches} if self._reads_cloud else {}
        new = {key: patch for key, patch in patches.items() if key not in replica.value.patches}
        depth = request.depth if self._reads_depth else np.empty(0, np.float32)
        sent = replace(request, lazy_depth=depth, cloud=Cloud(()))
        run(Replica.begin, replica, sent, [*patches], new)
        while (output := run(Replica.advance, replica)) is None:
            yield
        return replace(output, accept=self._accept)

    def snapshot(self) -> Snapshot:
        return self._replica.value.rollout.snapshot()

    def close(self) -> None:
        with suppress(GroupLost):
            self._group.run(Replica.close, self._replica)

    def _accept(self) -> None:
        ours = self._replica.value
        before = copy(ours.rollout)  # accepting replaces a rollout's state, and changes none of it
        try:
            self._group.run(Replica.accept, self._replica)
        except GroupLost:
            ours.rollout = before  # the step fails, so the snapshot must not hold it
            raise
