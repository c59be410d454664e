"""A caller's depth map: 16-bit PNG in millimetres, or an array in metres. 0 means unknown."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from worldengine.arrays import Depth
from worldengine.errors import InvalidInput
from worldengine.geometry.depth.base import FAR_M, NEAR_M
from worldengine.io.photo import Size, Source, centre_crop, decoding, open_image, read_file

_FORMS = "Give a 16-bit grey PNG in millimetres, or a .npy of floats in metres."


def open_depth(source: Source, photo_size: Size, size: Size) -> Depth:
    """Read the map of an upright photo of `photo_size`, and crop it as the photo is cropped."""
    values_HW = _read(source, photo_size)
    if (values_HW < 0).any():
        raise InvalidInput("The depth map has negative values. Give distances, with 0 for unknown.")
    known_HW = values_HW > 0  # sensors also write NaN for unknown
    inverse = Image.fromarray(np.where(known_HW, 1 / values_HW.clip(NEAR_M, FAR_M), np.float32(0)))
    box = centre_crop(photo_size, size)
    nearest_HW = np.asarray(inverse.resize(size, Image.Resampling.NEAREST, box))
    smooth_HW = np.asarray(inverse.resize(size, Image.Resampling.BILINEAR, box))
    if not nearest_HW.any():
        raise InvalidInput(
            "The depth map has no known depth in the part of the photo that is used."
        )
    # Blending suits surfaces, but across an edge it would leave points in mid-air.
    inverse_HW = np.where(np.abs(smooth_HW - nearest_HW) < 0.02 * nearest_HW, smooth_HW, nearest_HW)
    depth_HW: Depth = np.divide(1, inverse_HW, out=np.zeros_like(inverse_HW), where=inverse_HW > 0)
    return depth_HW


def _read(source: Source, photo_size: Size) -> Depth:
    if not isinstance(source, np.ndarray | Image.Image):
        source = read_file(source, "depth map")
        if source.startswith(np.lib.format.MAGIC_PREFIX):
            source = _load_npy(source)
    if isinstance(source, np.ndarray):
        depth_HW = _metres(source, photo_size)
        if _like_millimetres(source):
            raise InvalidInput(f"The depth map's whole numbers look like millimetres. {_FORMS}")
        return depth_HW
    with decoding("depth map", _FORMS):
        image = open_image(source, "depth map")
        if not image.mode.startswith("I"):
            raise InvalidInput(f"The depth map is not 16-bit grey (it is {image.mode}). {_FORMS}")
        return _metres(np.asarray(ImageOps.exif_transpose(image)) / np.float32(1000), photo_size)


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


def _metres(values: NDArray[Any], photo_size: Size) -> Depth:
    width, height = photo_size
    if values.shape not in ((height, width), (height, width, 1), (1, height, width)):
        raise InvalidInput(
            f"The depth map has shape {values.shape}, but the upright photo has {height} rows "
            f"and {width} columns. Give one depth for each pixel."
        )
    if values.dtype.kind not in "fiu":
        raise InvalidInput(f"The depth map holds {values.dtype}. {_FORMS}")
    return values.reshape(height, width).astype(np.float32)
