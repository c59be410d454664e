"""Adding a view to the cloud: match its scale, drop what it contradicts, keep what is new."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.geometry.cloud import Cloud, Render
from worldengine.geometry.patch import Patch

RELIABLE_M = 60.0
"""Estimated depth beyond this says little more than 'far'."""
SEEN_THROUGH = 1.3
"""A point is contradicted when a view sees this many times further along the same line."""

Scalar = TypeVar("Scalar", bound=np.generic)

_NOTICEABLE = 0.001  # of a frame


def align(depth: Depth, known: Render, fallback: float) -> float:
    """The factor that brings `depth` to the cloud's scale; `fallback` if they share too little."""
    theirs, ours = depth[::4, ::4], known.depth[::4, ::4]
    shared = known.seen[::4, ::4] & (theirs > 0) & (ours < RELIABLE_M)
    if shared.mean() < 0.02:
        return fallback
    return float(np.median(ours[shared] / theirs[shared]))


def remember(
    cloud: Cloud, image: Pixels, depth: Depth, pose: Pose, camera: Camera, known: Render
) -> Cloud:
    """`known` is `cloud` rendered from this view, and `depth` is in the cloud's scale."""
    # The nearest depth around each pixel, so that an edge which is a little off drops nothing.
    clear_to = np.minimum(_spread(depth, np.minimum) / SEEN_THROUGH, RELIABLE_M)
    doubted = known.seen & (known.depth < clear_to)
    if doubted.mean() > _NOTICEABLE:
        cloud = forget(cloud, clear_to, pose, camera, known.canvas.owner[doubted])
        known = cloud.render(pose, camera, coloured=False)
    return add_unseen(cloud, image, depth, pose, camera, ~known.seen)


def forget(
    cloud: Cloud, clear_to: Depth, pose: Pose, camera: Camera, owners: NDArray[np.int16]
) -> Cloud:
    """Drop the points of the patches `owners` that are nearer than `clear_to` in this view."""
    patches = list(cloud.patches)
    for index in np.flatnonzero(np.bincount(owners)):
        patches[index] = patches[index].without_nearer(clear_to, pose, camera)
    return Cloud(tuple(patches))


def add_unseen(
    cloud: Cloud, image: Pixels, depth: Depth, pose: Pose, camera: Camera, unseen: Mask
) -> Cloud:
    """Add the unseen pixels, with a margin that tucks under what is there and leaves no crack."""
    if unseen.mean() < _NOTICEABLE:
        return cloud
    return cloud.plus(Patch.cut(image, depth, pose, camera, _spread(unseen, np.maximum)))


def _spread(values_HW: NDArray[Scalar], combine: np.ufunc) -> NDArray[Scalar]:
    """`combine` each pixel with those up to three away, along rows and then along columns."""
    spread = values_HW.copy()
    for view in (spread, spread.T):
        for shift in (1, 2):
            combine(view[shift:], view[:-shift], out=view[shift:])
            combine(view[:-shift], view[shift:], out=view[:-shift])
    return spread
