"""Adding a view to the cloud: match its scale, drop what it contradicts, keep what is new."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.geometry.cloud import Cloud, Render
from worldengine.geometry.patch import Patch
from worldengine.geometry.raster import EDGE_RATIO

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
    cloud: Cloud,
    image: Pixels,
    depth: Depth,
    pose: Pose,
    camera: Camera,
    known: Render,
    replaying_0_1: bool = False,
) -> Cloud:
    """`known` is `cloud` rendered from this view, and `depth` is in the cloud's scale.

    `replaying_0_1` gives the slower rules of release 0.1.0, by which its stored steps were made.
    """
    # The nearest depth around each pixel, so that an edge which is a little off drops nothing.
    clear_to = np.minimum(_spread(depth, np.minimum) / SEEN_THROUGH, RELIABLE_M)
    doubted = known.seen & (known.depth < clear_to)
    unseen = ~known.seen
    if np.count_nonzero(doubted) > _NOTICEABLE * doubted.size:
        cloud = forget(cloud, clear_to, pose, camera, known.canvas.owner[doubted])
        unseen = ~cloud.render(pose, camera).seen if replaying_0_1 else unseen | doubted
    depth = depth if replaying_0_1 else _continuous_with(unseen, depth)
    return add_unseen(cloud, image, depth, pose, camera, unseen)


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
    if np.count_nonzero(unseen) < _NOTICEABLE * unseen.size:
        return cloud
    return cloud.plus(Patch.cut(image, depth, pose, camera, _spread(unseen, np.maximum)))


def _continuous_with(region: Mask, depth: Depth) -> Depth:
    """`depth` in `region`, and around it only where the same surface goes on.

    A margin across an edge would be a sliver of another surface, slow to draw and hidden anyway.
    """
    nearest = _spread(np.where(region, depth, np.float32(np.inf)), np.minimum)
    furthest = _spread(depth * region, np.maximum)
    continuous = (depth > nearest / EDGE_RATIO) & (depth < furthest * EDGE_RATIO)
    return np.where(continuous, depth, np.float32(0))


def _spread(values_HW: NDArray[Scalar], combine: np.ufunc) -> NDArray[Scalar]:
    """`combine` each pixel with those up to three away, along columns and then along rows."""
    spread = np.pad(values_HW, 3, "edge")
    for shift in (1, 2, 3):
        spread = combine(spread[shift:], spread[:-shift])
    for shift in (1, 2, 3):
        spread = combine(spread[:, shift:], spread[:, :-shift])
    return spread
