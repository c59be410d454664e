"""Directing the camera: shots, keyframes, speed and timed moves."""

from dataclasses import replace

import numpy as np
import pytest

from worldengine import Engine
from worldengine.actions import Move, Shot, parse_action, split
from worldengine.camera import Camera, check_rigid, heading, invert, make_pose, transform
from worldengine.errors import InvalidInput
from worldengine.geometry.depth.base import FAR_M
from worldengine.geometry.framing import aim
from worldengine.models.preview.specs import PREVIEW

CAMERA = Camera.centred(64, 48)
START = make_pose((1, -2, 3), 90, 30)
UNEVEN = replace(PREVIEW, step_frames=(8, 12, 12))


def wall(metres):
    return np.full((48, 64), metres, np.float32)


def path_of(action, depth=None, spec=PREVIEW, start=START):
    action = parse_action(action)
    if isinstance(action, Shot):
        action = aim(action, wall(4) if depth is None else depth, CAMERA)
    poses = [start]
    for number, one in enumerate(split(action, spec, 0, start), 1):
        poses += [*one.path(poses[-1], spec.frames_in(number), spec)]
    check_rigid(np.array(poses))
    return np.array(poses)


@pytest.mark.parametrize(
    ("shot", "offset", "yaw", "pitch"),
    [
        ("dolly", (3**0.5, -1, 0), 90, 30),
        ("truck", (0, 0, -2), 90, 30),
        ("crane", (0, -2, 0), 90, 30),
        ("pan", (0, 0, 0), 92, 30),
        ("tilt", (0, 0, 0), 90, 32),
    ],
)
def test_a_shot_goes_its_amount_and_eases_in_and_out(shot, offset, yaw, pitch):
    path = path_of({"shot": shot, "amount": 2})
    assert len(path) == 49
    np.testing.assert_allclose(path[-1], make_pose(START[:3, 3] + offset, yaw, pitch), atol=1e-9)
    speeds = np.abs(np.diff(path, axis=0)).max((1, 2))
    assert max(speeds[0], speeds[-1]) < 0.05 * speeds[24]


@pytest.mark.parametrize("shot", ["orbit", "dolly"])
def test_the_target_keeps_its_place_in_the_picture(shot):
    depth = wall(9)
    depth[:24, :32] = 3
    path = path_of({"shot": shot, "amount": 2, "target": [16.5 / 64, 12.5 / 48]}, depth)
    point = transform(START, 3 * CAMERA.rays()[12, 16][None])
    pixels = [CAMERA.project(transform(invert(pose), point))[0] for pose in path]
    np.testing.assert_allclose(pixels, [(16.5, 12.5)] * 49, atol=1e-4)


def test_an_orbit_goes_to_the_right():
    end = path_of({"shot": "orbit", "amount": 90}, start=np.eye(4))[-1]
    np.testing.assert_allclose(end, make_pose((4, 0, 4), -90), atol=1e-9)


@pytest.mark.parametrize("shot", ["orbit", "dolly", "truck", "crane"])
def test_a_default_amount_grows_with_the_scene_and_ignores_the_sky(shot):
    def travel(depth):
        return np.linalg.norm(path_of({"shot": shot}, depth)[-1, :3, 3] - START[:3, 3])

    under_sky = wall(2)
    under_sky[:30] = FAR_M
    assert 0.2 < travel(wall(2)) < 1
    assert travel(wall(200)) == pytest.approx(100 * travel(wall(2)))
    assert travel(under_sky) == pytest.approx(travel(wall(2)))


def test_keyframes_are_met_on_time_without_a_corner_or_an_overshoot():
    first, second = make_pose((2, -2, 3), 170, 10), make_pose((5, -2, 9), -130, 10)
    stops = [(1, first), (2, second), (3, second)]
    keyframes = [{"seconds": seconds, "pose": pose.tolist()} for seconds, pose in stops]
    path = path_of({"keyframes": keyframes}, spec=UNEVEN)
    np.testing.assert_allclose(path[16], first, atol=1e-9)
    np.testing.assert_allclose(path[32:], [second] * 21, atol=1e-9)
    velocities = np.diff(path[:, 0, 3])
    assert velocities[0] < 0.01 < velocities[15] == pytest.approx(velocities[16], rel=0.35)
    assert (np.diff(np.unwrap([heading(pose)[0] for pose in path[:33]], period=360)) > 0).all()


def test_a_timed_move_is_the_same_move_spread_evenly():
    move = {"move": (1, 0.5, 6), "turn": (70, -20)}
    path = path_of(move | {"seconds": 2}, spec=UNEVEN)
    np.testing.assert_allclose(path[1:], Move(**move).path(START, 32, PREVIEW), atol=1e-9)


def test_speed_multiplies_walking_and_turning():
    quick = path_of({"keys": "wd", "seconds": 1, "speed": 2})
    np.testing.assert_allclose(quick[-1], path_of({"keys": "wd", "seconds": 2})[-1], atol=1e-3)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"shot": "zoom"}, "orbit"),
        ({"shot": "pan", "target": [0.5, 0.5]}, "no target"),
        ({"shot": "orbit", "target": [400, 200]}, "target"),
        ({"shot": "orbit", "keys": "w"}, "exactly one"),
        ({"keys": "w", "speed": 0}, "speed"),
        ({"keyframes": [{"seconds": 2, "pose": np.eye(4).tolist()}] * 2}, "Keyframe 1 .* later"),
        ({"keyframes": [{"seconds": 2, "pose": np.ones((4, 4)).tolist()}]}, "not rigid"),
    ],
)
def test_a_bad_direction_is_refused(action, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_action(action)


@pytest.mark.parametrize("collision", [False, True])
def test_a_shot_is_exact_unless_collision_stops_it(collision):
    photo = np.zeros((48, 64, 3), np.uint8)
    with Engine("preview", size=(64, 48)).start(photo, depth=wall(3), collision=collision) as world:
        steps = list(world.act({"shot": "dolly", "amount": 4, "seconds": 1}))
        assert steps[-1].blocked == collision
        assert 2 < world.pose[2, 3] < 3 if collision else world.pose[2, 3] == pytest.approx(4)
