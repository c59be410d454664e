"""Opening whatever a world may start from: a photo, a panorama or a posed clip."""

import math

from worldengine.errors import InvalidInput
from worldengine.io.clip import open_clip
from worldengine.io.equirectangular import Projection, open_panorama
from worldengine.io.photo import File, Source, in_memory, open_photo
from worldengine.io.scene import Intrinsics, Scene, open_scene
from worldengine.io.sizes import SizeChoice, fitted


def open_input(
    photo: Source | None,
    size: SizeChoice,
    *,
    depth: Source | None = None,
    depth_scale: float | None = None,
    intrinsics: Intrinsics | None = None,
    projection: Projection | None = None,
    clip: File | None = None,
    memory: float = math.inf,
) -> Scene | None:
    """The scene for a frame of `size`, or None if there is no picture to start from.

    Raises `OverMemory` before it would decode a file that takes more than `memory` bytes to open.
    """
    if clip is not None:
        beside = {
            "image": photo,
            "depth": depth,
            "intrinsics": intrinsics,
            "projection": projection,
        }
        if extra := [name for name, given in beside.items() if given is not None]:
            raise InvalidInput(f"{extra[0]}: leave it out, since a clip brings its own.")
        return open_clip(clip, size, memory, depth_scale)
    if photo is None:
        return None
    if depth is None and depth_scale is not None:
        raise InvalidInput("depth_scale: it describes a depth map, and none was given.")
    photo = in_memory(photo)
    # Intrinsics describe a flat photo, so they outrank its tags.
    projection = projection or (None if intrinsics is None else "perspective")
    if projection == "equirectangular" and intrinsics is not None:
        raise InvalidInput("intrinsics: leave them out, since a panorama has none.")
    if scene := open_panorama(photo, fitted(size, None), projection, depth, memory, depth_scale):
        return scene
    if callable(size):  # which way up a photo stands is known only once it has been decoded
        size = size(open_photo(photo, (16, 16), memory).size)
    return open_scene(photo, size, depth, intrinsics, memory, depth_scale)
