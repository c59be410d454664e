"""What a world starts from: a picture, its camera and perhaps its depth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Literal, Self

import numpy as np

from worldengine.arrays import Depth, Pixels
from worldengine.camera import Camera
from worldengine.errors import InvalidInput, UnreadableSnapshot
from worldengine.geometry.panorama import Panorama
from worldengine.geometry.views import PosedImage
from worldengine.io.depth_map import open_depth
from worldengine.io.photo import Size, Source, centre_crop, open_photo
from worldengine.snapshot import FORMAT, pack, under, unpack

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
    whole: PosedImage | None = None
    """The photo before it was cropped, at the same scale, with `image` in its middle."""
    views: tuple[PosedImage, ...] = ()
    """The other frames of a clip."""
    panorama: Panorama | None = None

    @property
    def has_depth(self) -> bool:
        return (self.panorama.distance if self.panorama else self.depth) is not None

    def frame_in(self, whole: PosedImage) -> tuple[slice, slice]:
        """The rows and columns of `whole` that `image` shows."""
        top, left, _ = np.subtract(whole.image.shape, self.image.shape) // 2
        return np.s_[top : top + self.camera.height, left : left + self.camera.width]

    @property
    def intrinsics_source(self) -> IntrinsicsSource:
        if self.panorama or not self.calibrated:
            return "default"
        return "exif" if self.from_exif else "given"

    def to_bytes(self) -> bytes:
        parts = {"whole": self.whole, "panorama": self.panorama} | dict(enumerate(self.views))
        return pack(
            **{
                f"{folder}/{name}": array
                for folder, part in parts.items()
                for name, array in (part.arrays() if part else {}).items()
            },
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
        whole, panorama = under("whole", arrays), under("panorama", arrays)
        return cls(
            arrays["image"],
            camera,
            bool(arrays["calibrated"][0]),
            arrays.get("depth"),
            "from_exif" in arrays,
            PosedImage.of(whole) if whole else None,
            tuple(map(PosedImage.of, takewhile(bool, (under(str(i), arrays) for i in count())))),
            Panorama.of(panorama) if panorama else None,
        )


def open_scene(
    photo: Source,
    size: Size,
    depth: Source | None = None,
    intrinsics: Intrinsics | None = None,
    memory: float = math.inf,
    depth_scale: float | None = None,
    whole: bool = True,
) -> Scene:
    """Centre-crop a photo, and what is known about it, to `size`, and keep the `whole` beside it.

    Raises `OverMemory` before it would decode a file that takes more than `memory` bytes to open.
    """
    if depth is None and depth_scale is not None:
        raise InvalidInput("depth_scale: it describes a depth map, and none was given.")
    opened, original = open_photo(photo, size, memory, whole), None
    if intrinsics is not None:
        original = _camera(intrinsics, opened.size)
    elif opened.focal_px:
        original = Camera.centred(*opened.size, opened.focal_px)
    scene = Scene(
        opened.pixels,
        cropped(original, size) if original else Camera.centred(*size),
        calibrated=original is not None,
        from_exif=original is not None and intrinsics is None,
    )
    image = opened.pixels if opened.whole is None else opened.whole
    (height, width, _), (fx, fy, cx, cy) = image.shape, scene.camera.intrinsics
    camera = Camera(width, height, fx, fy, cx + (width - size[0]) / 2, cy + (height - size[1]) / 2)
    view = PosedImage(image, camera)
    if depth is not None:
        depth_HW = open_depth(depth, opened.size, (width, height), memory, depth_scale)
        view, framed_HW = replace(view, depth=depth_HW), depth_HW[scene.frame_in(view)]
        if not framed_HW.any():
            raise InvalidInput("The depth map has no known depth in the first frame's part of it.")
        scene = replace(scene, depth=framed_HW)
    return scene if opened.whole is None else replace(scene, whole=view)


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
    return checked_camera((fx, fy, cx, cy), size)


def checked_camera(intrinsics: tuple[float, float, float, float], size: Size) -> Camera:
    (fx, fy, cx, cy), (width, height) = intrinsics, size
    if not (0.05 < fx / width < 100 and 0.2 < fy / fx < 5 and 0 < cx < width and 0 < cy < height):
        raise InvalidInput(
            f"The intrinsics {fx:g},{fy:g},{cx:g},{cy:g} do not fit a {width}×{height} photo. "
            "Give fx,fy,cx,cy in its pixels."
        )
    return Camera(width, height, fx, fy, cx, cy)
