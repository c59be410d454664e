from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldengine.actions import KEYS, Keys, Move, Poses, parse_action, split
from worldengine.camera import check_rigid, heading, make_pose
from worldengine.errors import InvalidInput
from worldengine.models.preview.specs import PREVIEW


def after_a_second(keys, start):
    return Keys(keys=keys).path(start, 16, PREVIEW)[-1]


@pytest.mark.parametrize(
    ("keys", "position", "yaw", "pitch"),
    [
        ("w", (1.6, 0, 0), 90, 30),
        ("s", (-1.6, 0, 0), 90, 30),
        ("e", (0, 0, -1.6), 90, 30),
        ("r", (0, -1.6, 0), 90, 30),
        ("a", (0, 0, 0), 70, 30),
        ("di", (0, 0, 0), 110, 50),
        ("ws", (0, 0, 0), 90, 30),
    ],
)
def test_keys_walk_level_along_the_heading(keys, position, yaw, pitch):
    end = after_a_second(keys, make_pose(yaw_deg=90, pitch_deg=30))
    np.testing.assert_allclose(end, make_pose(position, yaw, pitch), atol=1e-9)


def test_diagonals_are_no_faster():
    assert np.linalg.norm(after_a_second("we", np.eye(4))[:3, 3]) == pytest.approx(1.6)


@given(st.lists(st.text(KEYS, max_size=4), max_size=12))
def test_no_keys_ever_roll_or_flip_the_camera(presses):
    pose = np.eye(4)
    for keys in presses:
        pose = after_a_second(keys, pose)
    check_rigid(pose[None])
    assert pose[1, 0] == pytest.approx(0, abs=1e-9)
    assert abs(heading(pose)[1]) <= 85 + 1e-6


def test_a_move_is_in_camera_axes_and_even():
    path = Move(move=(0, 0, 2), turn=(360, 0)).path(make_pose(yaw_deg=90), 4, PREVIEW)
    np.testing.assert_allclose(path[1], make_pose((1, 0, 0), 270), atol=1e-9)


def test_acts_round_up_to_whole_steps_and_hold_the_last_pose():
    spec = replace(PREVIEW, step_frames=(8, 12))
    assert len(split(Keys(keys="w", seconds=1.25), spec, 0)) == 2
    assert len(split(Keys(keys="w", seconds=1.26), spec, 0)) == 3
    assert len(split(Keys(keys="w", seconds=1e-9), spec, 0)) == 1
    poses = np.stack([make_pose((0, 0, z)) for z in range(14)])
    _, second = split(Poses.of(poses), spec, 1)
    assert second.path(np.eye(4), 8, spec)[:, 2, 3].tolist() == [12] + [13] * 7


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("wx", "Unknown key 'x'"),
        ({}, "exactly one action"),
        ({"keys": "w", "move": [0, 0, 1]}, "exactly one action"),
        ({"keys": "w", "seconds": 1e6}, "seconds"),
        ({"move": [0, float("nan"), 0]}, "finite"),
        ({"poses": np.eye(4).tolist()}, "list of such matrices"),
        ({"poses": [np.eye(4).tolist(), np.full((4, 4), np.nan).tolist()]}, "Pose 1 .*NaN"),
        ({"poses": []}, "at least 1"),
        ({"poses": [np.diag([2, 1, 1, 1]).tolist()]}, "not rigid"),
        ({"poses": [make_pose((1, 2, 3)).T.tolist()]}, "transposed"),
    ],
)
def test_a_bad_action_is_refused_with_its_cause(action, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_action(action)
