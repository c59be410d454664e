"""True matches between two views, and what an epipolar mask makes of them."""

import numpy as np
import torch

from worldengine.camera import invert, make_pose, transform
from worldengine.models.egosim.epipolar import EpipolarMask
from worldengine.models.egosim.rays import lens_of, patch_rays

MOTIONS = {
    "forward": make_pose((0, 0, 1)),
    "sideways": make_pose((0.5, 0, 0)),
    "rotating": make_pose(yaw_deg=20, pitch_deg=5),
    "still": make_pose(),
}


def mask_between(camera, poses, grid):
    poses = torch.tensor(np.array(poses), dtype=torch.float32)
    return EpipolarMask.between(patch_rays(lens_of(camera)[None], poses[None], *grid))


def by_depth(depth, camera, first, second):
    """Each pixel of the first view that has depth, and where it lands in the second."""
    points = (camera.rays() * depth[..., None])[depth > 0]
    moved = transform(invert(second) @ first, points)
    there = camera.project(moved)
    inside = (moved[:, 2] > 0) & ((there >= 0) & (there < (camera.width, camera.height))).all(1)
    return camera.project(points)[inside], there[inside]


def by_features(frames, camera, folder):
    """SIFT matches between two frames, verified without their poses."""
    import pycolmap
    from PIL import Image

    from worldengine.tools.evaluation.poses import _matched

    pycolmap.logging.minloglevel = pycolmap.logging.FATAL.value
    names = ["0.png", "1.png"]
    for name, frame in zip(names, frames, strict=True):
        Image.fromarray(frame).save(folder / name)
    with pycolmap.Database.open(_matched(folder, names, camera)) as found:
        pairs = found.read_two_view_geometry(1, 2).inlier_matches
        return tuple(found.read_keypoints(i + 1)[pairs[:, i], :2] for i in (0, 1))


def contained(matches, camera, first, second, grid=(30, 52)):
    """The share of the matches that the mask allows, and the share of all pairs of patches."""
    rows, columns = grid
    allowed = mask_between(camera, [first, second], grid).rows(0, rows * columns)[0].numpy()
    allowed = allowed[:, rows * columns :]
    cells = [(xy / (camera.width, camera.height) * (columns, rows)).astype(int) for xy in matches]
    query, key = (cell[:, 1] * columns + cell[:, 0] for cell in cells)
    return allowed[query, key].mean(), allowed.mean()
