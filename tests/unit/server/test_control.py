import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldengine.camera import heading, make_pose
from worldengine.errors import InvalidInput
from worldengine.models.preview.specs import PREVIEW
from worldengine.settings import validated
from worldengine_server.control import Control, plan_step

START = np.eye(4)
FRAMES = 4
SECONDS = FRAMES / PREVIEW.fps

poses = st.builds(
    make_pose, st.tuples(*[st.floats(-5, 5)] * 3), st.floats(-180, 180), st.floats(-85, 85)
)


def control(pose=START, **motion):
    return Control(number=1, pose=pose.tolist(), **motion)


def steps(pose, control):
    for _ in range(100):
        if (path := plan_step(pose, control, PREVIEW, FRAMES)) is None:
            return
        yield pose, path
        pose = path[-1]
    pytest.fail("the world never came to rest")


def test_a_walker_at_rest_needs_no_step():
    assert plan_step(START, control(), PREVIEW, FRAMES) is None


def test_a_step_ends_where_the_walker_will_be():
    path = plan_step(START, control(velocity=(0, 0, 1.6), turn=(20, -8)), PREVIEW, FRAMES)

    assert len(path) == FRAMES
    expected = make_pose((0, 0, 1.6 * SECONDS), 20 * SECONDS, -8 * SECONDS)
    np.testing.assert_allclose(path[-1], expected, atol=1e-9)


def test_a_walker_that_falls_silent_gets_one_step():
    assert len(list(steps(START, control(velocity=(0, 0, 1.6))))) == 1


@given(poses, poses)
def test_steps_reach_the_target_within_the_top_speeds(start, target):
    end = start
    for pose, path in steps(start, control(target)):
        end = path[-1]
        turned = (np.subtract(heading(end), heading(pose)) + 180) % 360 - 180
        assert np.abs(turned).max() <= PREVIEW.top_turn_dps * SECONDS + 1e-6
        assert np.linalg.norm(end[:3, 3] - pose[:3, 3]) <= PREVIEW.top_speed_mps * SECONDS + 1e-6
    np.testing.assert_allclose(end, target, atol=1e-3)


def test_turns_take_the_short_way_round():
    path = plan_step(make_pose(yaw_deg=175), control(make_pose(yaw_deg=-175)), PREVIEW, FRAMES)

    assert heading(path[0])[0] == pytest.approx(177.5)


def test_looking_further_up_than_the_limit_needs_no_step():
    up = make_pose(pitch_deg=85)

    assert plan_step(up, control(up, turn=(0, 60)), PREVIEW, FRAMES) is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pose": (2 * START).tolist()}, "not rigid"),
        ({"velocity": (0, 0, float("nan"))}, "velocity"),
        ({"turn": (1e9, 0)}, "turn"),
        ({"number": -1}, "number"),
    ],
)
def test_bad_controls_are_refused_by_cause(fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        validated(Control, {"number": 1, "pose": START.tolist()} | fields)
