"""What a world starts from: a picture, its camera and perhaps its depth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from worldengine.arrays import Depth, Pixels
from worldengine.camera import Camera
from worldengine.errors import InvalidInput, UnreadableSnapshot
from worldengine.io.depth_map import open_depth
from worldengine.io.photo import Size, Source, centre_crop, open_photo
from worldengine.snapshot import FORMAT, pack, unpack

__all__ = ["Intrinsics", "Scene", "Source", "open_scene"]

Intrinsics = str | Sequence[float]
"""`fx, fy, cx, cy` in pixels of the upright photo: four numbers, or text with commas.

The text `ignore-exif` declines the photo's own tags, which cropping or resizing may have outdated.
"""
IntrinsicsSource = Literal["given", "exif", "estimated", "default"]


@dataclass(frozen=True)
class Scene:
    """Holds pixels and numbers only, so no tag of the original file can be stored."""

    image: Pixels
    camera: Camera
    calibrated: bool
    """Whether the camera came from the caller or EXIF, and so outranks an estimate."""
    depth: Depth | None = None
    from_exif: bool = False

    @property
    def intrinsics_source(self) -> IntrinsicsSource:
        return "exif" if self.from_exif else "given" if self.calibrated else "default"

    def to_bytes(self) -> bytes:
        return pack(
            format=np.array([FORMAT]),
            image=self.image,
            intrinsics=np.array(self.camera.intrinsics, np.float64),
            calibrated=np.array([self.calibrated]),
            **({} if self.depth is None else {"depth": self.depth}),
            **({"from_exif": np.array([True])} if self.from_exif else {}),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = unpack(data)
        if arrays["format"][0] != FORMAT:
            raise UnreadableSnapshot("A later release stored this scene; upgrade worldengine.")
        height, width, _ = arrays["image"].shape
        camera = Camera(width, height, *arrays["intrinsics"].tolist())
        calibrated = bool(arrays["calibrated"][0])
        return cls(arrays["image"], camera, calibrated, arrays.get("depth"), "from_exif" in arrays)


def open_scene(
    photo: Source,
    size: Size,
    depth: Source | None = None,
    intrinsics: Intrinsics | None = None,
    memory: float = math.inf,
    depth_scale: float | None = None,
) -> Scene:
    """Centre-crop a photo, and what is known about it, to `size`.

    Raises `OverMemory` before it would decode a file that takes more than `memory` bytes to open.
    """
    if depth is None and depth_scale is not None:
        raise InvalidInput("depth_scale: it describes a depth map, and none was given.")
    opened, original = open_photo(photo, size, memory), None
    if intrinsics is not None:
        original = _camera(intrinsics, opened.size)
    elif opened.focal_px:
        original = Camera.centred(*opened.size, opened.focal_px)
    return Scene(
        opened.pixels,
        cropped(original, size) if original else Camera.centred(*size),
        calibrated=original is not None,
        depth=None if depth is None else open_depth(depth, opened.size, size, memory, depth_scale),
        from_exif=original is not None and intrinsics is None,
    )


def cropped(camera: Camera, size: Size) -> Camera:
    """`camera` after its picture is centre-cropped to `size`."""
    left, top, right, _ = centre_crop((camera.width, camera.height), size)
    scale = size[0] / (right - left)
    shifted = camera.fx, camera.fy, camera.cx - left, camera.cy - top
    return Camera(*size, *(value * scale for value in shifted))


def _camera(intrinsics: Intrinsics, size: Size) -> Camera | None:
    if isinstance(intrinsics, str) and intrinsics == "ignore-exif":
        return None
    values = intrinsics.strip("[]() ").split(",") if isinstance(intrinsics, str) else intrinsics
    try:
        fx, fy, cx, cy = map(float, values)
    except (TypeError, ValueError):
        raise InvalidInput(
            "The intrinsics must be four numbers, fx,fy,cx,cy, or `ignore-exif`."
        ) from None
    width, height = size
    if not (0.05 < fx / width < 100 and 0.2 < fy / fx < 5 and 0 < cx < width and 0 < cy < height):
        raise InvalidInput(
            f"The intrinsics {fx:g},{fy:g},{cx:g},{cy:g} do not fit a {width}×{height} photo. "
            "Give fx,fy,cx,cy in its pixels."
        )
    return Camera(width, height, fx, fy, cx, cy)
