"""How much memory a picture takes to decode, told from its header."""

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from worldengine.errors import TooLarge

_PILLOW_BYTES_PER_PIXEL = 4
_BYTES_PER_PIXEL = {"HEIF": 10, "WEBP": 12, "TIFF": 12, "AVIF": 15}
"""These decoders hold the whole picture beside Pillow's copy. Each covers its measured peak."""
_EDGE_PIXELS = 4
"""Each row and column has its own overhead, which tells in a very thin picture."""


class OverMemory(TooLarge):
    """A caller with more memory to spare could open the file."""


def bytes_to_decode(image: Image.Image, stored: tuple[int, int]) -> int:
    """`stored` is the size in the file, of which a JPEG may be set to decode a reduction."""
    pixels = (image.width + _EDGE_PIXELS) * (image.height + _EDGE_PIXELS)
    needed = pixels * _BYTES_PER_PIXEL.get(image.format or "", _PILLOW_BYTES_PER_PIXEL)
    if isinstance(image, JpegImageFile) and image.info.get("progressive"):
        # Every coefficient is kept, in two bytes, until the last scan.
        samples = [across * down for _, across, down, _ in image.layer]
        needed += 2 * stored[0] * stored[1] * sum(samples) // max(samples)
    return needed


def check_memory(needed: int, memory: float, what: str) -> None:
    if needed > memory:
        raise OverMemory(
            f"The {what} would take {needed // 10**6} MB to open, and the limit is "
            f"{memory / 10**6:.0f} MB. Scale it down, or send it as PNG."
        )
