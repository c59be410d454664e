"""What a depth source is."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from worldengine.arrays import Depth, Pixels
from worldengine.camera import Camera
from worldengine.runtime.lazy import Lazy, resolved

NEAR_M = 1e-4
FAR_M = 1e4
"""The sky is this far."""

EYE_HEIGHT_M = 1.6


@dataclass(frozen=True)
class Estimate:
    lazy_depth: Depth | Lazy[Depth]
    """Complete and finite, for the camera that was given. Only what cannot fail is left lazy."""
    focal_px: float | None = None
    """The source's own opinion of the focal length, if it has one."""

    @property
    def depth(self) -> Depth:
        return resolved(self.lazy_depth)

    def refocused(self, given: Camera, focal_px: float) -> Depth:
        """A thing of known size and picture height is further off through a longer lens."""
        return np.asarray(self.depth * (focal_px / given.fx), np.float32).clip(NEAR_M, FAR_M)


class DepthSource(Protocol):
    name: str

    def estimate(self, image: Pixels, camera: Camera) -> Estimate: ...
