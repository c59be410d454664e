import numpy as np
import pytest
from scipy.linalg import sqrtm

from worldengine.tools.evaluation.metrics import (
    MAX_PSNR_DB,
    colour_drift,
    frame_changes,
    frechet_distance,
    psnr,
    seam_flicker,
    ssim,
)


@pytest.fixture
def texture():
    return np.random.default_rng(0).integers(40, 200, (24, 96, 3), np.uint8)


@pytest.fixture
def pan(texture):
    return np.stack([np.roll(texture, shift, axis=1) for shift in range(17)])


def test_psnr_of_a_known_error(texture):
    assert psnr(texture, texture + 5) == pytest.approx(20 * np.log10(255 / 5))
    assert psnr(texture + 5, texture) == psnr(texture, texture + 5)
    assert psnr(texture, texture) == MAX_PSNR_DB


def test_psnr_reads_only_the_mask_and_refuses_an_empty_one(texture):
    spoiled, mask = texture.copy(), np.zeros(texture.shape[:2], bool)
    spoiled[:12] = 0
    with pytest.raises(ValueError, match="no pixels"):
        psnr(texture, spoiled, mask)
    mask[12:] = True
    assert psnr(texture, spoiled, mask) == MAX_PSNR_DB
    assert psnr(texture, spoiled, ~mask) < 10


def test_psnr_does_not_broadcast(texture, pan):
    with pytest.raises(ValueError, match="cannot be compared"):
        psnr(texture, pan)


def test_ssim_follows_its_definition_on_one_window(texture):
    a, b = texture[:11, :11, :1], texture[:11, :11, :1] // 2 + texture[:11, 20:31, :1] // 3
    line = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    weights = np.outer(line, line).ravel()
    mean_a, mean_b = (np.average(x.ravel(), weights=weights) for x in (a, b))
    (var_a, both), (_, var_b) = np.cov(a.ravel(), b.ravel(), aweights=weights, ddof=0)
    expected = (2 * mean_a * mean_b + 6.5025) / (mean_a**2 + mean_b**2 + 6.5025)
    expected *= (2 * both + 58.5225) / (var_a + var_b + 58.5225)

    assert ssim(a, b) == pytest.approx(expected, abs=1e-4)


def test_ssim_forgives_brightness_but_not_a_shift(pan):
    assert ssim(pan[0], pan[0] + 10) > 0.99
    assert ssim(pan[0], pan[3]) < 0.1


def test_a_colour_ramp_drifts_and_a_pan_does_not(pan):
    ramp = pan + (np.arange(17)[:, None, None, None] * np.array([2, 0, 0])).astype(np.uint8)

    assert colour_drift(pan).max() < 1e-6
    assert colour_drift(ramp)[-1] > colour_drift(ramp)[8] > 5


def test_colour_drift_is_cielab():
    black, white, red = np.array([[0, 0, 0], [255, 255, 255], [255, 0, 0]], np.uint8)
    frames = np.stack([black, white, red])[:, None, None]

    assert colour_drift(frames) == pytest.approx([0, 100, np.hypot(53.24, 104.55)], abs=0.1)


def test_seams_show_when_they_jump_or_double_a_frame(pan):
    seams = [0, 4, 8, 12]
    jumping, doubled = pan // 8, pan.copy()
    jumping[1:5] += 40
    jumping[9:13] += 40
    doubled[1::4] = doubled[:-1:4]

    assert seam_flicker(frame_changes(pan), seams) == pytest.approx(1)
    assert seam_flicker(frame_changes(jumping), seams) > 4
    assert seam_flicker(frame_changes(doubled), seams) < 0.1


def test_steps_of_one_frame_have_no_flicker_score(pan):
    assert seam_flicker(frame_changes(pan), range(16)) is None


def test_frechet_distance_agrees_with_the_matrix_square_root():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(50, 6)), random.normal(1, 2, (40, 6))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    expected = np.square(a.mean(0) - b.mean(0)).sum()
    expected += np.trace(cov_a + cov_b - 2 * sqrtm(cov_a @ cov_b))

    assert frechet_distance(a, b) == pytest.approx(expected)


def test_frechet_distance_is_exact_with_fewer_videos_than_features():
    a = np.random.default_rng(0).normal(size=(3, 400))

    assert frechet_distance(a, a[::-1]) == pytest.approx(0, abs=1e-9)
    assert frechet_distance(a, a + 0.5) == pytest.approx(100)
