from dataclasses import replace

import numpy as np
import pytest

from tests.support.worlds import SIZE, engine, sample_world
from worldengine import Poses
from worldengine.camera import invert, make_pose, transform
from worldengine.io.posed import read_posed_clip
from worldengine.io.scene import open_scene
from worldengine.models.preview.specs import PREVIEW
from worldengine.samples import SAMPLES
from worldengine.tools.evaluation.metrics import psnr

PUBLISHED_WARP_DB = {
    "hololens-office": {2: 19.0, 5: 16.3, 11: 14.0},
    "7scenes-kitchen": {3: 22.3, 6: 20.2, 11: 15.6},
    "kitti-street": {1: 24.3, 2: 21.0},
}


def covered_by_a_plain_warp(clip, frame):
    camera, depth = clip.camera, clip.depths[0]
    points = transform(invert(clip.poses[frame]), (camera.rays() * depth[..., None])[depth > 0])
    pixels = np.floor(camera.project(points[points[:, 2] > 0])).astype(int)
    columns, rows = pixels[((pixels >= 0) & (pixels < (camera.width, camera.height))).all(1)].T
    covered = np.zeros(depth.shape, bool)
    covered[rows, columns] = True
    return covered


@pytest.mark.parametrize("name", PUBLISHED_WARP_DB)
def test_reprojection_beats_a_plain_warp_on_real_clips(real_data, name):
    clip = read_posed_clip(real_data / "posed" / name)
    own_size = engine(
        replace(PREVIEW, width=clip.camera.width, height=clip.camera.height), size=None
    )
    for frame, warp_db in PUBLISHED_WARP_DB[name].items():
        ours = own_size.start(clip.scene()).step(Poses.of(clip.poses[frame, None])).frames[0]
        ours_db = psnr(ours, clip.frames[frame], covered_by_a_plain_warp(clip, frame))
        print(f"{name} 0 to {frame}: {ours_db:.1f} dB, plain warp {warp_db}")
        assert ours_db >= warp_db


def spot(frame):
    """Centre and size of the red in the middle half of a frame."""
    rows, columns = np.nonzero(frame[:, 104:312, 0].astype(int) - frame[:, 104:312, 2] > 100)
    return np.array([columns.mean(), rows.mean(), np.sqrt(len(rows))])


@pytest.mark.parametrize("turned_deg", [0, 90])
@pytest.mark.parametrize(
    ("key", "right", "down", "larger"),
    [
        ("w", 0, 0, 1),
        ("s", 0, 0, -1),
        ("a", 1, 0, 0),
        ("d", -1, 0, 0),
        ("q", 1, 0, 0),
        ("e", -1, 0, 0),
        ("r", 0, 1, 0),
        ("f", 0, -1, 0),
        ("i", 0, 1, 0),
        ("k", 0, -1, 0),
    ],
)
def test_the_picture_moves_the_right_way(key, right, down, larger, turned_deg):
    photo = np.full((*SIZE[::-1], 3), (40, 90, 200), np.uint8)
    photo[95:145, 183:233] = 250, 20, 20
    # With a 90° field of view, the spot's mirror image is straight ahead after a 90° turn.
    world = engine().start(photo, depth=np.full(SIZE[::-1], 3.0), intrinsics=(208, 208, 208, 120))
    before = spot(world.step({"turn": [turned_deg, 0]}).frames[-1])
    change = spot(world.step(key).frames[-1]) - before
    assert (np.sign(change) * (np.abs(change) > 3)).tolist() == [right, down, larger]


def test_the_first_pose_shows_the_photo():
    world = sample_world()
    photo = world.frame
    assert psnr(world.step("").frames[0], photo) > 60


@pytest.mark.parametrize("sample", ["street", "trail"])
@pytest.mark.parametrize(
    "action",
    [
        {"turn": [30, 0]},
        {"move": [0, 0, 9]},
        {"move": [0, 0, -9]},
        {"move": [5, -2, 3], "turn": [50, -4]},
    ],
    ids=["turning", "forward", "backward", "flying"],
)
def test_no_view_is_blank_or_has_holes(sample, action):
    scene = open_scene(SAMPLES[sample].image, SIZE, SAMPLES[sample].depth)
    world = engine().start(replace(scene, image=scene.image.clip(1)))
    for _ in range(12):
        step = world.step(action)
        assert (step.depth > 0).all()
        for frame in step.frames:
            assert frame.all()
            assert (frame == 127).all(-1).mean() < 0.01
            assert frame.std((0, 1)).max() > 4


@pytest.mark.parametrize("sample", ["street", "trail"])
def test_a_walk_does_not_flicker(sample):
    """Brightness changes little from frame to frame."""
    steps = list(sample_world(sample).act({"keys": "w", "seconds": 22}))
    brightness = np.concatenate([step.frames.mean((1, 2, 3)) for step in steps])
    assert np.abs(np.diff(brightness, 2)).max() < 3


@pytest.mark.parametrize("keys", ["w", "e"], ids=["down the street", "at its wall"])
def test_the_way_back_shows_what_the_way_out_did(keys):
    world = sample_world("street")
    out = list(world.act({"keys": keys, "seconds": 16}))
    assert out[-1].blocked
    world = engine().restore(world.snapshot())
    for step in out[::-9]:
        again = world.step(Poses.of(step.poses[-1:]))
        assert np.array_equal(again.frames[-1], step.frames[-1])


def test_walking_forward_stays_sharp():
    stripes = np.repeat(np.resize(np.uint8([20, 235]), 52), 8)[:, None].repeat(3, 1)
    photo = np.tile(stripes, (240, 1, 1))
    world = engine().start(photo, depth=np.full(SIZE[::-1], 4.0))
    frame = world.step(Poses.of(make_pose((0, 0, 2))[None])).frames[0].astype(int)
    assert np.ptp(frame, axis=0).max() <= 1
    assert np.isin(frame, (20, 235)).mean() > 0.85
