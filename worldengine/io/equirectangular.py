"""A 360° panorama, known by `projection` or by the GPano tags that cameras write."""

import math
import re
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from worldengine.camera import Camera
from worldengine.errors import InvalidInput
from worldengine.geometry.panorama import Panorama
from worldengine.io.depth_map import open_depth
from worldengine.io.photo import Size, Source, open_photo, read_header
from worldengine.io.scene import Scene

Projection = Literal["perspective", "equirectangular"]

MAX_WIDTH = 4096
_OVERSAMPLING = 1.5
_WIDEST = 6
"""Times its height, which is then 60°: enough for a frame."""
_TAG = re.compile(rb"""GPano:(\w+)\s*(?:=\s*["']|>)\s*(\w{1,16})""")


def open_panorama(
    photo: Source,
    size: Size,
    projection: Projection | None,
    depth: Source | None = None,
    memory: float = math.inf,
    depth_scale: float | None = None,
) -> Scene | None:
    """The scene, whose first frame looks at the picture's middle. None if it is a flat photo."""
    if projection not in (None, *get_args(Projection)):
        raise InvalidInput(f"projection: choose {' or '.join(get_args(Projection))}.")
    if projection == "perspective":
        return None
    (width, height), xmp = read_header(photo)
    tags = {name.decode(): value.decode() for name, value in _TAG.findall(xmp)}

    def number(name: str) -> int:
        return int(value) if (value := tags.get(name, "")).isdecimal() else 0

    tagged_width = number("CroppedAreaImageWidthPixels")
    all_round = tagged_width >= number("FullPanoWidthPixels") and 1.98 <= width / height <= _WIDEST
    if projection is None and not (all_round and tags.get("ProjectionType") == "equirectangular"):
        return None
    if not all_round:
        raise InvalidInput(
            f"The {width}×{height} picture is no whole panorama. Give one of 360° that is two to "
            f"{_WIDEST} times as wide as it is high, or leave `projection` out."
        )

    camera = Camera.centred(*size)
    columns = min(width, MAX_WIDTH, round(math.tau * camera.fx * _OVERSAMPLING)) + 1 & ~1
    kept = columns, min(math.ceil(height * columns / width), columns // 2)
    horizon_px = kept[1] / 2
    if tagged_width and (full_height := number("FullPanoHeightPixels")):
        horizon_px = (full_height / 2 - number("CroppedAreaTopPixels")) * columns / tagged_width
    panorama = Panorama(open_photo(photo, kept, memory).pixels, horizon_px)
    image = panorama.view(camera, np.eye(4)).image
    if depth is not None:
        distance = open_depth(depth, (width, height), kept, memory, depth_scale)
        panorama = replace(panorama, distance=distance)
    return Scene(image, camera, calibrated=True, panorama=panorama)
