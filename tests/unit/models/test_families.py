"""What a family declares is what runs; nothing is guessed."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import released_frames
from tests.support.checkpoints import (
    PATHS,
    VECTORS,
    frames_of,
    tiny_engine,
    tiny_weights,
    tiny_world,
)
from worldengine import family
from worldengine.errors import CheckpointMismatch, ModelUnavailable
from worldengine.models.preview.specs import PREVIEW

FAST, BASE = "magicworld-fast", "magicworld-base"


@pytest.mark.parametrize("model", released_frames.MODELS)
def test_a_model_keeps_the_identity_and_frames_of_the_first_release(model):
    released = np.load(VECTORS.parent / "frames-0.1.0.npz")
    identity, frames = released_frames.walk(model)
    assert identity == released["identities"][released_frames.MODELS.index(model)]
    assert np.abs(frames.astype(int) - released[model]).max() <= 1


@pytest.fixture
def folders(tmp_path):
    """Fast's weights as safetensors and Base's as a torch file, beside the released Base."""
    fast, base = (tiny_weights() / PATHS[model] for model in (FAST, BASE))
    shutil.copytree(base.parent, tmp_path / base.parent.name)
    for model in (FAST, BASE):
        (tmp_path / model).mkdir()
    save_file(torch.load(fast)["generator"], tmp_path / FAST / "model.safetensors")
    torch.save(load_file(base), tmp_path / BASE / "model.pt")
    return tmp_path


def declare(folder, **entry):
    (folder / "config.json").write_text(json.dumps({"worldengine": entry}))
    return folder


@pytest.mark.parametrize("model", [FAST, BASE])
def test_a_folder_runs_as_what_it_says_whatever_its_suffix(folders, model):
    with pytest.raises(CheckpointMismatch, match=r'Put "worldengine": \{"model": "NAME"\} in'):
        family.resolve(folders / model)
    declared = tiny_world(tiny_engine(declare(folders / model, model=model)))
    assert np.array_equal(frames_of(declared, "w"), frames_of(tiny_world(tiny_engine(model)), "w"))


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"model": "magicworld-2"}, "names 'magicworld-2', which is not installed"),
        ({"model": [FAST]}, "is not installed"),
        ({"model": FAST, "block_size": 2}, "block_size: No such field"),
        ({"model": FAST, "guidance": 3}, "guidance: No such field"),
        ({"model": BASE, "pixel_stride": 16}, "pixel_stride: Input should be 8"),
        ({"model": BASE, "format": 2}, "A later release"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(folders, entry, said):
    with pytest.raises(CheckpointMismatch, match=said):
        family.resolve(declare(folders / "MagicWorld-Base", **entry))


def test_the_hubs_cache_of_a_released_repository_is_recognised(tmp_path):
    folder = tmp_path / "models--alibaba-pai--Wan2.1-Fun-V1.1-1.3B-Control-Camera/snapshots/0a1b"
    folder.mkdir(parents=True)
    assert family.resolve(folder).licence == "Apache-2.0"


def test_a_causal_model_with_another_block_size_needs_only_a_config(folders):
    engine = tiny_engine(declare(folders / FAST, model=FAST, block_frames=2, blocks=5))
    world = tiny_world(engine, memory=True, text_on_unseen=True)
    assert world.setup.identity.endswith("at 48×32 + block_frames 2 + blocks 5")
    assert [len(world.step("w").frames) for _ in range(4)] == [4, 8, 8, 8]
    resumed = engine.restore(world.snapshot())
    frames = frames_of(world, "dd")
    assert len(frames) == 8 + 4
    assert np.array_equal(frames_of(resumed, "dd"), frames)


@pytest.mark.parametrize("change", [{"shift": 3}, {"sink_decay": 0.5}, {"iterations": 3}], ids=str)
def test_each_number_in_a_config_changes_the_frames_and_the_identity(folders, change):
    usual, changed = (
        tiny_world(tiny_engine(declare(folders / FAST, model=FAST, **entry)), steps=None)
        for entry in ({}, change)
    )
    assert usual.setup.identity != changed.setup.identity
    assert not np.array_equal(frames_of(usual, "wwww"), frames_of(changed, "wwww"))


def test_two_families_may_not_offer_one_name(monkeypatch):
    both = *family.families(), family.Family((replace(PREVIEW, summary="Another."),))
    monkeypatch.setattr(family, "families", lambda: both)
    with pytest.raises(ModelUnavailable, match="Two installed families offer preview"):
        family.resolve("preview")


def test_finding_models_loads_no_torch():
    code = (
        "import sys; from worldengine import family; "
        "family.default_models(); family.resolve(sys.argv[1]); sys.exit('torch' in sys.modules)"
    )
    folder = (tiny_weights() / PATHS["magicworld"]).parent
    subprocess.run([sys.executable, "-c", code, folder], check=True)
