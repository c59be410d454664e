"""A world keeps the depth source that it began with, and nothing is dropped in silence."""

import json

import numpy as np
import pytest

from tests.support.checkpoints import frames_of, tiny_engine, tiny_weights, tiny_world
from tests.support.depth_networks import write_depth_anything
from worldengine.errors import ModelUnavailable
from worldengine.geometry.depth.sources import try_usual_network
from worldengine.samples import SAMPLES

NETWORK = "Depth-Anything-V2-Small-hf"


@pytest.fixture
def weights(tmp_path):
    """The tiny weights, without a depth network so far."""
    for owner in tiny_weights().iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    return tmp_path


def engine_on(weights, model="wan-camera"):
    return tiny_engine(model, weights=weights, depth_model=None)


@pytest.mark.parametrize("stored_by_the_first_release", [False, True])
def test_a_world_waits_for_the_depth_network_that_it_began_with(
    weights, stored_by_the_first_release
):
    network = write_depth_anything(weights / NETWORK)
    world = engine_on(weights).start(SAMPLES["trail"].image, steps=1)
    snapshot = world.snapshot()
    if stored_by_the_first_release:
        header = json.loads(snapshot["world"])
        del header["estimator"]
        snapshot["world"] = json.dumps(header).encode()

    network.rename(weights / "away")
    engine = engine_on(weights)
    with pytest.raises(ModelUnavailable, match="comes from depth-anything, which is not on this"):
        engine.restore(snapshot)
    (weights / "away").rename(network)
    assert np.array_equal(engine.restore(snapshot).step("w").depth, world.step("w").depth)


def test_a_world_that_began_without_a_network_does_not_take_one_up(weights):
    engine = engine_on(weights)
    world = tiny_world(engine, steps=1)
    write_depth_anything(weights / NETWORK)
    try_usual_network(engine.runtime)
    assert engine.start(SAMPLES["trail"].image).setup.depth_source == "depth-anything"
    resumed = engine.restore(world.snapshot())
    assert np.array_equal(resumed.step("w").depth, world.step("w").depth)


def test_a_model_that_gives_its_own_depth_waits_for_no_network(weights):
    network = write_depth_anything(weights / NETWORK)
    world = engine_on(weights, "preview").start(SAMPLES["trail"].image)
    network.rename(weights / "away")
    resumed = engine_on(weights, "preview").restore(world.snapshot())
    assert np.array_equal(frames_of(resumed, "w"), frames_of(world, "w"))


@pytest.mark.parametrize(
    ("model", "given", "said"),
    [
        ("magicworld", {"guidance": 3, "guide": False, "history": "none", "prompt": "rain"}, []),
        (
            "magicworld-fast",
            {"guidance": 3, "guide": False, "history": "none", "memory": True},
            [f"The setting {name} has no effect" for name in ("guidance", "guide", "history")],
        ),
        ("magicworld-base", {"memory": True, "guide": True}, ["The setting memory has no effect"]),
        (
            "wan-camera",
            {"prompt": "abcdefghijklmn"},
            ["too long for wan-camera: its last 3 tokens"],
        ),
        ("preview", {"prompt": "rain", "seed": 7, "steps": None}, ["The prompt has no effect"]),
    ],
)
def test_what_has_no_effect_is_reported(model, given, said, caplog):
    tiny_world(tiny_engine(model), **given)
    assert len(caplog.messages) == len(said)
    assert all(part in message for part, message in zip(said, caplog.messages, strict=True))
