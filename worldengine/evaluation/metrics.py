"""Measures of pictures that need no network. This module loads no torch."""

import numpy as np

from worldengine.arrays import Mask, Pixels

MAX_PSNR_DB = 100.0
"""What equal pictures score, so that means stay finite."""


def psnr(a: Pixels, b: Pixels, mask: Mask | None = None) -> float:
    """Peak signal-to-noise ratio in dB over RGB, on the pixels of `mask` if there is one."""
    if a.shape != b.shape:
        raise ValueError(f"Pictures of shapes {a.shape} and {b.shape} cannot be compared.")
    if mask is not None:
        a, b = a[mask], b[mask]
    if not a.size:
        raise ValueError("There are no pixels to compare.")
    error = np.square(np.subtract(a, b, dtype=np.float32)).mean(dtype=np.float64)
    return min(float(10 * np.log10(255**2 / error)), MAX_PSNR_DB) if error else MAX_PSNR_DB
