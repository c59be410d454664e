"""A 360° picture in the equirectangular projection, and the pinhole views in it.

Its middle column looks along +z, and longitude grows to the right.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from worldengine.arrays import Depth, Floats, Pixels, Pose
from worldengine.camera import Camera, make_pose
from worldengine.geometry.cube import TURNS, face_camera
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.depth.completion import complete
from worldengine.geometry.views import PosedImage

_ESTIMATED_VIEW = Camera.centred(480, 480, 240)
_ESTIMATED_ROWS = 512


@dataclass(frozen=True)
class Panorama:
    image: Pixels
    """All the way round, with as many rows to a degree as columns."""
    horizon_px: float
    """The row of the horizon. The picture need not reach the poles."""
    distance: Depth | None = None
    """Along each ray, over the same directions at any size. 0 where it is unknown."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        named = vars(self) | {"horizon_px": np.array([self.horizon_px])}
        return {name: array for name, array in named.items() if array is not None}

    @classmethod
    def of(cls, arrays: dict[str, NDArray[Any]]) -> Self:
        """The inverse of `arrays`."""
        return cls(arrays["image"], float(arrays["horizon_px"][0]), arrays.get("distance"))

    def view(self, camera: Camera, turn: Pose) -> PosedImage:
        """What a camera that is turned by `turn` sees from the middle. No distance may be 0."""
        rays_HW3 = camera.rays()
        x, y, z = np.tensordot(turn[:3, :3].astype(np.float32), rays_HW3, (1, 2))
        height, width, _ = self.image.shape
        across = np.arctan2(x, z) / (2 * np.pi) + 0.5
        down = (np.arctan2(y, np.hypot(x, z)) / (2 * np.pi) * width + self.horizon_px) / height
        planes = [_sampled(self.image[..., channel], across, down) for channel in range(3)]
        depth = None
        if self.distance is not None:
            inverse = 1 / self.distance
            smooth, nearest = (_sampled(inverse, across, down, order) for order in (1, 0))
            # Blending suits surfaces, but across an edge it would leave points in mid-air.
            inverse = np.where(np.abs(smooth - nearest) < 0.02 * nearest, smooth, nearest)
            depth = 1 / (inverse * np.linalg.norm(rays_HW3, axis=-1))
        keep = None if 2 * height >= width else (down >= 0) & (down <= 1)
        return PosedImage(np.stack(planes, -1), camera, depth, turn, keep)

    def faces(self) -> list[PosedImage]:
        """Six views that hold all of it, at its own sharpness."""
        camera = face_camera(max(self.image.shape[1] // 64, 1) * 16)
        return [self.view(camera, turn) for turn in TURNS]

    def with_distances(self, estimator: DepthSource) -> Self:
        """With every distance known. If none is, they are estimated."""
        if self.distance is not None:
            return replace(self, distance=complete(self.distance))
        height, width, _ = self.image.shape
        columns = 2 * _ESTIMATED_ROWS
        rows = max(columns * height // width, 1)
        longitude_W = ((np.arange(columns) + 0.5) / columns - 0.5) * 2 * np.pi
        row_H = (np.arange(rows) + 0.5) * height / rows
        slope_H1 = np.tan(((row_H - self.horizon_px) / width * 2 * np.pi).clip(-1.57, 1.57))[
            :, None
        ]

        # Eight level views, each fading into its neighbours, give the walls' distance on the level.
        inverse_HW = np.zeros((rows, columns))
        for yaw_deg in range(0, 360, 45):
            off_W = (longitude_W - np.radians(yaw_deg) + np.pi) % (2 * np.pi) - np.pi
            inside = np.abs(off_W) < np.pi / 4
            view = self.view(_ESTIMATED_VIEW, make_pose(yaw_deg=yaw_deg))
            depth = estimator.estimate(view.image, view.camera).depth
            inverse_HW[:, inside] += np.cos(2 * off_W[inside]) ** 2 * _level_inverse(
                depth, off_W[inside], slope_H1
            )
        # All directions meet at a pole, so toward it the ground and the ceiling become level.
        steep_H1 = (np.abs(slope_H1) - 1).clip(0, 1)
        inverse_HW += steep_H1 * (inverse_HW.mean(1, keepdims=True) - inverse_HW)
        return replace(self, distance=(np.hypot(1, slope_H1) / inverse_HW).astype(np.float32))


def _level_inverse(depth: Depth, longitude_W: Floats, slope_H1: Floats) -> Floats:
    """1 / the level distance along rays, from a level view of 90°. `slope_H1` is down / level.

    Below the view the ground goes on, and above it the walls rise and then close over.
    """
    across, down = np.broadcast_arrays(np.tan(longitude_W), slope_H1 / np.cos(longitude_W))
    inverse = _sampled(1 / depth, (across + 1) / 2, (down + 1) / 2, wrapped=False)
    inverse *= np.cos(longitude_W)
    return np.asarray(inverse * np.maximum(np.maximum(down, -down / 2), 1))


def _sampled(
    plane: NDArray[Any], across: Floats, down: Floats, order: int = 1, wrapped: bool = True
) -> NDArray[Any]:
    """At shares of the plane's width and height."""
    height, width = plane.shape
    padded = np.pad(plane, [(0, 0), (1, 1)], "wrap" if wrapped else "edge")
    at = [down * height - 0.5, across * width + 0.5]
    return np.asarray(map_coordinates(padded, at, order=order, mode="nearest"))
