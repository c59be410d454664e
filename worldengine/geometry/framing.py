"""Fitting a shot to what the camera sees: the point that it aims at, and how far it may go."""

import numpy as np

from worldengine.actions import AimedShot, Shot
from worldengine.arrays import Depth
from worldengine.camera import Camera
from worldengine.geometry.depth.base import FAR_M

_DOLLY, _SIDEWAYS = 0.35, 0.25
"""Default travel, as shares of the distance to the near things in view."""
_ORBIT_DEG, _TURN = 15.0, 0.25
"""The most that a default orbit turns, and a default pan or tilt as a share of the view."""


def aim(shot: Shot, depth_HW: Depth, camera: Camera) -> AimedShot:
    """Near things move most in the picture, and so uncover most of what was never seen."""
    solid_N = depth_HW[::2, ::2][depth_HW[::2, ::2] < 0.9 * FAR_M]
    near_m, typical_m = np.percentile(solid_N if solid_N.size else FAR_M, [20, 50]).tolist()

    u, v = np.multiply(shot.target or (0.5, 0.5), (camera.width, camera.height))
    row, column = min(int(v), camera.height - 1), min(int(u), camera.width - 1)
    around = depth_HW[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3]
    target_m = float(np.percentile(around, 50, method="lower"))
    if target_m >= 0.9 * FAR_M:  # the sky has no place to circle
        target_m = typical_m
    x, y = (u - camera.cx) / camera.fx * target_m, (v - camera.cy) / camera.fy * target_m

    defaults = {
        "orbit": min(_ORBIT_DEG, np.degrees(_SIDEWAYS * near_m / target_m)),
        "dolly": _DOLLY * min(near_m, target_m),
        "truck": _SIDEWAYS * near_m,
        "crane": _SIDEWAYS * near_m * camera.height / max(camera.width, camera.height),
        "pan": _TURN * 2 * np.degrees(np.arctan(camera.width / 2 / camera.fx)),
        "tilt": _TURN * 2 * np.degrees(np.arctan(camera.height / 2 / camera.fy)),
    }
    amount = float(defaults[shot.shot]) if shot.amount is None else shot.amount
    if shot.shot == "dolly" and shot.target is None:
        x = y = 0
    return AimedShot(shot.shot, amount, shot.seconds, (float(x), float(y), target_m))
