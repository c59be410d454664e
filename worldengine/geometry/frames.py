"""The depth of each frame of a step, and which of its pixels show what the user gave."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from worldengine.arrays import Depth, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.fusion import SEEN_THROUGH, align
from worldengine.runtime.lazy import Lazy, resolved

Geometry = tuple[Depth, Mask]


@dataclass(frozen=True)
class StepGeometry:
    """Works out a frame's geometry when asked, and keeps none of it."""

    camera: Camera
    cloud: Cloud
    """After the step."""
    drawn: Callable[[int], Geometry] | None = None
    """The model's own answer, if it has one."""
    estimator: DepthSource | None = None
    """Of the model's frames. Without one, the depth between steps is the cloud's."""
    scale: float | Lazy[float] = 1.0
    """Of the last frame's estimate, for frames that share too little with the cloud."""

    def of(
        self, index: int, frame: Pixels, pose: Pose, depth: Depth | Lazy[Depth] | None
    ) -> Lazy[Geometry]:
        """Call it on the thread that steps, as it may start a network. Any thread can finish it."""
        if drawn := self.drawn:
            return Lazy(lambda: drawn(index))
        estimate = None
        if depth is None and self.estimator:
            estimate = self.estimator.estimate(frame, self.camera)

        def finish() -> Geometry:
            if depth is not None:
                depth_HW = resolved(depth)
            else:
                known = self.cloud.render(pose, self.camera, coloured=False)
                depth_HW = known.depth * known.seen
                if estimate:
                    scale = align(estimate.depth, known, resolved(self.scale))
                    depth_HW = estimate.depth * np.float32(scale)
            real = self.cloud.real().render(pose, self.camera, coloured=False)
            return depth_HW, real.seen & (real.depth < SEEN_THROUGH * depth_HW)

        return Lazy(finish)
