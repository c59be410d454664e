"""`preview`: no network. The cloud is re-projected, and a mirrored photo fills the rest."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera, make_pose
from worldengine.generators.base import Clip, Request, Runtime, Work, finish
from worldengine.generators.surround import Surround
from worldengine.memory.canvas import lay_over, soften_gaps
from worldengine.memory.cloud import Cloud
from worldengine.memory.patch import Patch
from worldengine.registry import ModelSpec
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot

_PLANT_AT_SHARE = 0.6
"""When this much of the view is mostly surround, the surround joins the world."""


class Preview:
    identity = "preview-1"
    capacity = 32

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(4, "preview")

    def start(self, photo: Pixels, camera: Camera, settings: Settings) -> "PreviewRollout":
        return self.restore({}, camera, settings)

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> "PreviewRollout":
        return PreviewRollout(camera, bool(settings.memory), self._threads)


@dataclass
class PreviewRollout:
    """All that it knows is in the cloud, so it has nothing to store."""

    camera: Camera
    memory: bool
    threads: Executor
    surround: Surround | None = None

    def step(self, request: Request) -> Work[Clip]:
        yield from ()
        started = perf_counter()
        here, *path = request.poses
        self.surround = self.surround or Surround(request.cloud, self.camera)
        if self.memory:
            cloud = _grown(request.cloud, self.surround, here, path[-1], self.camera)
        else:
            cloud = Cloud((Patch.cut(request.frame, request.depth, here, self.camera),))
        views = list(self.threads.map(partial(draw, cloud, self.surround, self.camera), path))
        return Clip(
            np.stack([frame for frame, _ in views]),
            depth=views[-1][1],
            cloud=cloud if self.memory else None,
            timings={"render": perf_counter() - started},
        )

    def snapshot(self) -> Snapshot:
        return {}

    def close(self) -> None:
        self.surround = None


def _grown(cloud: Cloud, surround: Surround, here: Pose, there: Pose, camera: Camera) -> Cloud:
    """Plant the surround about the photo when it is first needed, then wherever it is outwalked."""

    probe = camera.resized(52, 30)

    def blank_share(pose: Pose) -> float:
        return float((cloud.render(pose, probe, bridged=True).canvas.clarity < 0.5).mean())

    if len(cloud.patches) == 1:
        return surround.plant(cloud, np.zeros(3)) if blank_share(there) else cloud
    return surround.plant(cloud, here[:3, 3]) if blank_share(here) > _PLANT_AT_SHARE else cloud


def draw(
    cloud: Cloud, surround: Surround, camera: Camera, pose: Pose, fading: bool = True
) -> tuple[Pixels, Depth]:
    """A whole frame: the cloud, dissolving where it fades into what lies behind it."""
    render = cloud.render(pose, camera, bridged=True, fading=fading)
    clarity = render.canvas.clarity
    soften_gaps(render.colour, render.canvas.gap)
    unclear = clarity < 1
    rows, columns = np.flatnonzero(unclear.any(1)), np.flatnonzero(unclear.any(0))
    if not len(rows):
        return render.colour, render.depth

    top, bottom, left, right = map(int, (rows[0], rows[-1] + 1, columns[0], columns[-1] + 1))
    window = replace(
        camera, width=right - left, height=bottom - top, cx=camera.cx - left, cy=camera.cy - top
    )
    if fading and clarity[unclear].any():
        colour, depth = draw(cloud, surround, window, pose, fading=False)
    else:
        colour, depth = surround.render(pose, window)
    lay_over(render.colour, clarity, colour, top, left)
    inside = np.s_[top:bottom, left:right]
    np.copyto(render.depth[inside], depth, where=clarity[inside] <= 0.5)
    return render.colour, render.depth


def load(spec: ModelSpec, runtime: Runtime) -> Preview:
    """Takes one step in a tiny world, so that Numba compiles now and not for the first user."""
    preview, camera = Preview(), Camera.centred(32, 32)
    image, depth = np.zeros((32, 32, 3), np.uint8), np.ones((32, 32), np.float32)
    poses = np.stack([np.eye(4), make_pose(yaw_deg=90)])
    request = Request(1, "", poses, image, depth, Cloud.of_photo(image, depth, camera))
    finish(preview.start(image, camera, Settings(memory=False)).step(request))
    return preview
