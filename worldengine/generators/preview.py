"""`preview`: no network. The cloud is re-projected, and a mirrored photo fills the rest."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera, make_pose
from worldengine.generators.base import Clip, Request, Runtime, Work, finish
from worldengine.generators.surround import Surround
from worldengine.memory.cloud import Cloud
from worldengine.memory.paint import lay_over, soften_gaps
from worldengine.memory.patch import Patch
from worldengine.registry import ModelSpec
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot

_PLANT_AT_SHARE = 0.45
"""When this much of the view is only surround, the surround joins the world."""


class Preview:
    identity = "preview-1"
    capacity = 32

    def start(self, photo: Pixels, camera: Camera, settings: Settings) -> "PreviewRollout":
        return PreviewRollout(camera, bool(settings.memory))

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> "PreviewRollout":
        return PreviewRollout(camera, bool(settings.memory))


@dataclass
class PreviewRollout:
    """All that it knows is in the cloud, so it has nothing to store."""

    camera: Camera
    memory: bool
    _surround: Surround | None = None

    def step(self, request: Request) -> Work[Clip]:
        yield from ()
        started = perf_counter()
        here, *path = request.poses
        cloud = request.cloud
        if not self.memory:
            cloud = Cloud((Patch.cut(request.frame, request.depth, here, self.camera),))
        else:
            cloud = self._grown(cloud, here, path[-1])
        frames, depth = [], request.depth
        for pose in path:
            frame, depth = self._draw(cloud, request.cloud, pose)
            frames.append(frame)
        timings = {"render": perf_counter() - started}
        return Clip(
            np.stack(frames), depth=depth, cloud=cloud if self.memory else None, timings=timings
        )

    def snapshot(self) -> Snapshot:
        return {}

    def close(self) -> None:
        self._surround = None

    def _grown(self, cloud: Cloud, here: Pose, there: Pose) -> Cloud:
        """Plant the surround about the photo when first needed, then wherever it is left behind."""

        def blank_share(pose: Pose) -> float:
            return float(
                (cloud.render(pose, self.camera.resized(52, 30)).canvas.clarity < 0.5).mean()
            )

        if len(cloud.patches) == 1:
            if blank_share(there) > 0:
                return self._surround_of(cloud).plant(cloud, np.zeros(3))
        elif blank_share(here) > _PLANT_AT_SHARE:
            return self._surround_of(cloud).plant(cloud, here[:3, 3])
        return cloud

    def _draw(self, cloud: Cloud, world: Cloud, pose: Pose) -> tuple[Pixels, Depth]:
        render = cloud.render(pose, self.camera)
        colour, clarity = render.colour, render.canvas.clarity
        soften_gaps(colour, render.canvas.gap)
        if clarity.min() == 1:
            return colour, render.depth
        beneath = self._surround_of(world).render(pose, self.camera)
        lay_over(colour, clarity, beneath.colour)
        return colour, np.where(clarity > 0.5, render.depth, beneath.depth)

    def _surround_of(self, world: Cloud) -> Surround:
        if self._surround is None:
            photo = Cloud(world.patches[:1]).render(np.eye(4), self.camera)
            self._surround = Surround(photo.colour, photo.depth, self.camera)
        return self._surround


def load(spec: ModelSpec, runtime: Runtime) -> Preview:
    """Takes one step in a tiny world, so that Numba compiles now and not for the first user."""
    camera = Camera.centred(32, 32)
    image, depth = np.zeros((32, 32, 3), np.uint8), np.ones((32, 32), np.float32)
    poses = np.stack([np.eye(4), make_pose(yaw_deg=90)])
    request = Request(1, "", poses, image, depth, Cloud.of_photo(image, depth, camera))
    finish(PreviewRollout(camera, memory=False).step(request))
    return Preview()
