"""A posed clip with depth, as the scene that a world starts from."""

import math
from dataclasses import replace

import numpy as np
from scipy.ndimage import map_coordinates

from worldengine.arrays import Pose
from worldengine.errors import InvalidInput
from worldengine.geometry.views import PosedImage, separation
from worldengine.io.clip_files import ClipFiles, ClipFrame
from worldengine.io.depth_map import open_depth
from worldengine.io.photo import File, Size, open_photo
from worldengine.io.scene import Scene, open_scene
from worldengine.io.sizes import SizeChoice, fitted

MAX_VIEWS = 24
MAX_VIEW_PIXELS = 8_000_000
"""Of the views after the first, together."""

_SAME_VIEW = 0.01


def open_clip(
    source: File, choice: SizeChoice, memory: float = math.inf, depth_scale: float | None = None
) -> Scene:
    """The first frame is the photo. Of the others with depth, those that differ most are kept."""
    files = ClipFiles(source)
    if files.frames[0].depth is None:
        raise InvalidInput(
            "The clip's first frame has no depth. Give it one, or start from a photo."
        )
    frames = [frame for frame in files.frames if frame.depth]
    first, *others = (frames[i] for i in _spread(np.array([frame.pose for frame in frames])))
    size = fitted(choice, (first.camera.width, first.camera.height))

    def view(frame: ClipFrame, most: float) -> PosedImage:
        """No sharper than the world's frame, and within `most` pixels."""
        width, height = frame.camera.width, frame.camera.height
        scale = min(max(size[0] / width, size[1] / height), 1, math.sqrt(most / width / height))
        shrunk = max(round(width * scale), 1), max(round(height * scale), 1)
        return _read(files, frame, shrunk, memory, depth_scale)

    photo = view(first, math.inf)
    scene = open_scene(photo.image, size, photo.depth, photo.camera.intrinsics)
    views = (view(frame, MAX_VIEW_PIXELS / len(others)) for frame in others)
    return replace(scene, views=tuple(views))


def _spread(poses_N44: Pose) -> list[int]:
    """The first pose, and then again and again the one that is furthest from all so far."""
    chosen, gaps_N = [0], separation(poses_N44, poses_N44[0])
    while len(chosen) < MAX_VIEWS and gaps_N.max() > _SAME_VIEW:
        chosen.append(int(gaps_N.argmax()))
        gaps_N = np.minimum(gaps_N, separation(poses_N44, poses_N44[chosen[-1]]))
    return sorted(chosen)


def _read(
    files: ClipFiles, frame: ClipFrame, size: Size, memory: float, depth_scale: float | None
) -> PosedImage:
    assert frame.depth
    try:
        photo = open_photo(files.read(frame.image, "photo"), size, memory)
        if abs(photo.size[0] / photo.size[1] * frame.camera.height / frame.camera.width - 1) > 0.02:
            raise InvalidInput("The picture does not have the shape of its camera.")
        depth_file = files.read(frame.depth, "depth map")
        depth, keep = open_depth(depth_file, photo.size, size, memory, depth_scale), None
        if frame.mask:
            keep = open_photo(files.read(frame.mask, "mask"), size, memory).pixels[..., 0] > 127
    except InvalidInput as error:
        error.args = (f"{frame.image[:200]}: {error}",)
        raise
    view = PosedImage(photo.pixels, frame.camera.resized(*size), depth, frame.pose, keep)
    return _undistorted(view, *frame.distortion) if any(frame.distortion) else view


def _undistorted(
    view: PosedImage, k1: float, k2: float, k3: float, p1: float, p2: float
) -> PosedImage:
    """As the same camera would have seen it with no distortion, by OpenCV's model."""
    assert view.depth is not None
    fx, fy, cx, cy = view.camera.intrinsics
    x, y, _ = np.moveaxis(view.camera.rays(), -1, 0)
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    at = [
        (y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y) * fy + cy - 0.5,
        (x * radial + p2 * (r2 + 2 * x * x) + 2 * p1 * x * y) * fx + cx - 0.5,
    ]
    planes = [map_coordinates(view.image[..., c], at, order=1, mode="nearest") for c in range(3)]
    keep = np.ones(x.shape, bool) if view.keep is None else view.keep
    return replace(
        view,
        image=np.stack(planes, -1),
        depth=map_coordinates(view.depth, at, order=0, mode="nearest"),
        keep=map_coordinates(keep, at, order=0, mode="grid-constant"),
    )
