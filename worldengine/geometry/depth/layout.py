"""Depth with no weights: the photo as ground, two walls, a far wall and sky.

The parts are planes that meet, so straight lines stay straight and no gaps open between them.
Stored worlds replay with this estimator, so what it computes must not change.
"""

import numpy as np
from PIL import Image

from worldengine.arrays import Depth, Floats, Mask, Pixels
from worldengine.camera import Camera
from worldengine.geometry.depth.base import EYE_HEIGHT_M, Estimate
from worldengine.runtime.lazy import Lazy

FAR_WALL_M = 30.0
SKY_M = 120.0

_ANALYSIS_WIDTH = 208
_CONVERGENCE = 0.2
"""The share of slanted edges that must point at one place for a side to count as a wall."""


class LayoutDepth:
    name = "layout"

    def estimate(self, image: Pixels, camera: Camera) -> Estimate:
        return Estimate(Lazy(lambda: _depth(image, camera)))


def _depth(image: Pixels, camera: Camera) -> Depth:
    rows = np.clip(_ANALYSIS_WIDTH * camera.height // camera.width, 16, 2 * _ANALYSIS_WIDTH)
    small = camera.resized(_ANALYSIS_WIDTH, int(rows))
    rgb = np.asarray(Image.fromarray(image).resize((small.width, small.height)), np.float32)
    edges = Edges(rgb, small)
    x0, y0 = edges.vanishing_point()
    walls = {side: edges.wall_distance_m(x0, y0, side) for side in (-1, 1)}
    slopes_H = small.rays()[:, 0, 1]
    if not any(walls.values()):
        y0 = slopes_H[_ground_row(rgb)] - EYE_HEIGHT_M / FAR_WALL_M
    x, y, _ = np.moveaxis(camera.rays(), -1, 0)

    # Keys walk along the photo's axis, which must not lead into the ground.
    inverse_HW = np.maximum((y - max(y0, 0)) / EYE_HEIGHT_M, 1 / FAR_WALL_M)
    if (sky_rows := _sky_rows(rgb)) > small.height // 8:
        lean = (y - y[0]) / (slopes_H[sky_rows] - y[0])
        inverse_HW *= lean.clip(FAR_WALL_M / SKY_M, 1)
    for side, distance_m in walls.items():
        if distance_m:
            inverse_HW = np.maximum(inverse_HW, side * (x - x0) / distance_m)
    return np.asarray(1 / inverse_HW, np.float32)


def _ground_row(rgb_HW3: Floats) -> int:
    """The row, a little below the middle, across which the colours change most."""
    height = len(rgb_HW3)
    reach, rows = max(height // 10, 1), range(height // 2, height * 3 // 4 + 1)
    change = [
        np.abs(rgb_HW3[row : row + reach].mean(0) - rgb_HW3[row - reach : row].mean(0)).mean()
        for row in rows
    ]
    return rows[np.argmax(change)]


def _sky_rows(rgb_HW3: Floats) -> int:
    """How many rows at the top are nearly all blue or cloud-white; at most half of them."""
    return int(
        np.logical_and.accumulate(like_sky(rgb_HW3[: len(rgb_HW3) // 2]).mean(1) > 0.85).sum()
    )


def like_sky(rgb_HW3: Floats) -> Mask:
    red, green, blue = np.moveaxis(rgb_HW3, -1, 0)
    is_blue = (blue > 115) & (blue > red + 30) & (blue > green)
    is_cloud = (red > 180) & (green > 180) & (blue > red - 5)
    return np.asarray(is_blue | is_cloud)


class Edges:
    """The slanted edges of a picture, in coordinates where the focal length is 1."""

    def __init__(self, rgb_HW3: Floats, camera: Camera) -> None:
        dy, dx = np.gradient(np.sqrt(rgb_HW3.mean(-1)))
        xx, yy, xy = (_box(_box(product)) for product in (dx * dx, dy * dy, dx * dy))
        anisotropy = np.hypot(xx - yy, 2 * xy)
        angle = np.arctan2(2 * xy, xx - yy) / 2
        slanted = (np.abs(np.sin(2 * angle)) > 0.2) & (anisotropy > 0.8 * (xx + yy) + 0.01)
        self.camera = camera
        self.x, self.y, _ = camera.rays()[slanted].T
        self.normal_x, self.normal_y = np.cos(angle[slanted]), np.sin(angle[slanted])
        self.weight = np.sqrt(anisotropy[slanted]).clip(max=0.6)

    def votes(self, x0: Floats | float, y0: float) -> Floats:
        """Each edge's weight, as far as its line passes through (x0, y0)."""
        dx, dy = self.x - x0, self.y - y0
        miss_rad = (dx * self.normal_x + dy * self.normal_y) / (np.hypot(dx, dy) + 1e-6)
        votes: Floats = self.weight * (1 - np.abs(miss_rad) / 0.15).clip(0)
        return votes

    def vanishing_point(self) -> tuple[float, float]:
        rays = self.camera.rays()
        height, width, _ = rays.shape
        xs = rays[0, width // 4 : -width // 4 : 3, 0]
        ys = rays[height // 3 : height - height // 5 : 2, 0, 1]
        scores = np.array([self.votes(xs[:, None], y).sum(1) for y in ys])
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        return float(xs[column]), float(ys[row])

    def wall_distance_m(self, x0: float, y0: float, side: int) -> float | None:
        """How far to that side a wall stands, if edges above the horizon show that there is one."""
        votes, across, down = self.votes(x0, y0), side * (self.x - x0), self.y - y0
        above = (across > 0) & (down < 0)
        if votes[above].sum() < max(_CONVERGENCE * self.weight[above].sum(), 15):
            return None
        # A line along the ground, d metres to the side, has across / down = d / eye height.
        below = (across > 0) & (down > 0.02)
        lines, edges = np.histogram(
            np.log(across[below] / down[below] * EYE_HEIGHT_M),
            bins=8,
            range=(np.log(1.8), np.log(7)),
            weights=votes[below],
        )
        return float(np.exp(edges[lines.argmax() :][:2].mean()))


def _box(values: Floats) -> Floats:
    padded = np.pad(values, 1, "edge")
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    mean: Floats = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9
    return mean
