"""Depth with no weights: the photo as ground, two walls, a far wall and sky.

The parts are planes, so straight lines stay straight when the camera moves.
"""

import numpy as np
from PIL import Image, ImageFilter

from worldengine.arrays import Depth, Floats, Mask, Pixels
from worldengine.camera import Camera
from worldengine.depth.base import EYE_HEIGHT_M, FAR_M, Estimate

FAR_WALL_M = 30.0

_ANALYSIS_WIDTH = 208
_CONVERGENCE = 0.2
"""The share of slanted edges that must point at one place for a side to count as a wall."""


class Layout:
    name = "layout"

    def estimate(self, image: Pixels, camera: Camera) -> Estimate:
        small = camera.resized(_ANALYSIS_WIDTH, _ANALYSIS_WIDTH * camera.height // camera.width + 1)
        edges = _Edges(image, small)
        x0, y0 = edges.vanishing_point()
        walls = {side: edges.wall_distance_m(x0, y0, side) for side in (-1, 1)}
        # Keys walk along the photo's axis, which must not lead into the ground.
        horizon = max(y0, 0) if any(walls.values()) else 0
        x, y, _ = np.moveaxis(camera.rays(), -1, 0)
        inverse_HW = np.maximum((y - horizon) / EYE_HEIGHT_M, 1 / FAR_WALL_M)
        for side, distance_m in walls.items():
            if distance_m:
                inverse_HW = np.maximum(inverse_HW, side * (x - x0) / distance_m)
        depth: Depth = np.where(find_sky(image) & (y < horizon), FAR_M, 1 / inverse_HW)
        return Estimate(depth.astype(np.float32))


def find_sky(image: Pixels) -> Mask:
    """Blue or bright, smooth, and reached from the top of the picture without crossing an edge."""
    height, width, _ = image.shape
    rgb = np.asarray(Image.fromarray(image).reduce(2), np.float32) / 255
    red, green, blue = np.moveaxis(rgb, -1, 0)
    is_blue = (blue > 0.45) & (blue > red + 0.12) & (blue > green)
    is_cloud = (rgb.min(-1) > 0.7) & (blue > red - 0.02)
    like = Image.fromarray((is_blue | is_cloud).astype(np.uint8) * 255)
    like_HW = np.asarray(like.filter(ImageFilter.BoxBlur(1))) > 127
    # The skyline is where each column first stops looking like sky. A median ignores streaks.
    skyline_W = np.logical_and.accumulate(like_HW).sum(0)
    window = np.lib.stride_tricks.sliding_window_view(np.pad(skyline_W, 3, "edge"), 7)
    rows_W = 2 * np.interp(np.arange(width) / 2, np.arange(len(window)), np.median(window, 1))
    sky: Mask = np.arange(height)[:, None] < rows_W
    return sky & bool((is_blue[: len(rgb) // 4] & like_HW[: len(rgb) // 4]).mean() > 0.05)


class _Edges:
    """The slanted edges of a picture, in coordinates where the focal length is 1."""

    def __init__(self, image: Pixels, camera: Camera) -> None:
        grey = Image.fromarray(image).convert("L").resize((camera.width, camera.height))
        dy, dx = np.gradient(np.sqrt(np.asarray(grey, np.float32)))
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
