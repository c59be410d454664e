"""A caller's depth map: 16-bit PNG in millimetres, or floats in metres. 0 means unknown."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from worldengine.arrays import Depth
from worldengine.errors import InvalidInput
from worldengine.geometry.depth.base import FAR_M, NEAR_M
from worldengine.io.footprint import bytes_to_decode, check_memory
from worldengine.io.photo import Size, Source, centre_crop, decoding, open_image, read_file
from worldengine.io.upright import Upright

_FORMS = "Give a 16-bit grey PNG in millimetres, or a .npy of floats in metres."
_NO_READING = 65535
"""What sensors such as the Kinect write where they measured nothing."""
_ARRAY_BYTES_PER_PIXEL = 8
"""An array is held in float32 twice, by numpy and by Pillow."""


def open_depth(
    source: Source,
    photo_size: Size,
    size: Size,
    memory: float = math.inf,
    scale: float | None = None,
) -> Depth:
    """Read the map of an upright photo of `photo_size`, and crop it as the photo is cropped.

    The map may have another size of the same shape. `scale` of its units make a metre.
    """
    if scale is not None and not 1e-3 <= scale <= 1e6:
        raise InvalidInput(
            "depth_scale: give the depth map's units in a metre, such as 1000 for millimetres."
        )
    picture, units_per_m = _read(source, memory, scale)
    _check_shape(picture.size, photo_size)

    def inverse(band: Image.Image) -> Image.Image:
        stored_HW = np.asarray(band, np.float32)
        values_HW = np.where(stored_HW == _NO_READING, 0, stored_HW) / np.float32(units_per_m)
        if (values_HW < 0).any():
            raise InvalidInput(
                "The depth map has negative values. Give distances, with 0 for unknown."
            )
        known_HW = values_HW > 0  # sensors also write NaN for unknown
        return Image.fromarray(np.where(known_HW, 1 / values_HW.clip(NEAR_M, FAR_M), np.float32(0)))

    left, top, right, bottom = centre_crop(photo_size, size)
    x, y = picture.size[0] / photo_size[0], picture.size[1] / photo_size[1]
    box = left * x, top * y, min(right * x, picture.size[0]), min(bottom * y, picture.size[1])
    nearest_HW = np.asarray(picture.resized(size, box, Image.Resampling.NEAREST, inverse))
    smooth_HW = np.asarray(picture.resized(size, box, Image.Resampling.BILINEAR, inverse))
    if not nearest_HW.any():
        raise InvalidInput(
            "The depth map has no known depth in the part of the photo that is used."
        )
    # Blending suits surfaces, but across an edge it would leave points in mid-air.
    inverse_HW = np.where(np.abs(smooth_HW - nearest_HW) < 0.02 * nearest_HW, smooth_HW, nearest_HW)
    depth_HW: Depth = np.divide(1, inverse_HW, out=np.zeros_like(inverse_HW), where=inverse_HW > 0)
    return depth_HW


def _read(source: Source, memory: float, scale: float | None) -> tuple[Upright, float]:
    """The map, and how many of its units make a metre."""
    if not isinstance(source, np.ndarray | Image.Image):
        source = read_file(source, "depth map")
        if source.startswith(np.lib.format.MAGIC_PREFIX):
            source = _load_npy(source)
    if isinstance(source, np.ndarray):
        if source.ndim == 3 and 1 in source.shape[::2]:
            source = source[..., 0] if source.shape[2] == 1 else source[0]
        if source.ndim != 2 or not source.size:
            raise InvalidInput(f"The depth map has shape {source.shape}. Give rows and columns.")
        if source.dtype.kind not in "fiu":
            raise InvalidInput(f"The depth map holds {source.dtype}. {_FORMS}")
        check_memory(source.nbytes + _ARRAY_BYTES_PER_PIXEL * source.size, memory, "depth map")
        if scale is None and _like_millimetres(source):
            raise InvalidInput(
                "The depth map's whole numbers look like millimetres. "
                "Give metres, or its units in a metre as `depth_scale`."
            )
        return Upright(Image.fromarray(source.astype(np.float32))), scale or 1
    with decoding("depth map", _FORMS):
        image = open_image(source, "depth map")
        if not image.mode.startswith(("I", "F")):
            raise InvalidInput(f"The depth map is not 16-bit grey (it is {image.mode}). {_FORMS}")
        check_memory(bytes_to_decode(image, image.size), memory, "depth map")
        return Upright(image), scale or (1 if image.mode == "F" else 1000)


def _load_npy(data: bytes) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:
        raise InvalidInput(f"The depth map's .npy is truncated or damaged. {_FORMS}") from error
    return array


def _like_millimetres(values: NDArray[Any]) -> bool:
    """For floats size alone does not tell: a map in metres may have a far sky, or be aerial."""
    if values.dtype.kind != "f":
        return bool(values.max() > 200)
    known = values[np.isfinite(values) & (values > 0)]
    return bool(known.size and np.median(known) > 200 and (known == known.round()).all())


def _check_shape(size: Size, photo_size: Size) -> None:
    """The smaller may be off by the pixel that scaling rounds away."""
    (width, height), larger = sorted([size, photo_size], key=math.prod)
    if abs(width * larger[1] - height * larger[0]) > max(larger):
        raise InvalidInput(
            f"The depth map is {size[0]}×{size[1]}, which is not the shape of the upright photo, "
            f"{photo_size[0]}×{photo_size[1]}. Give a map of the same view, at any size."
        )
