"""Measures of pictures that need no network. This module loads no torch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter

from worldengine.arrays import Floats, Mask, Pixels

MAX_PSNR_DB = 100.0
"""What equal pictures score, so that means stay finite."""

_SSIM_RADIUS = 5
_SSIM_C1, _SSIM_C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_XYZ_OF_RGB = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
_STILL = 0.1  # grey levels; keeps a ratio of two changes finite when nothing moves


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


def ssim(a_HW3: Pixels, b_HW3: Pixels) -> float:
    """Structural similarity (Wang et al., 2004): an 11×11 Gaussian window, averaged over RGB."""

    def local_mean(values_HW3: Floats) -> Floats:
        blurred: Floats = gaussian_filter(values_HW3, 1.5, radius=_SSIM_RADIUS, axes=(0, 1))
        return blurred[_SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS]

    a, b = a_HW3.astype(np.float32), b_HW3.astype(np.float32)
    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = local_mean(a * b) - product, local_mean(a * a + b * b) - squares
    luminance = (2 * product + _SSIM_C1) / (squares + _SSIM_C1)
    return float(np.mean(luminance * (2 * covariance + _SSIM_C2) / (variances + _SSIM_C2)))


def colour_drift(frames: Pixels) -> Floats:
    """`[T]`: how far each frame's mean colour is from the first's, as CIELAB ΔE (1976)."""
    srgb_T3 = frames.sum(1, np.uint32).mean(1) / (255 * frames.shape[1])
    linear_T3 = np.where(srgb_T3 > 0.04045, ((srgb_T3 + 0.055) / 1.055) ** 2.4, srgb_T3 / 12.92)
    xyz_3T = (linear_T3 @ _XYZ_OF_RGB.T / _XYZ_OF_RGB.sum(1)).T
    x, y, z = np.where(xyz_3T > (6 / 29) ** 3, np.cbrt(xyz_3T), xyz_3T * 841 / 108 + 4 / 29)
    lab_T3 = np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)
    distances_T: Floats = np.linalg.norm(lab_T3 - lab_T3[0], axis=1)
    return distances_T


def frame_changes(frames: Pixels) -> Floats:
    """`[T - 1]`: the mean absolute change from each frame to the next, in grey levels."""
    return np.array([(np.maximum(a, b) - np.minimum(a, b)).mean() for a, b in pairwise(frames)])


def seam_flicker(changes: Floats, seams: Sequence[int]) -> float | None:
    """The change across seams over the change inside steps: 1 if seams cannot be told.

    `seams` index `changes`. Doubled frames bring the ratio below 1.
    """
    inside = np.delete(changes, seams)
    if not len(inside):
        return None
    return float((changes[list(seams)].mean() + _STILL) / (inside.mean() + _STILL))


def frechet_distance(a_ND: Floats, b_MD: Floats) -> float:
    """Between Gaussians fitted to two sets of feature vectors, each of two or more."""
    root_a, root_b = ((x - x.mean(0)) / np.sqrt(len(x) - 1) for x in (a_ND, b_MD))
    # The singular values of this product are the eigenvalues of sqrt(cov_a @ cov_b). Unlike a
    # matrix square root, they stay exact when there are fewer videos than features.
    shared = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    spread = np.square(root_a).sum() + np.square(root_b).sum() - 2 * shared
    return max(float(np.square(a_ND.mean(0) - b_MD.mean(0)).sum() + spread), 0.0)
