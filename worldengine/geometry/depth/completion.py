"""Filling the holes that a sensor leaves."""

import numpy as np
from PIL import Image

from worldengine.arrays import Depth


def complete(depth: Depth) -> Depth:
    """Keep every known value, and spread them smoothly into the zeros."""
    known = depth > 0
    if known.all():
        return depth
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=known)
    return np.where(known, depth, 1 / _push_pull(inverse, known.astype(np.float32)))


def _push_pull(weighted_HW: Depth, weight_HW: Depth) -> Depth:
    """Where a pixel has too little weight, take the rest from a picture of half the size."""
    height, width = weight_HW.shape
    if weight_HW.size == 1:
        return weighted_HW / weight_HW
    halved = (np.asarray(Image.fromarray(plane).reduce(2)) for plane in (weighted_HW, weight_HW))
    coarse = Image.fromarray(_push_pull(*halved)).resize((width, height), Image.Resampling.BILINEAR)
    share = np.minimum(4 * weight_HW, 1)
    filled: Depth = share * weighted_HW / np.maximum(weight_HW, 1e-12) + (1 - share) * coarse
    return filled
