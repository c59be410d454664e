"""Questions that the cloud answers: which views overlap, and where walls are."""

from itertools import pairwise

import numpy as np

from worldengine.arrays import Floats, Pose
from worldengine.camera import Camera, invert, transform
from worldengine.geometry.cloud import Cloud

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


def stop_short(cloud: Cloud, start: Pose, poses: Pose) -> Pose:
    """Hold the position once it would come too near a surface. Turning and leaving are free."""
    path_T3 = np.concatenate([start[None, :3, 3], poses[:, :3, 3]])
    reach_m = np.linalg.norm(path_T3 - path_T3[0], axis=1).max() + CLEARANCE_M
    near = (patch.near(path_T3[0], reach_m).points(stride=2)[0] for patch in cloud.patches)
    points_N3 = np.concatenate(list(near))
    held = poses.copy()
    for frame, (here, there) in enumerate(pairwise(path_T3)):
        stride = there - here
        if not stride.any():
            continue
        # Each point's nearest approach along this stride, so that a long one jumps no wall.
        along = ((points_N3 - here) @ stride / (stride @ stride)).clip(0, 1)
        gap_m = np.linalg.norm(points_N3 - here - along[:, None] * stride, axis=1)
        ahead = (points_N3 - here) @ stride > 0.3 * np.linalg.norm(stride) * CLEARANCE_M
        if np.count_nonzero(ahead & (gap_m < CLEARANCE_M)) >= _SOLID_POINTS:
            held[frame:, :3, 3] = here
            break
    return held
