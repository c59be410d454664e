"""`preview`: no network. The photo is re-projected, and its mirror images fill the rest."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np

from worldengine.arrays import Depth, Floats, Pixels, Pose
from worldengine.camera import Camera, make_pose
from worldengine.family import Generator, ModelSpec, Rollout, StepInput, StepOutput, Work
from worldengine.geometry.canvas import lay_over, soften_gaps
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.patch import Patch
from worldengine.models.preview.places import Places, with_new_place
from worldengine.models.preview.surround import Surround
from worldengine.runtime.context import Runtime
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot, pack, unpack

_CRACKS_SHARE = 0.01


class Preview(Generator):
    identity = "preview-1"

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(4, "preview")

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> "PreviewRollout":
        centres_N3 = unpack(snapshot["places"])["centres"] if snapshot else np.zeros((1, 3))
        return PreviewRollout(camera, settings, self._threads, centres_N3)


@dataclass
class PreviewRollout(Rollout):
    camera: Camera
    settings: Settings
    threads: Executor
    centres_N3: Floats
    """Of the places, the photo's first."""
    scenery: tuple[Surround, Places] | None = None
    """Made from the photo, at the first step."""

    def step(self, request: StepInput) -> Work[StepOutput]:
        yield from ()
        started = perf_counter()
        self.scenery = self.scenery or (made := Surround(request.cloud, self.camera), Places(made))
        if self.settings.memory:
            clip = self._through_places(request, *self.scenery)
        else:
            here, camera = request.poses[0], self.camera
            last_frame = Cloud((Patch.cut(request.frame, request.depth, here, camera),))
            frames, depth = self._film(last_frame, self.scenery[0], request.poses[1:])
            clip = StepOutput(frames, depth=depth)
        return replace(clip, timings={"render": perf_counter() - started})

    def snapshot(self) -> Snapshot:
        return {"places": pack(centres=self.centres_N3)}

    def close(self) -> None:
        self.scenery = None

    def _through_places(self, request: StepInput, surround: Surround, places: Places) -> StepOutput:
        cloud, centres_N3, path = request.cloud, self.centres_N3, request.poses[1:]
        here, there = request.poses[[0, -1], :3, 3]
        if self.settings.collision:  # the walls that stop the walker are the first place's
            left = entered = centres_N3[0]
        else:
            left, entered = places.find(centres_N3, here), places.find(centres_N3, there)

        if len(cloud.patches) == 1 and (entered is None or self._sees_past(cloud, path[-1])):
            cloud = surround.with_photo
        if entered is None:
            way = (there - here) / max(np.linalg.norm(there - here), 1e-9)
            centres_N3 = with_new_place(centres_N3, there, way)
            entered = centres_N3[-1]
            cloud = surround.added_ahead(cloud, entered, way)

        frames, depth = self._film(surround.with_photo, surround, make_pose(-entered) @ path)
        if left is not None and (left != entered).any() and len(path) > 1:
            old, _ = self._film(surround.with_photo, surround, make_pose(-left) @ path[:-1])
            _dissolve(old, frames)
        return StepOutput(
            frames,
            accept=partial(setattr, self, "centres_N3", centres_N3),
            depth=depth,
            cloud=cloud,
            guide=frames[-1] if entered.any() else None,
        )

    def _sees_past(self, photo: Cloud, pose: Pose) -> bool:
        return bool(photo.render(pose, self.camera.resized(52, 30), bridged=True).blank.any())

    def _film(self, cloud: Cloud, surround: Surround, path: Pose) -> tuple[Pixels, Depth]:
        """The frames, and the last one's depth."""
        views = list(self.threads.map(partial(_draw, cloud, surround, self.camera), path))
        return np.stack([frame for frame, _ in views]), views[-1][1]


def _dissolve(old: Pixels, frames: Pixels) -> None:
    """Ease `frames` in over `old`. The last is left pure, since the walker may stop on it."""
    for number, beneath in enumerate(old):
        share = np.sin(np.pi / 2 * (number + 1) / len(frames)) ** 2
        lay_over(frames[number], np.full(beneath.shape[:2], share, np.float32), beneath)


def _draw(cloud: Cloud, surround: Surround, camera: Camera, pose: Pose) -> tuple[Pixels, Depth]:
    """A whole frame: the cloud, and the surround wherever that shows nothing."""
    render = cloud.render(pose, camera, bridged=True)
    soften_gaps(render.colour, render.canvas.gap)
    rows, columns = np.divmod(np.flatnonzero(render.blank), camera.width)
    if len(rows):
        # A few cracks are not worth a second frame at full size.
        cell = 8 if len(rows) < _CRACKS_SHARE * render.depth.size else 1
        coarse = camera.resized(camera.width // cell, camera.height // cell)
        colour, depth = surround.render(pose, coarse)
        behind = rows * coarse.height // camera.height, columns * coarse.width // camera.width
        render.colour[rows, columns], render.depth[rows, columns] = colour[behind], depth[behind]
    return render.colour, render.depth


def load(spec: ModelSpec, runtime: Runtime) -> Preview:
    return Preview()
