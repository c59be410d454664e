import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from tests.support.inventor import INVENTOR, Inventor
from tests.support.worlds import engine, sample_world
from worldengine.errors import CheckpointMismatch, InvalidInput, StepFailed, UnreadableSnapshot

WALK = [{"turn": [60, 0]}, "w", {"move": [1, 0, 3], "turn": [40, 10]}, "sa"]


@pytest.mark.parametrize("model", ["preview", INVENTOR], ids=["preview", "inventor"])
@pytest.mark.parametrize("memory", [True, False])
def test_a_restored_world_goes_on_bit_for_bit(model, memory):
    world = sample_world("street", model, memory=memory)
    for action in WALK:
        twin = engine(model).restore(world.snapshot())
        assert (twin.step(action).frames == world.step(action).frames).all()
        assert twin.snapshot() == world.snapshot()


def test_parts_that_did_not_change_keep_their_bytes():
    world = sample_world()
    before = world.snapshot()
    world.step(WALK[0])
    after = world.snapshot()
    assert {name for name in before if before[name] != after[name]} == {"world", "view"}


def test_no_frame_is_doubled_at_a_seam():
    world = sample_world()
    frames = np.concatenate([world.frame[None], *(world.step("w").frames for _ in range(2))])
    assert np.diff(frames.astype(int), axis=0).any((1, 2, 3)).all()
    assert world.pose[2, 3] == pytest.approx(0.8)


def test_nan_keeps_the_last_good_state(monkeypatch):
    world = sample_world("street", INVENTOR)
    before, honest = world.snapshot(), Inventor.step

    def broken(self, request):
        clip = yield from honest(self, request)
        return replace(clip, depth=clip.depth * np.nan)

    monkeypatch.setattr(Inventor, "step", broken)
    with pytest.raises(StepFailed, match="NaN"):
        world.step("w")
    assert world.snapshot() == before


@pytest.mark.parametrize(
    ("change", "error"),
    [({"format": 99}, UnreadableSnapshot), ({"identity": "x"}, CheckpointMismatch)],
)
def test_a_foreign_snapshot_is_refused(change, error):
    snapshot = sample_world().snapshot()
    snapshot["world"] = json.dumps(json.loads(snapshot["world"]) | change).encode()
    with pytest.raises(error):
        engine().restore(snapshot)


def test_misuse_names_its_remedy():
    with pytest.raises(InvalidInput, match="use `act`"):
        sample_world().step({"keys": "w", "seconds": 2})
    with pytest.raises(InvalidInput, match="memroy"):
        sample_world(memroy=True)
    with pytest.raises(InvalidInput, match="give it a photo"):
        engine().start(None, prompt="a street")


def test_preview_needs_no_torch():
    walk = "from tests.support.worlds import *; sample_world().step('w')"
    check = f"{walk}; import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_snapshot_of_format_1_still_opens():
    """The file is never made again: a change of format needs a migration that passes this."""
    with ZipFile(Path(__file__).parents[1] / "data" / "snapshot-1.zip") as stored:
        world = engine().restore({name: stored.read(name) for name in stored.namelist()})
    assert (world.state.number, world.state.prompt, world.setup.settings.seed) == (2, "a trail", 7)
    last_frame = world.frame
    assert np.abs(world.step("").frames[0].astype(int) - last_frame).mean() < 1
