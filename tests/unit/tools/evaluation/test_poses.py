import numpy as np
import pytest

from worldengine.camera import Camera, make_pose
from worldengine.io.posed import read_posed_clip
from worldengine.procedural import photograph
from worldengine.tools.evaluation.poses import camera_error, compare

CAMERA = Camera.centred(256, 144)
VIEWS = 6


def path(ahead_m=0.0, yaw_deg=0.0):
    shares = np.linspace(0, 1, VIEWS)
    return np.stack([make_pose((0, 0, ahead_m * s), yaw_deg * s) for s in shares])


def filmed(poses):
    return np.stack([photograph(4, CAMERA, pose, kind="street")[0] for pose in poses])


@pytest.fixture(scope="module")
def forward():
    return filmed(path(ahead_m=3))


@pytest.fixture(scope="module")
def turning():
    return filmed(path(yaw_deg=30))


def test_a_true_walk_scores_near_zero(forward):
    error = camera_error(forward, path(ahead_m=3), CAMERA)

    assert error.rotation_rad < 0.03
    assert error.translation_m < 0.4


def test_a_reversed_path_fails(forward):
    assert camera_error(forward[::-1], path(ahead_m=3), CAMERA).translation_m > 15


def test_a_true_turn_scores_near_zero_without_parallax(turning):
    error = camera_error(turning, path(yaw_deg=30), CAMERA)

    assert error.rotation_rad < 0.02
    assert error.translation_m is None


def test_a_wrong_turn_fails(turning):
    error = camera_error(turning, path(yaw_deg=-30), CAMERA)

    assert error.rotation_rad == pytest.approx(np.radians(30 * VIEWS), rel=0.02)


def test_a_frozen_video_fails_a_walk_and_a_turn(forward):
    frozen = forward[[0] * VIEWS]

    assert camera_error(frozen, path(ahead_m=3), CAMERA) is None
    assert camera_error(frozen, path(yaw_deg=30), CAMERA).rotation_rad > 1.5


@pytest.mark.parametrize("asked", [path(ahead_m=3), path(yaw_deg=30)])
def test_a_video_that_goes_blank_is_not_recovered(forward, asked):
    frames = forward.copy()
    frames[-1] = 128

    assert camera_error(frames, asked, CAMERA) is None


def test_the_reconstructions_own_scale_and_origin_do_not_count():
    error = compare(path(3, 20), make_pose((4, 1, 2), 70, 10) @ path(45, 20))

    assert (error.rotation_rad, error.translation_m) == pytest.approx((0, 0), abs=1e-6)


@pytest.mark.parametrize("name", ["hololens-office", "kitti-street"])
def test_the_poses_of_a_real_clip_are_recovered(real_data, name):
    clip = read_posed_clip(real_data / "posed" / name)
    error = camera_error(clip.frames, clip.poses, clip.camera)

    assert np.degrees(error.rotation_rad) / len(clip.frames) < 0.4
    assert error.translation_m / len(clip.frames) < 0.02
