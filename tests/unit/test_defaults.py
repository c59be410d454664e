"""The operator's defaults for new worlds."""

import pytest

from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from worldengine.errors import InvalidInput

FEW = ["steps=3", "guidance=1", "magicworld:shift=8", "magicworld:steps=1"]


def test_a_default_fills_what_a_world_leaves_out_on_the_models_that_take_it():
    engine = tiny_engine("magicworld", "magicworld-fast", "preview", default=FEW)

    def chosen(model, **given):
        settings = engine.settings(model, **given)
        return settings.steps, settings.guidance, settings.shift

    assert chosen("magicworld") == (1, 1, 8)
    assert chosen("magicworld", steps=None, guidance=0, shift=2) == (1, 0, 2)
    assert chosen("magicworld-fast") == (3, None, None)
    assert chosen("preview") == (None, None, None)


def test_a_stored_world_keeps_the_values_that_it_began_with():
    few, usual = tiny_engine("magicworld", default=FEW), tiny_engine("magicworld")
    for here, there in (few, usual), (usual, few):
        world = tiny_world(here)
        moved = there.restore(world.snapshot())
        frames = frames_of(world, "w")
        assert (frames_of(moved, "w") == frames).all()
        assert (frames_of(tiny_world(there), "w") != frames).any()


@pytest.mark.parametrize("model", ["magicworld-base", "magicworld-fast"])
def test_the_released_shift_is_five_and_another_changes_the_frames(model):
    engine = tiny_engine(model)
    usual, five, other = (frames_of(tiny_world(engine, shift=s), "w") for s in (None, 5, 1))
    assert (five == usual).all()
    assert (other != usual).any()


@pytest.mark.parametrize(
    ("default", "message"),
    [
        ("steps", "NAME=VALUE"),
        ("steps=0", "steps: .* greater than or equal to 1"),
        ("steps=2.5", "integer"),
        ("seed=1", "'steps', 'guidance' or 'shift'"),
        ("magicwrld:steps=4", "no model 'magicwrld'"),
        ("magicworld-fast:guidance=1", "no setting guidance"),
    ],
)
def test_a_wrong_default_is_refused(default, message):
    with pytest.raises(InvalidInput, match=message):
        tiny_engine(default=default)
