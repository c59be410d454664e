"""Pictures that the user gave, with their cameras and perhaps their depth."""

from dataclasses import astuple, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Floats, Mask, Pixels, Pose
from worldengine.camera import Camera

_METRES_PER_RAD = 1.0


@dataclass(frozen=True)
class PosedImage:
    image: Pixels
    camera: Camera
    depth: Depth | None = None
    """0 where it is unknown."""
    pose: Pose = field(default_factory=lambda: np.eye(4))
    keep: Mask | None = None
    """The pixels that were really seen, if not all were."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        named = vars(self) | {"camera": np.array(astuple(self.camera), np.float64)}
        return {name: array for name, array in named.items() if array is not None}

    @classmethod
    def of(cls, arrays: dict[str, NDArray[Any]]) -> Self:
        """The inverse of `arrays`."""
        width, height, *intrinsics = arrays["camera"].tolist()
        camera = Camera(int(width), int(height), *intrinsics)
        return cls(arrays["image"], camera, arrays.get("depth"), arrays["pose"], arrays.get("keep"))


def separation(poses_N44: Pose, pose: Pose) -> Floats:
    """How unlike the view from `pose` each view is: metres apart, plus one for each radian."""
    apart_m = np.linalg.norm(poses_N44[:, :3, 3] - pose[:3, 3], axis=1)
    turned_rad = np.linalg.norm(poses_N44[:, :3, 2] - pose[:3, 2], axis=1)
    return np.asarray(apart_m + _METRES_PER_RAD * turned_rad)
