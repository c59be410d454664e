"""A photo in any common form, made into upright sRGB pixels with no metadata."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from worldengine.arrays import Pixels
from worldengine.errors import InvalidInput, TooLarge
from worldengine.io.boxes import check_whole
from worldengine.io.cicp import ColourSpace, named_space
from worldengine.io.footprint import bytes_to_decode, check_memory
from worldengine.io.upright import Upright

MAX_BYTES = 50_000_000
MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF", "BMP")

File = str | PathLike[str] | bytes | IO[bytes]
Source = File | Image.Image | NDArray[Any]
Size = tuple[int, int]
Box = tuple[float, float, float, float]

MAX_WHOLE = 4
"""A photo is kept up to this many times as wide or as high as the frame."""

_FORMS = "Use JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF or BMP."
_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}


@dataclass(frozen=True)
class Photo:
    pixels: Pixels
    """The centre crop, at the size asked for."""
    size: Size
    """Of the upright original."""
    focal_px: float | None
    """From EXIF, in pixels of the original."""
    whole: Pixels | None = None
    """The crop with equal margins of what it leaves out, if that was asked for and is any."""


def open_photo(source: Source, size: Size, memory: float = math.inf, whole: bool = False) -> Photo:
    """Refuses a photo whose decoding would take more than `memory` bytes."""
    with decoding("photo", _FORMS):
        data = None if isinstance(source, np.ndarray | Image.Image) else read_file(source, "photo")
        image = open_image(data or source, "photo")
        profile, stored = named_space(image, data) or image.info.get("icc_profile"), image.size
        # JPEG decodes several times faster at a reduced scale, and we shrink it anyway.
        image.draft(None, (side := max(size) * 3 // 2, side))
        check_memory(bytes_to_decode(image, stored), memory, "photo")
        reduction, drafted = round(stored[0] / image.width), image.size
        focal_px, upright = _focal_px(image, stored), Upright(image)
        original = stored if upright.size == drafted else (stored[1], stored[0])
        convert = partial(_eight_bit, white=_white(image))

        def crop(size: Size) -> Pixels:
            left, top, right, bottom = (edge / reduction for edge in centre_crop(original, size))
            resized = upright.resized(
                size, (left, top, right, bottom), Image.Resampling.BICUBIC, convert, reducing_gap=3
            )
            return np.array(_to_srgb(resized, profile))

        widened = with_margins(original, size) if whole else size
        return Photo(crop(size), original, focal_px, None if widened == size else crop(widened))


def read_header(source: Source) -> tuple[Size, bytes]:
    """A photo's stored size and its XMP tags, without decoding it."""
    with decoding("photo", _FORMS):
        image = open_image(source, "photo")
    xmp = image.info.get("xmp") or b""
    return image.size, xmp.encode() if isinstance(xmp, str) else xmp


def in_memory(source: Source) -> Source:
    """A photo that can be opened more than once."""
    return source if isinstance(source, np.ndarray | Image.Image) else read_file(source, "photo")


def with_margins(original: Size, size: Size) -> Size:
    """`size`, grown evenly by whole pixels to take in what its centre crop leaves out."""
    scale = max(size[0] / original[0], size[1] / original[1])
    width, height = (
        side + 2 * int(max(min(full * scale, MAX_WHOLE * side) - side, 0) / 2 + 1e-6)
        for full, side in zip(original, size, strict=True)
    )
    return width, height


