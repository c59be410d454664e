import weakref

import numpy as np
import pytest
import torch

from tests.support.checkpoints import tiny_engine, tiny_world
from tests.support.redis import wait_until
from worldengine.camera import Camera, make_pose
from worldengine.geometry.cloud import Cloud
from worldengine.models.magicworld import remembered
from worldengine.models.magicworld.guide import point_cloud_video
from worldengine.models.magicworld.retrieval import CAPACITY, History, LatentFrames
from worldengine.models.magicworld.specs import CausalConfig
from worldengine.models.wan import prompts
from worldengine.models.wan.encoders import open_encoders

CPU = torch.device("cpu")
CAMERA = Camera.centred(128, 64)
PHOTO = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)
WALL = np.full((64, 128), 4, np.float32)


def labelled(step, frames):
    labels = np.arange(frames) + 100 * step
    return LatentFrames(np.ones((frames, 16, 1, 1)), labels, labels)


def test_the_papers_cache_pins_the_photo_and_keeps_the_latest_frames():
    history = History()
    for step in range(1, 5):
        history = history.plus(labelled(-step, 1), labelled(step, 9), "paper")
    expected = [-100, 205, 206, 207, *range(300, 308), *range(400, 408)]
    assert history.poses.tolist() == expected
    assert len(expected) == CAPACITY


@pytest.mark.parametrize(
    "pose", [make_pose(yaw_deg=180), make_pose((0, 0, 4)), make_pose((9e4, 0, 0))]
)
def test_the_guide_is_grey_where_no_point_is_in_view(pose):
    frames, holes = point_cloud_video(PHOTO, WALL, CAMERA, np.stack([np.eye(4), pose]), CPU)
    assert np.array_equal(frames[0], PHOTO)
    assert (frames[1] == 127).all()
    assert holes[1].all()


def test_the_pull_acts_on_remembered_parts_alone():
    cloud, vae = Cloud.of_photo(PHOTO, WALL, CAMERA), open_encoders(tiny_engine().runtime).vae
    poses = np.stack([make_pose(yaw_deg=40)] * 13)
    clean = torch.randn(1, 16, 3, 8, 16)
    moved = (remembered.Pull(cloud, CAMERA, poses, CausalConfig(), vae, CPU)(clean) != clean).any(
        1
    )[0]
    assert moved[:, 3:5, :4].all()
    assert not moved[:, :, 9:].any()

    grey = np.full_like(PHOTO, 127)
    known = cloud.render(poses[0], CAMERA)
    pulled = remembered.pulled_picture(cloud, CAMERA, poses[0], grey)
    assert (pulled[known.trust == 0] == 127).all()
    error = [np.abs(x.astype(int) - known.colour)[known.seen].mean() for x in (pulled, grey)]
    assert error[0] < 0.6 * error[1]


def test_prompts_are_cleaned_as_the_causal_models_were():
    assert prompts.cleaned("  cafÃ© &amp;amp;\n\tbar ") == "café & bar"


def test_a_stock_prompt_is_encoded_once_even_across_engines(tmp_path):
    first = open_encoders(tiny_engine(cache=tmp_path).runtime).prompt("", 12)
    again = open_encoders(tiny_engine(cache=tmp_path).runtime).prompt
    assert len(again("rain", 12)) == len("rain") + 1
    again.network = None
    assert torch.equal(again("", 12), first)


def test_the_stock_prompts_may_be_damaged_or_unwritable(tmp_path):
    encode = open_encoders(tiny_engine(cache=tmp_path).runtime).prompt
    features = encode("", 12).clone()
    (kept,) = tmp_path.rglob("*.safetensors")
    kept.write_bytes(kept.read_bytes()[:50])
    assert torch.equal(encode("", 12), features)
    unwritable = open_encoders(tiny_engine(cache=kept).runtime).prompt
    assert torch.equal(unwritable("", 12), features)


@pytest.mark.parametrize("model", ["magicworld", "magicworld-fast"])
def test_a_users_prompt_is_encoded_once_and_ends_with_its_worlds(model, tmp_path, monkeypatch):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts" / "left-by-0.1.0.safetensors").touch()
    engine = tiny_engine(model, cache=tmp_path)
    with tiny_world(engine, steps=1) as world:
        world.step("w")
    stock = set(tmp_path.rglob("*.safetensors"))
    assert {path.parent.name for path in stock} == {"stock-prompts"}

    made, encode = [], prompts.Prompts._encode

    def watched(self, ids):
        made.append(weakref.ref(features := encode(self, ids)))
        return features

    monkeypatch.setattr(prompts.Prompts, "_encode", watched)
    monkeypatch.setattr(prompts, "LINGER_S", 0)
    with (
        tiny_world(engine, steps=1, prompt="a secret") as world,
        tiny_world(engine, steps=1, prompt="a secret") as twin,
    ):
        for walker in (world, twin, world):
            walker.step("w")
        assert len(made) == 1
    wait_until(lambda: made[0]() is None, "the features to go", 10)
    assert set(tmp_path.rglob("*.safetensors")) == stock


@pytest.mark.parametrize(
    "prompt", ["x" * 4000, "\ud83d", "</s>\0<pad>"], ids=["long", "half", "odd"]
)
def test_any_text_is_a_prompt(prompt):
    for model in ("magicworld-base", "magicworld-fast"):
        world = tiny_world(tiny_engine(model), prompt=prompt, steps=1)
        assert world.step("w").frames.std() > 0
        assert world.snapshot()
