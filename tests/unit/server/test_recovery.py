"""The photo alone brings back the rest of a real model's first snapshot."""

from hashlib import sha256

import pytest

from tests.support.checkpoints import SIZE, tiny_weights
from tests.support.servers import PHOTO
from worldengine import Engine
from worldengine.io.scene import open_scene
from worldengine_server.errors import Damaged
from worldengine_server.state.records import SetupRecord, StepRecord
from worldengine_server.state.snapshots import PHOTO_PART, RestorePoint
from worldengine_server.worker.recovery import completed

ROOT = StepRecord("r", "s", None, None, 0, 0, b"", "a lake", "r", "r", "r", {})
LARGE = [pytest.param(name, marks=pytest.mark.soak) for name in ("magicworld", "magicworld-fast")]


@pytest.mark.parametrize("model", ["preview", *LARGE])
def test_the_parts_come_back_byte_for_byte(model):
    weights = None if model == "preview" else tiny_weights()
    engine = Engine(model, device="cpu", size=SIZE, weights=weights, depth_model="layout")
    scene = open_scene(PHOTO, SIZE)
    with engine.start(scene, prompt=ROOT.prompt, seed=5) as world:
        whole, made = world.snapshot(), world.setup
    setup = SetupRecord(
        made.camera,
        made.settings,
        made.depth_source,
        ROOT.id,
        intrinsics_source=world.setup.intrinsics_source,
    )
    photo = {PHOTO_PART: whole[PHOTO_PART]}
    files = {part: sha256(data).hexdigest() for part, data in whole.items() if part not in photo}
    point = RestorePoint([ROOT], photo, files, {}, scene.to_bytes())
    assert completed(point, engine, model, setup) == whole

    with pytest.raises(Damaged, match="cloud/other"):
        completed(RestorePoint([ROOT], photo, {"cloud/other": "digest"}, {}), engine, model, setup)
