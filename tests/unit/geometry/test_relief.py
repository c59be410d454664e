"""Depth without a network. `-s` prints the figures."""

import numpy as np
import pytest

from tests.support.worlds import SIZE
from worldengine.camera import Camera
from worldengine.geometry.depth.sources import WEIGHTLESS
from worldengine.io.posed import read_posed_clip
from worldengine.io.scene import open_scene
from worldengine.samples import SAMPLES

CAMERA = Camera.centred(*SIZE)


def depth_of(image, camera=CAMERA, estimator="relief"):
    return WEIGHTLESS[estimator].estimate(image, camera).depth


def test_a_figure_stands_at_the_depth_of_its_foot_and_the_ground_lies_before_it():
    meadow = open_scene(SAMPLES["meadow"].image, SIZE).image
    meadow[130:200, 150:162] = meadow[135:200, 260:272] = 200, 30, 40
    depth, flat = depth_of(meadow), depth_of(meadow, estimator="layout")
    assert depth[130:196, 156] == pytest.approx(depth[199, 156], rel=0.05)
    assert depth[-1, 156] < depth[199, 156] / 1.5
    assert flat[130, 156] > 2 * flat[199, 156]


def test_a_street_has_upright_walls():
    depth = depth_of(open_scene(SAMPLES["street"].image, SIZE).image)
    assert max(depth[100, 0], depth[100, -1]) < depth[100, 208] / 1.3
    assert np.ptp(depth[:120], axis=0).max() == 0


def test_clutter_with_no_ground_is_one_gentle_plane_nearby():
    blocks = np.random.default_rng(0).integers(256, size=(6, 26, 3), dtype=np.uint8)
    depth = depth_of(blocks.repeat(40, 0).repeat(16, 1))
    assert 3 < depth[-1, 0] < depth[0, 0] < 2.3 * depth[-1, 0] < 10
    assert np.abs(np.diff(1 / depth, 2, axis=0)).max() < 1e-6


@pytest.mark.parametrize("size", [SIZE, (16, 16), (1920, 16), (16, 1920)], ids=str)
@pytest.mark.parametrize("level", [0, 255])
def test_a_featureless_photo_of_any_shape_gets_depth(level, size):
    depth = depth_of(np.full((*size[::-1], 3), level, np.uint8), Camera.centred(*size))
    assert depth.shape == size[::-1]
    assert 0.1 < depth.min() <= depth.max() < 200


def test_it_is_nearer_to_a_sensor_than_the_layout_is(real_data):
    errors = []
    for name in ("hololens-office", "7scenes-kitchen", "kitti-street"):
        clip = read_posed_clip(real_data / "posed" / name)

        def error(estimator, image, truth, camera=clip.camera):
            ratio = depth_of(image, camera, estimator)[truth > 0] / truth[truth > 0]
            return np.abs(ratio / np.median(ratio) - 1).mean()

        views = list(zip(clip.frames, clip.depths, strict=True))
        old, new = ([error(which, *view) for view in views] for which in ("layout", "relief"))
        print(f"\n{name}: layout is off by {np.mean(old):.0%}, relief by {np.mean(new):.0%}")
        assert np.mean(new) <= np.mean(old)
        assert new[0] <= old[0]
        errors.append((np.mean(old), np.mean(new)))
    old, new = np.mean(errors, axis=0)
    assert new < 0.75 * old
