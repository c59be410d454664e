"""Shrinking a decoded picture band by band, so that no second copy of it is ever made."""

import math
from collections.abc import Callable

from PIL import ExifTags, Image

_BAND_PIXELS = 1_000_000
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Upright:
    """A picture as its EXIF orientation says to show it. Making one decodes the picture."""

    def __init__(self, image: Image.Image) -> None:
        image.load()
        self._image = image
        self._orientation = image.getexif().get(ExifTags.Base.Orientation)
        self._on_its_side = self._orientation in (5, 6, 7, 8)
        self.size = image.size[::-1] if self._on_its_side else image.size

    def resized(
        self,
        size: tuple[int, int],
        box: tuple[float, float, float, float],
        resample: Image.Resampling,
        convert: Callable[[Image.Image], Image.Image],
        reducing_gap: float | None = None,
    ) -> Image.Image:
        """What `convert(picture).resize(...)` gives: each band is narrowed, and then all rows."""
        margin = 2 * max((box[2] - box[0]) / size[0], 1) + 1  # the reach of the widest filter
        left, top = (max(math.floor(edge - margin), 0) for edge in box[:2])
        right, bottom = (min(math.ceil(box[2 + i] + margin), self.size[i]) for i in (0, 1))
        rows, narrowed = max(_BAND_PIXELS // (right - left), 1), None
        for y in range(top, bottom, rows):
            band = convert(self._crop(left, y, right, min(y + rows, bottom)))
            columns = box[0] - left, 0, box[2] - left, band.height
            narrowed = narrowed or Image.new(band.mode, (size[0], bottom - top))
            band = band.resize((size[0], band.height), resample, columns, reducing_gap)
            narrowed.paste(band, (0, y - top))
        assert narrowed
        kept_rows = 0, box[1] - top, size[0], box[3] - top
        return narrowed.resize(size, resample, kept_rows, reducing_gap)

    def _crop(self, left: int, top: int, right: int, bottom: int) -> Image.Image:
        width, height = self.size
        if self._orientation in (2, 3, 6, 7):
            left, right = width - right, width - left
        if self._orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        stored = (top, left, bottom, right) if self._on_its_side else (left, top, right, bottom)
        part = self._image.crop(stored)
        return part.transpose(_TURNS[self._orientation]) if self._orientation in _TURNS else part
