"""Metres from disparity that is known only up to scale and shift."""

import numpy as np

from worldengine.arrays import Depth, Floats
from worldengine.camera import Camera
from worldengine.geometry.depth.base import EYE_HEIGHT_M, FAR_M

MEDIAN_RANGE_M = 1.5, 25.0

_SKY_SLOPE = 0.15
"""A backdrop whose foot is less than this far below the horizon is as good as the sky."""
_INDOOR_REACH = 4.0
"""With no other clue, the furthest point is this many times the median depth."""


def to_metres(disparity_HW: Floats, camera: Camera) -> Depth:
    """The sky or the ground's horizon is at infinity, and the camera is at eye height."""
    stride = max(camera.width // 100, 1)
    sample, rays = disparity_HW[::stride, ::stride], camera.rays()[::stride, ::stride]
    lowest, median, highest = np.percentile(sample, [1, 50, 99])
    if highest - lowest <= 1e-6 * abs(highest):
        return np.full(disparity_HW.shape, MEDIAN_RANGE_M[1], np.float32)

    ground = _fit_ground(sample, rays, 0.015 * (highest - lowest))
    upper = sample[: len(sample) // 2]
    has_backdrop = (upper < lowest + 0.003 * (highest - lowest)).mean() > 0.04
    at_horizon, per_slope = (lowest, 0.0) if ground is None else (ground[2], ground[1])
    if has_backdrop and lowest - at_horizon <= _SKY_SLOPE * per_slope:
        shift = lowest
    else:
        shift = min(at_horizon, lowest - (median - lowest) / (_INDOOR_REACH - 1))

    inverse = np.maximum(disparity_HW - shift, 0)
    typical = np.median(sample[sample > shift + 0.003 * (highest - shift)]) - shift
    if ground is None:
        median_m = float(np.sqrt(np.prod(MEDIAN_RANGE_M)))
    else:
        median_m = EYE_HEIGHT_M * np.linalg.norm(ground - (0, 0, shift)) / typical
    scale = np.clip(median_m, *MEDIAN_RANGE_M) * typical
    depth: Depth = (scale / np.maximum(inverse, scale / FAR_M)).astype(np.float32)
    return depth


def _fit_ground(disparity_HW: Floats, rays_HW3: Floats, tolerance: float) -> Floats | None:
    """The plane `disparity = ray · plane` that faces up and has the least beneath it."""
    lower = len(disparity_HW) * 3 // 5
    values, rays = disparity_HW[lower:].ravel(), rays_HW3[lower:].reshape(-1, 3).astype(float)
    triples = np.random.default_rng(0).integers(len(values), size=(300, 3))
    planes = (np.linalg.pinv(rays[triples]) @ values[triples, None])[..., 0]
    planes = planes[planes[:, 1] > 3 * np.abs(planes[:, 0]) + 5 * tolerance]
    if not len(planes):
        return None
    above = values - planes @ rays.T
    on = np.abs(above) < tolerance
    best = (on.sum(1) - (above < -3 * tolerance).sum(1)).argmax()
    if on[best].mean() < 0.1:
        return None
    return np.asarray(np.linalg.lstsq(rays[on[best]], values[on[best]])[0])
