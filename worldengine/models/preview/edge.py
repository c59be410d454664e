"""Where `preview`'s world ends: three quarters of the way from a viewpoint to what it sees."""

import numpy as np
from scipy.spatial import KDTree

from worldengine.arrays import Floats
from worldengine.camera import make_pose
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.cube import TURNS, face_camera

REACH_SHARE = 0.75
"""Of the way to a surface, which is then enlarged four times."""
OPEN_REACH_M = 20.0
"""In the open, at eye height: by then the ground is a smear. It grows with a higher viewpoint."""

_OPEN_REACH = 12.0
"""That reach, in distances to the nearest surfaces."""
_SIDE = 24
_CONE = 24
"""The directions within about 10° of one."""
_PAST_OBSTACLES = 0.6
"""This quantile of the distances in a cone is a wall's, and not a pole's or a branch's."""
_SMOOTH_RAD = 0.05

_FACE = face_camera(_SIDE, overlap_px=0)
_RAYS_N3 = np.concatenate([_FACE.rays().reshape(-1, 3) @ turn[:3, :3].T for turn in TURNS])
_LENGTHS_N = np.linalg.norm(_RAYS_N3, axis=1)
_DIRECTIONS_N3 = _RAYS_N3 / _LENGTHS_N[:, None]


class Edge:
    """A `Barrier` around the positions from which the scene still looks right.

    Each viewpoint has a reach in every direction, and the world is what any of them reaches.
    """

    def __init__(self, cloud: Cloud, viewpoints_V3: Floats) -> None:
        self._viewpoints_V3 = viewpoints_V3
        _, cones = KDTree(_DIRECTIONS_N3).query(_DIRECTIONS_N3, _CONE)
        self._inverse_reaches_VN = np.stack(
            [_inverse_reaches(cloud, viewpoint, np.asarray(cones)) for viewpoint in viewpoints_V3]
        )

    def __call__(self, positions_M3: Floats) -> Floats:
        offsets_VM3 = positions_M3 - self._viewpoints_V3[:, None]
        distances_VM = np.linalg.norm(offsets_VM3, axis=2)
        ways_VM3 = offsets_VM3 / np.maximum(distances_VM, 1e-12)[..., None]
        # einsum, because BLAS would start threads, and round a position by its place in the batch.
        cosines_VMN = np.einsum("vmk,nk->vmn", ways_VM3, _DIRECTIONS_N3)
        weights_VMN = np.exp(np.maximum((cosines_VMN - 1) / _SMOOTH_RAD**2, -30))
        inverse_VM = np.einsum("vmn,vn->vm", weights_VMN, self._inverse_reaches_VN)
        return np.asarray((weights_VMN.sum(2) / inverse_VM - distances_VM).max(0))


def _inverse_reaches(cloud: Cloud, viewpoint: Floats, cones_NK: Floats) -> Floats:
    """Inverses, because they blend along a plane without bulging through it."""
    views = (cloud.render(make_pose(viewpoint) @ turn, _FACE, True, False) for turn in TURNS)
    inverse_N = np.concatenate([view.canvas.w.ravel() for view in views]) / _LENGTHS_N
    walls_N = np.quantile(inverse_N[cones_NK], 1 - _PAST_OBSTACLES, axis=1) / REACH_SHARE
    nearest = np.quantile(inverse_N, 0.98)
    return np.asarray(np.maximum(walls_N, np.clip(nearest / _OPEN_REACH, 1e-4, 1 / OPEN_REACH_M)))
