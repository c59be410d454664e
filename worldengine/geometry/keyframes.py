"""Keeping the cloud up to date beside the steps, with no more work than its readers need.

A world's cloud is its last keyframe's with the newest view fused in. That fusion is lazy: it is
never computed if nobody reads the cloud before the next view takes its place. Which views become
keyframes follows from their poses alone, so no result depends on timing or on who reads what.
"""

from dataclasses import dataclass

import numpy as np

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera, invert
from worldengine.geometry.cloud import Cloud, LazyCloud, Render
from worldengine.geometry.fusion import align, remember
from worldengine.runtime.lazy import Lazy, resolved

REACH_M = 4.0


@dataclass(frozen=True)
class Keyframe:
    """A view that stays in the cloud, and the cloud as it stood with that view."""

    pose: Pose
    depth_scale: float | Lazy[float]
    cloud: Cloud

    def reaches(self, pose: Pose, camera: Camera) -> bool:
        """Whether the view from `pose` is near, and still has this one's direction in its frame."""
        T_camera_keyframe = invert(pose) @ self.pose
        pixel = camera.project(T_camera_keyframe[:3, 2])
        in_frame = (pixel > 0) & (pixel < (camera.width, camera.height))
        return bool(in_frame.all() and np.linalg.norm(T_camera_keyframe[:3, 3]) < REACH_M)


class Fusion:
    """Fuses the view from `pose` into a keyframe's cloud. Nothing is computed until it is read."""

    def __init__(self, keyframe: Keyframe, pose: Pose, camera: Camera) -> None:
        self._keyframe, self._pose, self._camera = keyframe, pose, camera
        self.known: Lazy[Render] = Lazy(lambda: keyframe.cloud.render(pose, camera, coloured=False))
        """What the keyframe's cloud shows from there."""

    def scale(self, depth: Depth | Lazy[Depth]) -> Lazy[float]:
        """The factor that brings the view's depth to the cloud's scale."""
        fallback = self._keyframe.depth_scale
        return Lazy(lambda: align(resolved(depth), self.known(), resolved(fallback)))

    def cloud(
        self,
        frame: Pixels,
        depth: Depth | Lazy[Depth],
        scale: float | Lazy[float],
        replaying_0_1: bool = False,
    ) -> Cloud:
        """The cloud with the view in it."""
        before, aligned = self._keyframe.cloud, scaled(depth, scale)
        view = self._pose, self._camera
        return LazyCloud(
            lambda: remember(before, frame, aligned(), *view, self.known(), replaying_0_1)
        )


def scaled(depth: Depth | Lazy[Depth], scale: float | Lazy[float]) -> Lazy[Depth]:
    return Lazy(lambda: resolved(depth) * np.float32(resolved(scale)))
