"""The buffers that the cloud is drawn into, and the passes that finish a picture.

Numba compiles the loops here and in `raster`. They release the GIL, and give the same
bits on every run. `w` is inverse depth throughout: it is linear across a plane's picture.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Mask, Pixels

Function = TypeVar("Function", bound=Callable[..., Any])

_BLUR_CELL = 8


def kernel(function: Function) -> Function:
    return cast(Function, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


def inner(function: Function) -> Function:
    """A kernel that allocates nothing, and so need not count references to its arrays."""
    options: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "_nrt": False}
    return cast(Function, numba.njit(function, cache=True, **options))


class Canvas(NamedTuple):
    colour: Pixels
    """It has no channels where only the shape is wanted."""
    w: Depth
    clarity: Depth
    """1 where the surface is sharp enough to show, 0 where it is not or there is none."""
    gap: Mask
    """Set where the pixel only bridges the space behind an edge, with the far side's colour."""
    bridge: Depth
    """In a gap, the `w` of the bridge itself. There `w` is that of its far side."""
    bar: Depth
    """The `w` that a later patch must exceed."""
    owner: NDArray[np.int16]
    """The patch that drew the pixel, or -1."""

    @classmethod
    def blank(cls, width: int, height: int, channels: int) -> "Canvas":
        shape = height, width
        w, clarity, bridge, bar = (np.zeros(shape, np.float32) for _ in range(4))
        colour, gap = np.zeros((*shape, channels), np.uint8), np.zeros(shape, np.bool_)
        return cls(colour, w, clarity, gap, bridge, bar, np.full(shape, -1, np.int16))

    def rows(self, top: int, bottom: int) -> "Canvas":
        """A view of some rows, which one thread can draw into while another has the rest."""
        return Canvas._make(buffer[top:bottom] for buffer in self)


@kernel
def close_cracks(canvas: Canvas) -> None:
    """Give an empty pixel the value of the one before it, if the gap ends within three."""
    colour, w, clarity, gap, bridge, _, owner = canvas
    height, width = w.shape
    for y in range(height):
        for x in range(width):
            if owner[y, x] >= 0:
                continue
            right, below = min(x + 3, width - 1), min(y + 3, height - 1)
            if x and owner[y, x - 1] >= 0 and max(owner[y, (x + right) // 2], owner[y, right]) >= 0:
                i, j = y, x - 1
            elif (
                y and owner[y - 1, x] >= 0 and max(owner[(y + below) // 2, x], owner[below, x]) >= 0
            ):
                i, j = y - 1, x
            else:
                continue
            w[y, x], clarity[y, x], bridge[y, x] = w[i, j], clarity[i, j], bridge[i, j]
            gap[y, x], owner[y, x] = gap[i, j], owner[i, j]
            for k in range(colour.shape[2]):
                colour[y, x, k] = colour[i, j, k]


@kernel
def soften_gaps(colour: Pixels, gap: Mask) -> None:
    """Blur the streaks that bridge gaps into one another, and leave all else sharp."""
    height, width = gap.shape
    cells = np.zeros((height // _BLUR_CELL + 4, width // _BLUR_CELL + 4, 4), np.float32)
    pixels = np.flatnonzero(gap)
    for pixel in pixels:
        y, x = divmod(pixel, width)
        for i in range(y // _BLUR_CELL, y // _BLUR_CELL + 3):
            for j in range(x // _BLUR_CELL, x // _BLUR_CELL + 3):
                for k in range(3):
                    cells[i, j, k] += colour[y, x, k]
                cells[i, j, 3] += 1
    mix = np.zeros(4)
    for pixel in pixels:
        y, x = divmod(pixel, width)
        v, u = (y + 0.5) / _BLUR_CELL + 0.5, (x + 0.5) / _BLUR_CELL + 0.5
        i, j = int(v), int(u)
        for k in range(4):
            upper = cells[i, j, k] + (cells[i, j + 1, k] - cells[i, j, k]) * (u - j)
            lower = cells[i + 1, j, k] + (cells[i + 1, j + 1, k] - cells[i + 1, j, k]) * (u - j)
            mix[k] = upper + (lower - upper) * (v - i)
        for k in range(3):
            colour[y, x, k] = mix[k] / mix[3] + 0.5


@kernel
def lay_over(colour: Pixels, opacity: Depth, beneath: Pixels) -> None:
    """Let `beneath` show through wherever `colour` is not opaque."""
    for y in range(beneath.shape[0]):
        for x in range(beneath.shape[1]):
            share = opacity[y, x]
            if share < 1:
                for k in range(3):
                    colour[y, x, k] = colour[y, x, k] * share + beneath[y, x, k] * (1 - share) + 0.5
