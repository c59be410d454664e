import time
from dataclasses import replace
from functools import cache

import numpy as np
import psutil
import pytest

from tests.support.inventor import INVENTOR
from tests.support.worlds import SIZE, engine, sample_world
from worldengine import Poses
from worldengine.camera import Camera, invert, make_pose, transform
from worldengine.family import StepOutput
from worldengine.geometry import cloud as clouds
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.depth.base import Estimate
from worldengine.geometry.fusion import remember
from worldengine.geometry.queries import overlap
from worldengine.io.ply import to_ply
from worldengine.procedural import photograph
from worldengine.samples import SAMPLES
from worldengine.world import World

CAMERA = Camera.centred(*SIZE)
HERE = np.eye(4)


def wall(level, depth_m=6.0):
    return np.full((240, 416, 3), level, np.uint8), np.full((240, 416), depth_m, np.float32)


def after(cloud, view, pose=HERE):
    return remember(cloud, *view, pose, CAMERA, cloud.render(pose, CAMERA))


def test_only_unseen_surface_is_added():
    cloud = Cloud.of_photo(*wall(10), CAMERA)
    assert after(cloud, wall(200)) is cloud
    grown = after(cloud, wall(200), make_pose((1, 0, 0)))
    added = grown.patches[1].points()[0]
    assert added[:, 0].min() == pytest.approx(cloud.points()[0][:, 0].max(), abs=0.12)


def test_no_sliver_of_another_surface_is_added():
    image, depth = wall(200)
    depth[:, 381:] = 9
    added = after(Cloud.of_photo(*wall(10), CAMERA), (image, depth), make_pose((0.95, 0, 0)))
    assert added.patches[1].points()[0][:, 2] == pytest.approx(9)


def test_the_photo_outranks_generated_views():
    cloud = Cloud.of_photo(*wall(10), CAMERA)
    # Seen from behind the wall, this invention stands between the first camera and the wall.
    invented = replace(
        Cloud.of_photo(*wall(200, 3), CAMERA).patches[0], pose=make_pose((0.5, 0, 0))
    )
    assert (cloud.plus(invented).render(HERE, CAMERA).colour == 10).all()
    same_surface = after(cloud, wall(200, 5.9), make_pose((2, 0, 0)))
    assert (same_surface.render(make_pose((1, 0, 0)), CAMERA).colour[:, :370] == 10).all()


def test_a_person_who_walked_on_is_dropped():
    image, depth = wall(10)
    image[60:200, 190:230], depth[60:200, 190:230] = 250, 3
    cloud = after(Cloud.of_photo(image, depth, CAMERA), wall(12), make_pose((0.2, 0, 0)))
    render = cloud.render(HERE, CAMERA)
    assert render.colour.max() == 12
    assert (render.colour[:40] == 10).all()
    assert render.seen.mean() > 0.999


def test_the_cloud_is_bounded_and_keeps_the_photo_and_what_is_near(monkeypatch):
    monkeypatch.setattr(clouds, "MAX_TILES", 1300)
    cloud = Cloud.of_photo(*wall(10), CAMERA)
    for x in range(20, 200, 20):
        cloud = after(cloud, wall(x), make_pose((x, 0, 0)))
    assert [patch.pose[0, 3] for patch in cloud.patches] == [0, 160, 180]


def test_overlap_prefers_views_of_the_same_place():
    poses = [
        make_pose(yaw_deg=5),
        make_pose((3, 0, 0)),
        make_pose(yaw_deg=70),
        make_pose(yaw_deg=180),
    ]
    scores = overlap(Cloud.of_photo(*wall(10), CAMERA), CAMERA, HERE, np.stack(poses))
    assert (np.diff(scores) < 0).all()
    assert scores[0] > 0.8
    assert scores[-1] == 0


@pytest.mark.parametrize("action", [{"keys": "w", "seconds": 5}, {"move": [0, 0, 20]}])
def test_collision_stops_at_a_wall_and_lets_go(action):
    image, depth = wall(90)
    free, solid = (engine(INVENTOR).start(image, depth=depth, collision=on) for on in (False, True))
    for world in (free, solid):
        list(world.act(action))
    assert free.pose[2, 3] > 7
    assert 4.9 < (stopped := solid.pose[2, 3]) <= 5.51
    assert solid.step("s").poses[-1, 2, 3] == pytest.approx(stopped - 0.4)


