"""Depth with no weights that keeps things standing: the photo as a pop-up card.

The ground is told from what stands on it by its colours and its lack of upright edges. It ends at
the feet of the nearest things, and they rise from there with all that is behind them. A photo with
no clear ground is one gently tilted plane. Cutting single things out would be truer, but without a
network the cut runs through them, and a torn figure looks worse than a flat one.

Positions in the picture are slopes: x / z and y / z of a pixel's ray.
"""

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

from worldengine.arrays import Depth, Floats, Mask, Pixels
from worldengine.camera import Camera
from worldengine.geometry.depth.base import EYE_HEIGHT_M, Estimate
from worldengine.geometry.depth.layout import FAR_WALL_M, Edges, like_sky
from worldengine.runtime.lazy import Lazy

_ANALYSIS_PIXELS = 208 * 140
_LEAST_GROUND = 0.04
"""The score below which a picture has no clear ground. It is 0.55 if it is all ground."""
_UPRIGHT_COST = 8
"""A pixel of a standing thing that is laid flat outweighs this many of ground that are raised."""
_CLOSE_M, _SHELTERED_M, _OPEN_M = 5.0, 10.0, 25.0
"""Where nothing gives the scale: a view with no ground, one with no sky, and one with sky."""
_LONGEST_STREET = 2.5
"""In distances to its nearer wall."""
_TILT = 2.2
"""With no ground, the top of the picture is this many times as far as the bottom."""


class ReliefDepth:
    name = "relief"

    def estimate(self, image: Pixels, camera: Camera) -> Estimate:
        return Estimate(Lazy(lambda: _depth(image, camera)))


def _depth(image: Pixels, camera: Camera) -> Depth:
    shrink = np.sqrt(_ANALYSIS_PIXELS / (camera.width * camera.height))
    small = camera.resized(*(max(round(side * shrink), 24) for side in image.shape[1::-1]))
    rgb = np.asarray(Image.fromarray(image).resize((small.width, small.height)), np.float32)
    edges = Edges(rgb, small)
    x0, y0 = edges.vanishing_point()
    walls = {side: m for side in (-1, 1) if (m := edges.wall_distance_m(x0, y0, side))}
    # Keys walk along the photo's axis, which must not lead into the ground.
    horizon = max(y0, 0) if walls else 0

    def on_walls(x: Floats) -> Floats:
        inverses = (side * (x - x0) / distance_m for side, distance_m in walls.items())
        return np.asarray(np.max([np.full_like(x, 1 / FAR_WALL_M), *inverses], axis=0))

    x, y = _slopes(small)
    score, foot = _foot(rgb, y, between_walls=y - horizon > EYE_HEIGHT_M * on_walls(x))
    has_sky = like_sky(rgb[: small.height // 8]).mean() > 0.5
    x, y = _slopes(camera)
    if score < _LEAST_GROUND:
        down = (y - y.mean()) / (camera.height / camera.fy) * 2 * (_TILT - 1) / (_TILT + 1)
        inverse = np.tile(1 + down, x.shape) / (_OPEN_M / 2 if has_sky else _CLOSE_M)
    else:
        furthest = EYE_HEIGHT_M / (_OPEN_M if has_sky else _SHELTERED_M)
        if not walls:
            horizon = max(foot - furthest, 0)
        back = max(foot - horizon, furthest) / EYE_HEIGHT_M
        nearer = np.maximum((y - horizon) / EYE_HEIGHT_M, on_walls(x)).clip(back) - back
        # Flattening keeps planes flat and things upright, and leaves room to move between walls.
        inverse = back + nearer * min(_LONGEST_STREET * back * min([_OPEN_M, *walls.values()]), 1)
    return np.asarray(1 / inverse, np.float32)


def _slopes(camera: Camera) -> tuple[Floats, Floats]:
    """`[1, W]` across and `[H, 1]` down."""
    x = (np.arange(camera.width, dtype=np.float32) + 0.5 - camera.cx) / camera.fx
    y = (np.arange(camera.height, dtype=np.float32) + 0.5 - camera.cy) / camera.fy
    return x[None], y[:, None]


def _foot(rgb_HW3: Floats, y_H1: Floats, between_walls: Mask) -> tuple[float, float]:
    """The score and slope of the row with the most ground and the least that stands below it."""
    ground = _like_ground(rgb_HW3)
    standing = ndimage.maximum_filter(_upright_edges(rgb_HW3), 3)
    standing *= 1 - ndimage.minimum_filter(ground, 3)
    by_row = ((ground - 0.45 - _UPRIGHT_COST * standing) * between_walls).sum(1)
    from_bottom = np.cumsum(by_row[::-1]) / ground.size
    return float(from_bottom.max()), float(y_H1[-1 - from_bottom.argmax(), 0])


def _upright_edges(rgb_HW3: Floats) -> Floats:
    """0 to 1: how clearly a pixel lies on an edge that runs straight up."""
    dy, dx = np.gradient(np.sqrt(rgb_HW3), axis=(0, 1))
    across = np.abs(ndimage.uniform_filter1d(dx, 9, axis=0)).mean(-1)
    down = ndimage.uniform_filter(np.abs(dy).mean(-1), (9, 3))
    return np.asarray(((across - 1.5 * down - 0.05) / 0.25).clip(0, 1))


def _like_ground(rgb_HW3: Floats) -> Floats:
    """0 to 1: how near a pixel's colour is to a twentieth of those at the bottom, in the middle."""
    height, width, _ = rgb_HW3.shape
    red, green, blue = np.log(ndimage.gaussian_filter(rgb_HW3, (1, 1, 0)) + 12).transpose(2, 0, 1)
    # Hue counts for more than brightness, which a shadow changes.
    colours = np.stack(
        [(red + green + blue) / 3, 3 * (red - blue), 5 * (green - (red + blue) / 2)], -1
    )
    seeds = colours[height * 4 // 5 :, width // 5 : -width // 5].reshape(-1, 3)[::29]
    rank = len(seeds) // 20
    distances = np.partition(cdist(colours.reshape(-1, 3), seeds), rank)[:, rank]
    return np.asarray(np.exp(-((distances / 0.45) ** 2))).reshape(height, width)
