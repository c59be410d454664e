import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask, flex_attention

from tests.support.matches import MOTIONS, by_depth, by_features, contained, mask_between
from worldengine.camera import Camera, invert, make_pose
from worldengine.io.posed import read_posed_clip
from worldengine.models.egosim import plugin
from worldengine.models.egosim.epipolar import NEAR_M
from worldengine.models.egosim.exclusive import JointCrossAttention, source_weights
from worldengine.models.wan.dit import DiT, DiTConfig
from worldengine.procedural import KINDS, photograph

CAMERA = Camera.centred(208, 120)
START = np.eye(4)
WALK = [make_pose((0.1 * i, 0, 0.4 * i), yaw_deg=8 * i) for i in range(3)]


@pytest.mark.parametrize("kind", KINDS)
def test_masks_hold_every_true_match_in_rendered_worlds(kind):
    _, depth = photograph(0, CAMERA, kind=kind)
    for name, pose in MOTIONS.items():
        share, density = contained(by_depth(depth, CAMERA, START, pose), CAMERA, START, pose)
        assert share == 1, name
        assert density < (0.01 if name in ("rotating", "still") else 0.08), name


@pytest.mark.parametrize("name", ["hololens-office", "7scenes-kitchen", "kitti-street"])
def test_masks_hold_every_match_that_a_depth_sensor_gives(real_data, name):
    clip = read_posed_clip(real_data / "posed" / name)
    for pose in (clip.poses[-1], *MOTIONS.values()):
        matches = by_depth(clip.depths[0], clip.camera, START, pose)
        assert contained(matches, clip.camera, START, pose)[0] == 1


def test_masks_hold_feature_matches_unless_the_pose_is_wrong(real_data, tmp_path):
    clip = read_posed_clip(real_data / "posed" / "hololens-office")
    matches = by_features(clip.frames[[0, 2]], clip.camera, tmp_path)
    assert len(matches[0]) > 50
    assert contained(matches, clip.camera, START, clip.poses[2])[0] > 0.97
    assert contained(matches, clip.camera, START, invert(clip.poses[2]))[0] < 0.5


@given(
    st.tuples(*[st.floats(-1, 1)] * 3),
    st.sampled_from([0, 1e-7, 1e-5, 1e-2, 0.25, 3]),
    st.floats(-50, 50),
    st.floats(-30, 30),
)
def test_masks_hold_points_at_any_distance_for_any_motion(way, metres, yaw_deg, pitch_deg):
    camera = Camera(48, 32, 30, 36, 20, 18)
    first = make_pose((3, -1, 2), 70, 10)
    second = first @ make_pose(np.multiply(way, metres), yaw_deg, pitch_deg)
    depth = NEAR_M * np.exp(np.random.default_rng(0).uniform(0, 7, (32, 48)))
    matches = by_depth(depth, camera, first, second)
    if len(matches[0]):
        assert contained(matches, camera, first, second, (8, 12))[0] == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_block_sparse_and_strip_attention_equal_the_dense_mask():
    mask = mask_between(CAMERA, WALK, (15, 26))
    dense, (length, _) = mask.rows(), mask.shape
    blocks = mask.blocks
    exact = create_mask(blocks.mask_mod, 1, 1, length, length, "cpu")[:, 0]
    covered = blocks.to_dense()[:, 0].repeat_interleave(128, 1).repeat_interleave(128, 2)
    assert torch.equal(exact & covered[:, :length, :length].bool(), dense)
    assert not covered.all()

    tokens = torch.randn(3, 2, 2, length, 16, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*tokens, dense)
    torch.testing.assert_close(flex_attention(*tokens, block_mask=blocks), expected)
    torch.testing.assert_close(
        mask.attend(*tokens.transpose(2, 3)), expected.transpose(1, 2).flatten(2)
    )


@torch.no_grad()
def test_new_layers_change_nothing_until_trained():
    torch.manual_seed(0)
    config = DiTConfig(48, 64, 2, 2, text_dim=8, text_len=4, image_dim=0, history_dim=16)
    dit, layers = DiT(config), plugin.build(config, width=32, every=1)
    x, rays = torch.randn(1, 16, 3, 4, 6), torch.randn(1, 24, 3, 32, 48)
    geometry = layers.prepare(CAMERA, np.array(WALK), 2, 3)
    given = dit.condition(x, rays, dit.read([torch.randn(2, 8)] * 2, None), x, geometry=geometry)
    released = dit(x, torch.ones(1), given)

    dit.plugin = layers
    assert torch.equal(dit(x, torch.ones(1), given), released)
    layers.layers["1"].spacetime.o.weight.normal_()
    assert not torch.allclose(dit(x, torch.ones(1), given), released)


@torch.no_grad()
def test_a_patch_reads_the_first_frame_only_where_it_could_have_seen_it():
    torch.manual_seed(0)
    layers, tokens = plugin.EpipolarLayers(32, 32, [0]), torch.randn(1, 2 * 60, 32)
    layers.layers["0"].to_first.o.weight.normal_()
    geometry = layers.prepare(CAMERA, np.array([START, make_pose(yaw_deg=50)]), 6, 10)
    read = layers(0, tokens, geometry)[0, 60:].view(6, 10, 32).abs().sum(-1) > 0
    assert read[2:4, :3].all()
    assert not read[:, 7:].any()


@pytest.mark.parametrize(
    ("source", "reaches"),
    [(0, [False, True, True]), (1, [True, True, True]), (2, [True, True, False])],
    ids=["scenery", "action", "picture"],
)
def test_each_source_reaches_only_its_own_patches(source, reaches):
    torch.manual_seed(0)
    attention, tokens = JointCrossAttention(32, 1, 1e-6), torch.randn(1, 3, 32)
    weights = source_weights(torch.tensor([[1, 0.5, 0]]), scenery=1, actions=1, picture=1)
    sources = torch.randn(1, 3, 32).repeat(2, 1, 1)
    sources[1, source] += 1
    query, contexts = attention.ask(tokens), [attention.read(one[None], None) for one in sources]
    before, after = (attention.combine(attention.look(query, c, weights)) for c in contexts)
    assert (before != after).any(-1)[0].tolist() == reaches
