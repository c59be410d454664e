"""Questions that the cloud answers: which views overlap, and where walls are."""

import numpy as np
from scipy.spatial import KDTree

from worldengine.arrays import Floats, Pose
from worldengine.camera import Camera, invert, transform
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.sliding import Barrier

CLEARANCE_M = 0.5

_PROBE_WIDTH = 52
_SOLID_POINTS = 3  # fewer are stray points of estimated depth


def overlap(cloud: Cloud, camera: Camera, pose: Pose, candidates: Pose) -> Floats:
    """For each candidate pose, 0 to 1: how much of the view from `pose` it shares.

    A remembered point counts if it is in the candidate's frame, less so the more its direction
    and size there differ. Where nothing is remembered, the direction alone counts.
    """
    probe = camera.resized(_PROBE_WIDTH, max(_PROBE_WIDTH * camera.height // camera.width, 1))
    depth_HW = cloud.render(pose, probe).depth
    points_N3 = (probe.rays() * np.where(depth_HW > 0, depth_HW, 1e3)[..., None]).reshape(-1, 3)
    distance_N = np.linalg.norm(points_N3, axis=1)
    scores = []
    for T_candidate_camera in invert(candidates) @ pose:
        there_N3 = transform(T_candidate_camera, points_N3)
        pixels_N2 = camera.project(there_N3)
        inside = ((pixels_N2 >= 0) & (pixels_N2 < (camera.width, camera.height))).all(1)
        agreement = (there_N3 * (points_N3 @ T_candidate_camera[:3, :3].T)).sum(1)
        likeness = agreement / np.maximum(distance_N, np.linalg.norm(there_N3, axis=1)) ** 2
        scores.append((likeness.clip(0) * (inside & (there_N3[:, 2] > 0))).mean())
    return np.array(scores)


def walls(cloud: Cloud, position: Floats, reach_m: float) -> Barrier:
    """The cloud's surfaces, kept `CLEARANCE_M` away, for a walk within reach of `position`."""
    near = (patch.near(position, reach_m + CLEARANCE_M) for patch in cloud.patches)
    points_N3 = np.concatenate([patch.points(stride=2)[0] for patch in near])
    tree = KDTree(points_N3, leafsize=64, balanced_tree=False, compact_nodes=False)

    def room_m(positions_N3: Floats) -> Floats:
        distances, _ = tree.query(positions_N3, [_SOLID_POINTS], distance_upper_bound=CLEARANCE_M)
        return np.ravel(distances) - CLEARANCE_M

    return room_m
