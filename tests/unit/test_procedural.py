import numpy as np
import pytest
import torch

from tests.support.matches import by_depth
from worldengine.camera import Camera, make_pose
from worldengine.procedural import EYE_M, KINDS, SKY_M, Stage, lay_out, photograph

CAMERA = Camera.centred(104, 60)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_names_one_world(kind):
    first, again, other = (photograph(seed, CAMERA, kind=kind)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.abs(first.astype(int) - other).mean() > 5


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_camera_is_at_eye_height(kind):
    _, depth = photograph(0, CAMERA, make_pose(pitch_deg=-90), kind=kind)
    assert depth[30, 52] == pytest.approx(EYE_M, abs=0.021)


@pytest.mark.parametrize("kind", KINDS)
def test_depth_carries_each_pixel_to_the_same_colour_in_another_view(kind):
    pose = make_pose((0.3, 0, 0.6), yaw_deg=12)
    (rgb, depth), (moved, _) = (photograph(3, CAMERA, p, kind=kind) for p in (None, pose))

    def error(depth):
        (x, y), (u, v) = (xy.astype(int).T for xy in by_depth(depth, CAMERA, np.eye(4), pose))
        return np.abs(rgb[y, x].astype(int) - moved[v, u]).mean()

    assert error(depth) < min(8, error(depth * 0.7), error(depth * 1.4))


def test_a_batch_renders_each_world_as_it_is_alone():
    batch = Stage.of([lay_out(seed) for seed in range(3)]).render(
        CAMERA, torch.eye(4).repeat(3, 1, 1)
    )
    for seed, depth in enumerate(batch.depth):
        np.testing.assert_allclose(depth, photograph(seed, CAMERA)[1], rtol=1e-4)


def test_the_door_opens_onto_the_sky():
    shut, opened = (photograph(1, CAMERA, kind="room", door=door)[1] for door in (0, 1))
    assert shut.max() < 6
    assert opened.max() == SKY_M
    assert 0.01 < (shut != opened).mean() < 0.2
