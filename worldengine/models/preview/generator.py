"""`preview`: no network. The photo is re-projected, and its mirror images fill the rest."""

from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np

from worldengine.arrays import Floats, Pose
from worldengine.camera import Camera, make_pose
from worldengine.family import REVISION, Generator, ModelSpec, Rollout, StepInput, StepOutput, Work
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.patch import Patch
from worldengine.geometry.sliding import Barrier
from worldengine.models.preview.places import Places, dissolve
from worldengine.models.preview.scenery import Scenery
from worldengine.runtime.context import Runtime
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot, pack, unpack


class Preview(Generator):
    identity = "preview-1"

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        centres_N3 = unpack(snapshot["places"])["centres"] if snapshot else None
        return PreviewRollout(camera, settings, centres_N3)


@dataclass
class PreviewRollout(Rollout):
    """With `memory`, a frame follows from the cloud and its pose alone."""

    camera: Camera
    settings: Settings
    centres_N3: Floats | None
    """Of the `Places` in a world that release 0.1.0 stored, until its first new step."""
    scenery: Scenery | None = None

    def edge(self, cloud: Cloud, pose: Pose) -> Barrier:
        return self._scenery_at(cloud, pose).edge

    def step(self, request: StepInput) -> Work[StepOutput]:
        yield from ()
        started, here, path = perf_counter(), request.poses[0], request.poses[1:]
        scenery, centres_N3 = self._scenery_at(request.cloud, here, request.revision), None
        if not self.settings.memory:
            clip = scenery.film_from(
                Patch.cut(request.frame, request.depth, here, self.camera), path
            )
        elif request.revision or self.settings.collision:
            clip = scenery.film(path)
        else:
            places = self._places(scenery).reaching(here[:3, 3], path[-1, :3, 3])
            entered, centres_N3 = _shown_at(path[-1], places, scenery), places.centres_N3
            clip = entered.film(path)
            if entered is not scenery:
                dissolve(scenery.film(path).frames, clip.frames)
        accept = partial(setattr, self, "centres_N3", centres_N3)
        return replace(clip, accept=accept, timings={"render": perf_counter() - started})

    def snapshot(self) -> Snapshot:
        return {} if self.centres_N3 is None else {"places": pack(centres=self.centres_N3)}

    def close(self) -> None:
        self.scenery = None

    def _scenery_at(self, cloud: Cloud, pose: Pose, revision: int = REVISION) -> Scenery:
        if self.scenery is None or self.scenery.revision != revision:
            self.scenery = Scenery(cloud.real(), self.camera, revision)
        if self.centres_N3 is not None:
            self.scenery = _shown_at(pose, self._places(self.scenery), self.scenery)
        return self.scenery

    def _places(self, scenery: Scenery) -> Places:
        centres_N3 = np.zeros((1, 3)) if self.centres_N3 is None else self.centres_N3
        return Places(centres_N3, scenery.surround.outline())


def _shown_at(pose: Pose, places: Places, scenery: Scenery) -> Scenery:
    """`scenery`, moved to the place that holds `pose`."""
    centre, photo = places.find(pose[:3, 3]), scenery.real.patches[0]
    if centre is None or np.array_equal(centre, photo.pose[:3, 3]):
        return scenery
    return Scenery(
        Cloud((replace(photo, pose=make_pose(centre)),)), scenery.camera, scenery.revision
    )


def load(spec: ModelSpec, runtime: Runtime) -> Preview:
    return Preview()