def encode_png(frame: NDArray[np.uint8 | np.uint16]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def centre_crop(original: Size, size: Size) -> Box:
    """The largest centred box in `original` that has the shape of `size`."""
    width, height = original
    scale = min(width / size[0], height / size[1])
    x, y = max(width - size[0] * scale, 0) / 2, max(height - size[1] * scale, 0) / 2
    return x, y, width - x, height - y


def read_file(source: File, what: str) -> bytes:
    if isinstance(source, str | PathLike):
        try:
            with Path(source).open("rb") as file:
                return read_file(file, what)
        except OSError as error:
            raise InvalidInput(f"Cannot read the {what} {source}: {error.strerror}.") from None
    data = source if isinstance(source, bytes) else source.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise TooLarge(f"The {what} is over {MAX_BYTES // 10**6} MB. Save it smaller.")
    if not data:
        raise InvalidInput(f"The {what} is an empty file.")
    return data


def open_image(source: Source, what: str) -> Image.Image:
    """Open without decoding. Call within `decoding`."""
    _prepare_pillow()
    image: Image.Image
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise InvalidInput(f"The {what} array holds {source.dtype}; give uint8 [H, W, 3].")
        image = Image.fromarray(source)
    elif isinstance(source, Image.Image):
        image = source.copy()
    else:
        data = read_file(source, what)
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.format == "HEIF":
            check_whole(data)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def decoding(what: str, forms: str) -> Iterator[None]:
    """Turn the many errors of image decoders into ours."""
    try:
        yield
    except InvalidInput:
        raise
    except UnidentifiedImageError:
        raise InvalidInput(
            f"The {what} is not an image, or its header is truncated. {forms}"
        ) from None
    except Image.DecompressionBombError:
        raise TooLarge(
            f"The {what} is over {MAX_PIXELS // 10**6} megapixels. Scale it down."
        ) from None
    except Exception as error:
        raise InvalidInput(
            f"The {what} is truncated or damaged ({str(error).strip()}). Save or send it again."
        ) from error


@cache
def _prepare_pillow() -> None:
    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    # Pillow warns from 89 megapixels, which is below our own limit.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def _focal_px(image: Image.Image, size: Size) -> float | None:
    tags, tag = image.getexif().get_ifd(ExifTags.IFD.Exif), ExifTags.Base

    def number(name: int) -> float:
        try:
            return float(tags.get(name, 0))
        except (TypeError, ValueError):
            return 0

    diagonal_px = math.hypot(*size)
    focal_px = number(tag.FocalLengthIn35mmFilm) * diagonal_px / _FULL_FRAME_DIAGONAL_MM
    if not focal_px:
        unit_mm = _MM_PER_RESOLUTION_UNIT.get(tags.get(tag.FocalPlaneResolutionUnit, 2), math.inf)
        # The sensor's resolution refers to the picture as shot, which may since have shrunk.
        shot_px = max(number(tag.ExifImageWidth), number(tag.ExifImageHeight)) or max(size)
        focal_px = number(tag.FocalLength) * number(tag.FocalPlaneXResolution) / unit_mm
        focal_px *= max(size) / shot_px
    return focal_px if 0.15 < focal_px / diagonal_px < 50 else None


def _white(image: Image.Image) -> int:
    """The value that stands for white in a picture of more than eight bits."""
    if image.mode == "F":
        return 1 if np.max(image.getextrema()) <= 1 else 255
    return 65535


def _eight_bit(image: Image.Image, white: int) -> Image.Image:
    """In a mode that resamples properly, and with any transparency kept as alpha."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = Image.fromarray((values.clip(0, white) * np.float32(255 / white) + 0.5).astype("B"))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]))
        return grey
    if image.has_transparency_data:
        return image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _to_srgb(image: Image.Image, profile: ColourSpace | bytes | None) -> Image.Image:
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    colour = image.convert(image.mode.removesuffix("A"))
    if isinstance(profile, ColourSpace):
        colour = profile.to_srgb(colour)
    elif profile:
        try:
            srgb = ImageCms.createProfile("sRGB")
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            colour = ImageCms.buildTransform(source, srgb, colour.mode, "RGB").apply(colour)
        except (ImageCms.PyCMSError, OSError):
            pass  # Viewers, too, ignore a profile that is damaged or is for another mode.
    page = Image.new("RGB", image.size, "white")
    page.paste(colour.convert("RGB"), mask=alpha)
    return page
