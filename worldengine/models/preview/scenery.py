"""The one fixed scene that `preview` draws: what the user gave, and the surround beyond it."""

from functools import cached_property, partial

import numpy as np

from worldengine.arrays import Depth, Mask, Pose
from worldengine.camera import Camera
from worldengine.family import StepOutput
from worldengine.geometry.canvas import lay_over, soften_gaps
from worldengine.geometry.cloud import Cloud, Render
from worldengine.geometry.depth.base import FAR_M
from worldengine.geometry.patch import Patch
from worldengine.models.preview.edge import Edge
from worldengine.models.preview.surround import Surround
from worldengine.runtime.lazy import Lazy

_CRACKS_SHARE = 0.01
DEPTH_TOLERANCE = 0.02
_SAME_SURFACE = 0.15
_VIEWPOINT_SPACING_M = 0.5


class Scenery:
    """Follows from a cloud's real patches alone, so it is never stored. Parts are made on use."""

    def __init__(self, real: Cloud, camera: Camera) -> None:
        self.real, self.camera = real, camera

    @cached_property
    def surround(self) -> Surround:
        return Surround(self.real.patches[0], self.camera)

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

    def film(self, path: Pose, tolerance: float = DEPTH_TOLERANCE) -> StepOutput:
        """The scene from each pose."""
        views = self._pictures(self.cloud, path, tolerance, travelling=False)
        return StepOutput(
            np.stack([view.colour for view in views]),
            depth=_depth(views[-1]),
            cloud=self.cloud,
            geometry=lambda frame: self._geometry(path[frame], tolerance),
        )

    def film_from(self, last_frame: Patch, path: Pose) -> StepOutput:
        """With no memory: only the last frame, in a surround that travels with the camera."""
        views = self._pictures(Cloud((last_frame,)), path, np.inf, travelling=True)
        return StepOutput(np.stack([view.colour for view in views]), depth=views[-1].depth)

    def _pictures(
        self, cloud: Cloud, path: Pose, tolerance: float, travelling: bool
    ) -> list[Render]:
        views = [
            Lazy(partial(self._picture, cloud, pose, tolerance, travelling)).start()
            for pose in path
        ]
        return [view() for view in views]

    def _picture(self, cloud: Cloud, pose: Pose, tolerance: float, travelling: bool) -> Render:
        """Where `cloud` shows nothing stands the surround: unless it travels, as far as the sky."""
        render, camera = cloud.render(pose, self.camera, True, True, tolerance), self.camera
        if cloud.is_clip:
            _blend_second_view(render, cloud, pose, camera)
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

    def _geometry(self, pose: Pose, tolerance: float) -> tuple[Depth, Mask]:
        """The depth of a picture, and which of its pixels show what the user gave."""
        render = self.cloud.render(pose, self.camera, True, False, tolerance)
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
