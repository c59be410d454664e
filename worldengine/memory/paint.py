"""Making a whole picture of a render that has gaps."""

import numpy as np

from worldengine.arrays import Depth, Mask, Pixels
from worldengine.memory.raster import kernel

_CELL = 8


@kernel
def soften_gaps(colour: Pixels, gap: Mask) -> None:
    """Blur the streaks that bridge gaps into one another, and leave all else sharp."""
    height, width = gap.shape
    sums = np.zeros((height // _CELL + 4, width // _CELL + 4, 4), np.float32)
    rows, columns = np.nonzero(gap)
    for y, x in zip(rows, columns):  # noqa: B905 (Numba's zip has no `strict`)
        for i in range(y // _CELL, y // _CELL + 3):
            for j in range(x // _CELL, x // _CELL + 3):
                for k in range(3):
                    sums[i, j, k] += colour[y, x, k]
                sums[i, j, 3] += 1
    mix = np.zeros(4)
    for y, x in zip(rows, columns):  # noqa: B905
        v, u = (y + 0.5) / _CELL + 0.5, (x + 0.5) / _CELL + 0.5
        i, j, s, t = int(v), int(u), u % 1, v % 1
        for k in range(4):
            upper = sums[i, j, k] * (1 - s) + sums[i, j + 1, k] * s
            lower = sums[i + 1, j, k] * (1 - s) + sums[i + 1, j + 1, k] * s
            mix[k] = upper * (1 - t) + lower * t
        for k in range(3):
            colour[y, x, k] = mix[k] / mix[3] + 0.5


@kernel
def lay_over(colour: Pixels, opacity: Depth, beneath: Pixels) -> None:
    height, width = opacity.shape
    for y in range(height):
        for x in range(width):
            share = opacity[y, x]
            if share < 1:
                for k in range(3):
                    colour[y, x, k] = colour[y, x, k] * share + beneath[y, x, k] * (1 - share) + 0.5
