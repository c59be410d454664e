import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    DepthProConfig,
    DepthProForDepthEstimation,
)

from tests.support.depth_networks import VIT, write_depth_anything
from tests.support.worlds import SIZE, engine
from worldengine.camera import Camera
from worldengine.errors import CheckpointMismatch, InvalidInput, ModelUnavailable
from worldengine.geometry.depth.completion import complete
from worldengine.geometry.depth.layout import LayoutDepth
from worldengine.geometry.depth.metric import to_metres
from worldengine.io.posed import read_posed_clip
from worldengine.io.scene import open_scene
from worldengine.procedural import photograph
from worldengine.samples import SAMPLES

CAMERA = Camera.centred(*SIZE)
PHOTO = SAMPLES["trail"].image


def test_completion_keeps_what_is_known_and_fills_between():
    depth = np.zeros((37, 61), np.float32)
    depth[:, :5], depth[:, -5:] = 2, 8
    filled = complete(depth)
    assert (filled[depth > 0] == depth[depth > 0]).all()
    assert 1.999 < filled.min() < filled[18, 30] < filled.max() < 8.001


@pytest.mark.parametrize("kind", ["street", "room", "terrain"])
def test_affine_disparity_of_a_rendered_scene_comes_back_in_metres(kind):
    truth = photograph(4, CAMERA, kind=kind)[1]
    depth = to_metres(37 / truth + 5, CAMERA)
    assert np.median(np.abs(depth / truth - 1)[truth < 30]) < 0.05
    assert (depth[truth > 500] > 200).all()


@pytest.mark.parametrize(
    ("name", "scale_off", "shape_off"),
    # The kitchen's camera looks down at a table, which is taken for the ground.
    [("hololens-office", 1.4, 0.1), ("7scenes-kitchen", 2.1, 0.25), ("kitti-street", 1.2, 0.03)],
)
def test_affine_disparity_of_sensor_depth_comes_back_walkable(
    real_data, name, scale_off, shape_off
):
    clip = read_posed_clip(real_data / "posed" / name)
    known, truth = clip.depths[0] > 0, complete(clip.depths[0])
    depth, other = (to_metres(a / truth + b, clip.camera) for a, b in ((37, 5), (0.2, -1)))
    ratio = (depth / truth)[known]
    scale, shape_error = np.median(ratio), np.median(np.abs(ratio / np.median(ratio) - 1))
    print(f"{name}: scale {scale:.2f}, shape off by {shape_error:.1%}")
    np.testing.assert_allclose(depth[known], other[known], rtol=0.02)
    assert 1 / scale_off < scale < scale_off
    assert shape_error < shape_off


def test_the_layout_finds_a_streets_walls_and_leaves_a_meadow_open():
    street, meadow = (
        LayoutDepth().estimate(open_scene(SAMPLES[name].image, SIZE).image, CAMERA).depth
        for name in ("street", "meadow")
    )
    assert max(street[100, 0], street[100, -1]) < street[100, 208] / 3
    assert np.ptp(meadow, axis=1).max() == 0
    assert meadow[-1, 0] < meadow[100, 0] / 3


@pytest.mark.parametrize("level", [0, 255])
def test_a_featureless_photo_still_gets_depth(level):
    depth = LayoutDepth().estimate(np.full((240, 416, 3), level, np.uint8), CAMERA).depth
    assert 1 < depth.min() < depth.max() < 200


@pytest.fixture
def depth_anything(tmp_path):
    return write_depth_anything(tmp_path / "Depth-Anything-V2-Small-hf")


def test_preview_takes_depth_anything_when_it_is_at_hand_and_says_so(depth_anything, tmp_path):
    world = engine(depth_model=None, weights=tmp_path).start(PHOTO)
    assert world.setup.depth_source == "depth-anything"
    assert 0 < world.depth.min() < world.depth.max()
    without = engine(depth_model=None, weights=tmp_path / "empty").start(PHOTO)
    assert without.setup.depth_source == "relief"


def test_depth_pro_gives_the_focal_length_unless_it_is_known(tmp_path):
    torch.manual_seed(0)
    vit = {"model_type": "dinov2", "patch_size": 8, "image_size": 32} | VIT
    config = DepthProConfig(
        patch_size=32,
        fusion_hidden_size=16,
        intermediate_hook_ids=[1],
        intermediate_feature_dims=[8],
        scaled_images_ratios=[0.5, 1.0],
        scaled_images_overlap_ratios=[0.0, 0.25],
        scaled_images_feature_dims=[8, 8],
        num_fov_head_layers=1,
        use_fov_model=True,
        **{f"{part}_model_config": dict(vit) for part in ("image", "patch", "fov")},
    )
    model = DepthProForDepthEstimation(config)
    with torch.no_grad():
        for layer, value in ((model.fov_model.head.layers[-1], 90), (model.head.layers[-2], 0.125)):
            layer.weight.zero_(), layer.bias.fill_(value)
    model.save_pretrained(tmp_path)

    estimating = engine(depth_model=str(tmp_path))
    photo = Image.open(PHOTO).resize(SIZE)
    for intrinsics, focal_px in ((None, 208), ((416, 416, 208, 120), 416)):
        world = estimating.start(photo, intrinsics=intrinsics)
        assert world.setup.camera.fx == pytest.approx(focal_px)
        np.testing.assert_allclose(world.depth, 8 * focal_px / 416, rtol=1e-4)


@pytest.mark.parametrize("fault", ["missing", "unexpected", "mismatched", "truncated"])
def test_a_faulty_depth_network_is_refused(depth_anything, fault):
    file = depth_anything / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if fault == "missing":
        del tensors["head.conv1.bias"]
    else:
        tensors["head.conv1.bias" if fault == "mismatched" else "extra"] = torch.zeros(99)
    save_file(tensors, file)
    if fault == "truncated":
        file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(CheckpointMismatch, match=fault):
        engine(depth_model=str(depth_anything)).load()


def test_a_chosen_source_is_never_swapped_for_another(tmp_path):
    with pytest.raises(ModelUnavailable, match="Depth Pro"):
        engine(depth_model="depth-pro", weights=tmp_path).load()
    with pytest.raises(InvalidInput, match="no depth model"):
        engine(depth_model="midas").load()
