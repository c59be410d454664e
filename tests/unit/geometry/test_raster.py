"""The rasteriser's short cuts change no pixel and no point."""

import numpy as np
import pytest

from tests.support.inventor import INVENTOR
from tests.support.worlds import sample_world
from worldengine.camera import invert, make_pose, transform
from worldengine.geometry import raster
from worldengine.geometry.canvas import Canvas, close_cracks
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.patch import warps

VIEW = make_pose((0.6, 0, 1), yaw_deg=25)


@pytest.fixture(scope="module")
def world():
    world = sample_world("street", INVENTOR)
    for _ in range(8):
        world.step({"move": [0.3, 0, 0.4], "turn": [9, 0]})
    return world


def test_culling_and_drawing_in_halves_give_the_plain_picture(world, monkeypatch):
    camera, patches = world.setup.camera.resized(52, 30), world.state.cloud.patches
    culled, skipped, occluded = Cloud(patches).render(VIEW, camera), [], raster._occluded
    plain = Canvas.blank(camera.width, camera.height, 3)
    draw = raster.draw_patch.py_func
    monkeypatch.setattr(raster, "_occluded", lambda *square: skipped.append(occluded(*square)))
    for owner, (patch, warp) in enumerate(zip(patches, warps(patches, VIEW, camera), strict=True)):
        mesh = patch.corners_N2, patch.colour_NSS3, patch.inverse_NSS, *patch.mesh
        draw(plain, owner, *mesh, warp, camera.fx, False, 0.03, np.inf)
    close_cracks(plain)
    assert np.mean(skipped) > 0.1
    assert (culled.canvas.owner == plain.owner).all()
    assert (culled.colour == plain.colour).all()


def test_a_render_without_colour_has_the_same_shape(world):
    cloud, camera = world.state.cloud, world.setup.camera
    whole, bare = cloud.render(VIEW, camera), cloud.render(VIEW, camera, coloured=False)
    assert (bare.depth == whole.depth).all()
    assert (bare.seen == whole.seen).all()


def test_just_the_points_nearer_than_a_limit_are_dropped(world):
    camera, photo = world.setup.camera, world.state.cloud.patches[0]
    limit = np.tile(np.linspace(30, 0, camera.width, dtype=np.float32), (camera.height, 1))
    points, kept = photo.grid()
    seen = transform(invert(VIEW), points)
    pixels = np.floor(camera.project(seen)).astype(int)
    inside = ((pixels >= 0) & (pixels < (camera.width, camera.height))).all(-1)
    nearer = kept & inside & (seen[..., 2] < limit[0, pixels[..., 0].clip(0, camera.width - 1)])

    thinned = photo.without_nearer(limit, VIEW, camera)
    assert 0.1 < nearer.mean() < 0.9
    assert np.mean((thinned.inverse_NSS > 0) != (kept & ~nearer)) < 1e-4
    for updated, afresh in zip(
        thinned.mesh, raster.measure_tiles(thinned.inverse_NSS), strict=True
    ):
        assert (updated == afresh).all()
    assert photo.without_nearer(0 * limit, VIEW, camera) is photo
