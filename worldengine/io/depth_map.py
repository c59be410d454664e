"""A caller's depth map: 16-bit PNG in millimetres, or an array in metres. 0 means unknown."""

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
_ARRAY_BYTES_PER_PIXEL = 8
"""An array is held in float32 twice, by numpy and by Pillow."""


def open_depth(source: Source, photo_size: Size, size: Size, memory: float = math.inf) -> Depth:
    """Read the map of an upright photo of `photo_size`, and crop it as the photo is cropped."""
    picture, units_per_m = _read(source, photo_size, memory)

    def inverse(band: Image.Image) -> Image.Image:
        values_HW = np.asarray(band, np.float32) / np.float32(units_per_m)
        if (values_HW < 0).any():
            raise InvalidInput(
                "The depth map has negative values. Give distances, with 0 for unknown."
            )
        known_HW = values_HW > 0  # sensors also write NaN for unknown
        return Image.fromarray(np.where(known_HW, 1 / values_HW.clip(NEAR_M, FAR_M), np.float32(0)))

    box = centre_crop(photo_size, size)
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


def _read(source: Source, photo_size: Size, memory: float) -> tuple[Upright, int]:
    """The map, and how many of its units make a metre."""
    if not isinstance(source, np.ndarray | Image.Image):
        source = read_file(source, "depth map")
        if source.startswith(np.lib.format.MAGIC_PREFIX):
            source = _load_npy(source)
    if isinstance(source, np.ndarray):
        _check_shape(source.shape, photo_size)
        if source.dtype.kind not in "fiu":
            raise InvalidInput(f"The depth map holds {source.dtype}. {_FORMS}")
        check_memory(source.nbytes + _ARRAY_BYTES_PER_PIXEL * source.size, memory, "depth map")
        if _like_millimetres(source):
            raise InvalidInput(f"The depth map's whole numbers look like millimetres. {_FORMS}")
        return Upright(Image.fromarray(source.reshape(photo_size[::-1]).astype(np.float32))), 1
    with decoding("depth map", _FORMS):
        image = open_image(source, "depth map")
        if not image.mode.startswith("I"):
            raise InvalidInput(f"The depth map is not 16-bit grey (it is {image.mode}). {_FORMS}")
        check_memory(bytes_to_decode(image, image.size), memory, "depth map")
        picture = Upright(image)
    _check_shape(picture.size[::-1], photo_size)
    return picture, 1000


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


def _check_shape(shape: tuple[int, ...], photo_size: Size) -> None:
    width, height = photo_size
    if shape not in ((height, width), (height, width, 1), (1, height, width)):
        raise InvalidInput(
            f"The depth map has shape {shape}, but the upright photo has {height} rows "
            f"and {width} columns. Give one depth for each pixel."
        )