def test_collision_leaves_an_open_street_free():
    world = sample_world(collision=True)
    list(world.act({"keys": "w", "seconds": 4}))
    assert world.pose[2, 3] == pytest.approx(6.4)


def test_points_lie_where_they_were_seen_and_export():
    cloud = Cloud.of_photo(*wall(10), CAMERA)
    xyz, rgb = cloud.points()
    np.testing.assert_allclose(
        np.sort(xyz, 0), np.sort(6 * CAMERA.rays().reshape(-1, 3), 0), atol=1e-4
    )
    assert len(cloud.points(500)[0]) == 500
    header, body = to_ply(xyz, rgb, xyz[:, 0] > 0).split(b"end_header\n")
    assert f"element vertex {416 * 240}".encode() in header
    assert np.frombuffer(body, "<f4", 3).tolist() == xyz[0].tolist()
    assert len(body) == 16 * 416 * 240


@cache
def room_from(position, yaw_deg):
    return photograph(3, CAMERA.resized(208, 120), make_pose(position, yaw_deg), kind="room")


class WrongScale:
    """Stands in for a network and its depth source: true pictures, depth off by up to 30%."""

    def __init__(self, views):
        self.views, self.random = iter(views), np.random.default_rng(0)

    def step(self, request):
        yield
        image, self.depth = next(self.views)
        return StepOutput(image[None])

    def estimate(self, image, camera):
        return Estimate(self.depth * np.float32(self.random.uniform(0.7, 1.3)))


def test_depth_of_wandering_scale_fuses_to_the_true_surface():
    path = [((np.sin(i / 8), 0, 1 - np.cos(i / 8)), 14 * i) for i in range(51)]
    views = [room_from(*place) for place in path]
    start = engine(INVENTOR, size=(208, 128)).start(views[0][0])
    camera = CAMERA.resized(208, 120)
    state = replace(start.state, lazy_depth=views[0][1], cloud=Cloud.of_photo(*views[0], camera))
    source = WrongScale(views[1:])
    world = World(replace(start.setup, camera=camera), state, source, source)
    for place in path[1:]:
        world.step(Poses.of(make_pose(*place)[None]))

    truth = {make_pose(*place).tobytes(): view[1] for place, view in zip(path, views, strict=True)}
    errors = []
    for patch in world.state.cloud.patches:
        points = transform(invert(patch.pose), patch.points()[0])
        columns, rows = np.minimum(camera.project(points).astype(int), (207, 119)).T
        errors.append(np.abs(points[:, 2] / truth[patch.pose.tobytes()][rows, columns] - 1))
    print(f"worst of {sum(map(len, errors))} points: {np.concatenate(errors).max():.2%} off")
    assert len(errors) > 20
    assert np.concatenate(errors).max() < 0.05
    for place in path[::10]:
        render = world.state.cloud.render(make_pose(*place), camera)
        assert render.seen.mean() > 0.95
        assert (
            np.percentile(np.abs(render.depth / room_from(*place)[1] - 1)[render.seen], 95) < 0.05
        )


@pytest.mark.soak
@pytest.mark.parametrize("model", ["preview", INVENTOR], ids=["preview", "inventor"])
def test_a_five_minute_walk_keeps_time_and_memory_flat(model):
    world = engine(model, size=None).start(SAMPLES["trail"].image)
    cpu_ms, resident_mb = [], []
    for _minute in range(5):
        started = time.process_time()
        for keys in ["w", "wd", "w", "wa", "we", "w"] * 2:
            for _ in world.act({"keys": keys, "seconds": 5}):
                pass
        cpu_ms.append(round((time.process_time() - started) / 240 * 1000))
        resident_mb.append(psutil.Process().memory_info().rss // 10**6)
    print(f"\nby minute: CPU ms a step {cpu_ms}, resident MB {resident_mb}")
    assert sum(map(len, world.state.cloud.patches)) <= clouds.MAX_TILES
    assert min(cpu_ms[3:]) < 1.3 * max(cpu_ms[:2])
    assert resident_mb[-1] < resident_mb[1] + 60
