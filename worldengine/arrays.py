"""Array aliases. Suffixes give shapes: T frames, H rows, W columns, N points."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""sRGB, `[H, W, 3]` or `[T, H, W, 3]`."""

Depth = NDArray[np.float32]
"""Metres along the camera's z axis, `[H, W]`; 0 means unknown."""

Pose = NDArray[np.float64]
"""Camera-to-world, `[4, 4]` or `[T, 4, 4]`: OpenCV axes, metres, world = the first camera."""

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]
