"""The one fixed scene that `preview` draws: what the user gave, and the surround beyond it."""

from functools import cached_property, partial

import numpy as np

from worldengine.arrays import Depth, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.family import REVISION, StepOutput
from worldengine.geometry.canvas import lay_over, soften_gaps
from worldengine.geometry.cloud import Cloud, Render
from worldengine.geometry.depth.base import FAR_M
from worldengine.geometry.patch import Patch
from worldengine.models.preview.edge import Edge
from worldengine.models.preview.surround import Surround
from worldengine.runtime.lazy import Lazy

_CRACKS_SHARE = 0.01
_DEPTH_TOLERANCE = 0.02
_SHARPEST_MIRROR = 1280
"""The surround of a wider frame is made as for this width, and so always fits in the cloud."""
_SAME_SURFACE = 0.15
_VIEWPOINT_SPACING_M = 0.5


class Scenery:
    """Follows from a cloud's real patches alone, so it is never stored. Parts are made on use."""

    def __init__(self, real: Cloud, camera: Camera, revision: int = REVISION) -> None:
        self.real, self.camera, self.revision = real, camera, revision
        self._tolerance = _DEPTH_TOLERANCE if revision else np.inf

    @cached_property
    def surround(self) -> Surround:
        width = min(self.camera.width, _SHARPEST_MIRROR) if self.revision else self.camera.width
        return Surround(self.real.patches[0], width)

    @cached_property
    def cloud(self) -> Cloud:
        return self.surround.around(self.real)

    @cached_property
    def edge(self) -> Edge:
        viewpoints = [self.real.patches[0].pose[:3, 3]]
        for patch in self.real.patches:
            if np.linalg.norm(patch.pose[:3, 3] - viewpoints, axis=1).min() > _VIEWPOINT_SPACING_M:
                viewpoints.append(patch.pose[:3, 3])
        return Edge(self.cloud, np.array(viewpoints))

    def film(self, path: Pose) -> StepOutput:
        """The scene from each pose."""
        frames, last = self._pictures(self.cloud, path, travelling=False)
        return StepOutput(
            frames,
            depth=_depth(last),
            cloud=self.cloud,
            geometry=lambda frame: self._geometry(path[frame]),
        )

    def film_from(self, last_frame: Patch, path: Pose) -> StepOutput:
        """With no memory: only the last frame, in a surround that travels with the camera."""
        frames, last = self._pictures(Cloud((last_frame,)), path, travelling=True)
        return StepOutput(frames, depth=last.depth)

    def _pictures(self, cloud: Cloud, path: Pose, travelling: bool) -> tuple[Pixels, Render]:
        """The frames, drawn on all cores, and the last one's render."""
        frames = np.empty((len(path), self.camera.height, self.camera.width, 3), np.uint8)
        draw = partial(self._picture, cloud, travelling)
        views = [Lazy(partial(draw, *view)).start() for view in zip(path, frames, strict=True)]
        return frames, [view() for view in views][-1]

    def _picture(self, cloud: Cloud, travelling: bool, pose: Pose, frame: Pixels) -> Render:
        """Where `cloud` shows nothing stands the surround: unless it travels, as far as the sky."""
        camera = self.camera
        render = cloud.render(pose, camera, True, depth_tolerance=self._tolerance, into=frame)
        if cloud.is_clip:
            _blend_second_view(render, cloud, pose, camera)
        if render.canvas.gap.any():
            soften_gaps(render.colour, render.canvas.gap)
        rows, columns = np.divmod(np.flatnonzero(render.blank), camera.width)
        if len(rows):
            # A few cracks are not worth a second frame at full size.
            cell = 8 if len(rows) < _CRACKS_SHARE * render.blank.size else 1
            coarse = camera.resized(max(camera.width // cell, 1), max(camera.height // cell, 1))
            behind = rows * coarse.height // camera.height, columns * coarse.width // camera.width
            backdrop = self.surround.backdrop(pose, coarse).canvas
            render.colour[rows, columns] = backdrop.colour[behind]
            if travelling:
                render.canvas.w[rows, columns] = backdrop.w[behind]
        return render

    def _geometry(self, pose: Pose) -> tuple[Depth, Mask]:
        """The depth of a picture, and which of its pixels show what the user gave."""
        render = self.cloud.render(pose, self.camera, True, False, self._tolerance)
        real = np.array([*(patch.real for patch in self.cloud.patches), False])
        return _depth(render), real[render.canvas.owner] & ~render.canvas.gap


def _blend_second_view(render: Render, cloud: Cloud, pose: Pose, camera: Camera) -> None:
    """Fade from one view of a clip to the next, or the picture would jump half-way between."""
    separations = np.append(cloud.separations(pose), np.inf) + 1e-6
    nearest = np.argsort(separations, kind="stable")[:3]
    # Less the third's, so that a view has no weight left when another takes its place.
    weights = 1 / separations[nearest[:2]] - 1 / separations[nearest[2]]
    if weights[1] <= weights[0] / 255:
        return
    other, w = Cloud((cloud.patches[nearest[1]],)).render(pose, camera), render.canvas.w
    same_surface = np.abs(other.canvas.w - w) < _SAME_SURFACE * w
    share = same_surface * np.float32(weights[1] / weights.sum())
    lay_over(render.colour, 1 - share, other.colour)


def _depth(render: Render) -> Depth:
    """Of fixed surfaces only, so that it agrees from any two poses."""
    canvas = render.canvas
    inverse: Depth = np.where(canvas.gap, canvas.bridge, canvas.w)
    return np.reciprocal(inverse.clip(1 / FAR_M, out=inverse), out=inverse)
