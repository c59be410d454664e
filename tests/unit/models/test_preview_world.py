"""`preview` is one true scene with an edge. `-s` prints the figures."""

from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from tests.support.worlds import SIZE, engine
from worldengine import Poses
from worldengine.camera import invert, make_pose, transform
from worldengine.family import finish
from worldengine.models.preview.scenery import Scenery
from worldengine.samples import SAMPLES
from worldengine.snapshot import under, unpack

NOISE = np.random.default_rng(0).integers(256, size=(*SIZE[::-1], 3), dtype=np.uint8)


def facing_a_wall(metres, **settings):
    return engine().start(NOISE, depth=np.full(SIZE[::-1], float(metres)), **settings)


def agreement(camera, depth, pose, next_depth, next_pose):
    """Of what both frames see, the share whose depth re-projects within 2%.

    A point is hidden in the next frame if something there is over a tenth nearer.
    """
    points = transform(invert(next_pose) @ pose, camera.rays() * depth[..., None]).reshape(-1, 3)
    pixels = camera.project(points) - 0.5
    inside = (points[:, 2] > 0) & ((pixels >= 0) & (pixels + 1 <= depth.shape[::-1])).all(1)
    ratio = 1 / map_coordinates(1 / next_depth, pixels[inside].T[::-1], order=1) / points[inside, 2]
    return np.mean(np.abs(ratio[ratio > 0.9] - 1) < 0.02)


def way_is_open(world, stride):
    """Whether a short move within 60° of a level stride would be free."""
    heading = np.arctan2(stride[0], stride[2]) + np.radians(np.arange(-60, 61, 15))
    ways = 0.1 * np.stack([np.sin(heading), 0 * heading, np.cos(heading)], 1)
    return any(not world.collide((make_pose(way) @ world.pose)[None]).blocked for way in ways)


def random_walk(engine, seed):
    """Each frame's agreement with the next, and how many steps were blocked."""
    random, sample = np.random.default_rng(seed), SAMPLES[("street", "trail", "meadow")[seed % 3]]
    world = engine.start(sample.image, depth=sample.depth, collision=bool(seed % 2))
    camera, shares, blocked = world.setup.camera, [], 0
    scenery = Scenery(world.state.cloud, camera)
    for _ in range(3):
        keys = "".join(random.choice(list(axis)) for axis in ("wwws", "qe ", "ad  ", "rfik     "))
        action = {"keys": keys.replace(" ", "")}
        # Most of the way is taken in one step, so that short walks reach the edge.
        world.step({"move": [random.normal(0, 8), 0, random.normal(6, 12)]})
        last = world.depth, world.pose
        for _ in range(2):
            before = world.pose
            step = world.step(action)
            geometry = scenery.film(step.poses).geometry
            depths = [geometry(frame)[0] for frame in range(len(step.poses))]
            assert np.array_equal(depths[-1], step.depth)
            for view in zip(depths, step.poses, strict=True):
                shares.append(agreement(camera, *last, *view))
                last = view
            blocked += step.blocked
            if np.array_equal(world.pose, before):
                sideways, forward = ("e" in keys) - ("q" in keys), 1 if "w" in keys else -1
                assert step.blocked
                assert not way_is_open(world, before[:3, :3] @ (sideways, 0, forward))
    return shares, blocked


@pytest.mark.parametrize("walks", [4, pytest.param(200, marks=pytest.mark.soak)])
def test_on_random_walks_depth_agrees_from_frame_to_frame_and_nobody_is_stuck(walks):
    shared = engine(depth_model="relief")
    shares, blocked = zip(*(random_walk(shared, seed) for seed in range(walks)), strict=True)
    print(f"\n{np.size(shares)} pairs: least {np.min(shares):.1%}, mean {np.mean(shares):.1%}")
    print(f"{sum(blocked)} blocked steps")
    assert np.mean(np.array(shares) >= 0.95) > 0.999
    assert np.min(shares) > 0.94
    assert sum(blocked) >= walks / 2


def test_a_wall_only_comes_nearer_until_the_world_ends():
    world = facing_a_wall(3)
    steps = list(world.act({"keys": "w", "seconds": 2}))
    for step in steps:
        assert step.depth[120, 208] == pytest.approx(3 - step.poses[-1, 2, 3], rel=1e-4)
    assert [step.blocked for step in steps] == [False] * 5 + [True] * 3
    assert world.pose[:3, 3] == pytest.approx((0, 0, 2.25), abs=0.05)
    assert not world.step("s").blocked


@pytest.mark.parametrize(("collision", "stop_m"), [(False, 1.2), (True, 1.1)])
def test_a_walker_slides_along_the_edge_and_along_walls(collision, stop_m):
    world = facing_a_wall(1.6, collision=collision)
    step = world.step({"move": [0.6, 0, 3]})
    assert step.blocked
    assert world.pose[:3, 3] == pytest.approx((0.6, 0, stop_m), abs=0.1)


def test_absolute_poses_are_drawn_from_past_the_edge_and_keys_lead_back():
    world = facing_a_wall(3)
    step = world.step(Poses.of(make_pose((0, 0, 2.8))[None]))
    assert not step.blocked
    assert step.depth == pytest.approx(0.2, rel=1e-3)
    assert world.step("w").blocked
    assert not world.step("s").blocked
    beyond = world.step(Poses.of(make_pose((0, 0, 50))[None]))
    assert beyond.depth.min() > 1000
    assert beyond.frames.std() > 4


def test_the_cloud_is_the_scene_and_marks_what_is_mirrored():
    world = facing_a_wall(3)
    step = world.step({"move": [0.5, 0, 0], "turn": [45, 0]})
    cloud, camera = world.state.cloud, world.setup.camera
    assert np.allclose(cloud.render(world.pose, camera, bridged=True).depth, step.depth, 0.05)
    assert len(cloud.real().patches) == 1 < len(cloud.patches)
    _, real = Scenery(cloud.real(), camera).film(step.poses).geometry(3)
    assert real[120, :150].all()
    assert not real[:, 220:].any()


@pytest.fixture
def released():
    """A walk that 0.1.0 took through several places, and its snapshots."""
    stored = np.load(Path(__file__).parents[2] / "data" / "places-0.1.0.npz")
    return stored, {name: stored[name].tobytes() for name in stored}


def test_a_stored_walk_through_places_replays_as_it_was(released):
    stored, parts = released
    assert len(unpack(parts["end/rollout/places"])["centres"]) > 3
    world = engine().restore(under("start", parts))
    for poses, frames in zip(stored["poses"], stored["frames"], strict=True):
        again = finish(world.follow(poses, revision=0)).frames
        assert np.abs(again.astype(int) - frames).max() <= 1


def test_a_stored_walk_goes_on_in_the_place_where_it_stands(released):
    stored, parts = released
    world = engine().restore(under("end", parts))
    assert np.abs(world.step("").frames[0].astype(int) - stored["frames"][-1, -1]).mean() < 0.5
    resumed = engine().restore(world.snapshot())
    for action in ({"move": [40, 0, 0]}, Poses.of(make_pose((90, 0, 0))[None])):
        ours, theirs = world.step(action), resumed.step(action)
        assert ours.blocked == theirs.blocked == (not isinstance(action, Poses))
        assert np.array_equal(ours.frames, theirs.frames)
    assert np.median(ours.depth) > 1000
