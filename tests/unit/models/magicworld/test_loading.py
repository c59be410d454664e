"""Weights by name, from a folder and from a hub, and what is said when they are wrong."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import FROZEN, PATHS, WAN_CAMERA, tiny_engine, tiny_weights
from tests.support.hub import Hub
from worldengine import family
from worldengine.errors import CheckpointMismatch, InvalidInput, ModelUnavailable
from worldengine.models.magicworld.transformer import load_dit, save_dit

TOKENIZER = f"{FROZEN}/google/umt5-xxl/tokenizer.json"
CONFIG = str(Path(PATHS["magicworld"]).with_name("config.json"))


@pytest.fixture
def weights(tmp_path):
    return shutil.copytree(tiny_weights(), tmp_path / "weights")


def identity(model, **options):
    return tiny_engine(model, **options).load().generator.identity


def edit(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize("path", [PATHS["magicworld"], PATHS["clip"], CONFIG, TOKENIZER])
def test_a_missing_file_is_named_with_where_to_put_it(weights, path):
    (weights / path).unlink()
    with pytest.raises(ModelUnavailable, match=f"not in {weights}. Copy .* into {weights}/"):
        identity("magicworld", weights=weights)


@pytest.mark.parametrize("share", [0, 0.01, 0.9])
@pytest.mark.parametrize("part", ["magicworld", "magicworld-fast", "wan-vae", "umt5", "tokenizer"])
def test_a_truncated_file_is_named(weights, part, share):
    path = weights / PATHS.get(part, TOKENIZER)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(CheckpointMismatch, match=f"{path} is truncated"):
        identity(part if part in family.installed_models() else "wan-camera", weights=weights)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda t: t.pop("blocks.1.ffn.2.bias"), "blocks.1.ffn.2.bias is missing"),
        (lambda t: t.pop("patch_embedding.weight"), "patch_embedding.weight is missing"),
        (
            lambda t: [t.pop(n) for n in list(t) if "blocks.1." in n],
            "blocks.1.modulation is missing",
        ),
        (lambda t: t.update(extra=torch.ones(1)), "extra is unexpected"),
        (lambda t: t.update({"head.head.bias": torch.ones(3)}), "head.head.bias is [3], not [64]"),
        (lambda t: t.update({"head.head.bias": torch.ones(64).char()}), "not floating point"),
    ],
)
def test_wrong_tensors_are_named_by_the_loader_and_the_check(weights, change, said):
    edit(weights / PATHS["magicworld"], change)
    engine = tiny_engine("magicworld", weights=weights)
    with pytest.raises(CheckpointMismatch) as refusal:
        engine.load()
    assert said in str(refusal.value)
    faults = engine.spec().faults(engine.runtime)
    assert said in faults[0]
    assert all(fault.startswith("MagicWorld: ") for fault in faults)


def test_one_models_file_does_not_pass_for_anothers(weights):
    shutil.copy(weights / PATHS["magicworld-base"], weights / PATHS["magicworld"])
    with pytest.raises(CheckpointMismatch, match="history_patch_embedding"):
        identity("magicworld", weights=weights)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_checkpoint_is_never_run(weights):
    torch.save({"generator": Trap(weights / "ran")}, weights / PATHS["magicworld-fast"])
    with pytest.raises(CheckpointMismatch, match="could run code"):
        identity("magicworld-fast", weights=weights)
    assert not (weights / "ran").exists()


def test_identity_follows_the_values_and_not_the_place(weights):
    assert identity("magicworld", weights=weights) == identity("magicworld")
    edit(weights / PATHS["magicworld"], lambda t: t["blocks.1.ffn.0.weight"][40, 7].add_(1e-3))
    assert identity("magicworld", weights=weights) != identity("magicworld")


@pytest.mark.parametrize(
    ("part", "model"),
    [
        *((name, name) for name in PATHS if "magic" in name),
        ("wan-fun-control-camera", "wan-camera"),
    ],
)
def test_a_folder_runs_as_the_model_that_it_holds(part, model):
    folder = (tiny_weights() / PATHS[part]).parent
    spec = family.resolve(str(folder))
    assert (spec.name, spec.licence) == (folder.name, family.resolve(model).licence)
    assert identity(folder) == identity(model)


def test_a_whole_repository_needs_nothing_else(weights):
    shutil.copytree(weights / FROZEN, weights / WAN_CAMERA, dirs_exist_ok=True)
    shutil.rmtree(weights / FROZEN)
    assert identity(weights / WAN_CAMERA, weights=None) == identity("wan-camera")
    assert identity("wan-camera", weights=weights) == identity("wan-camera")


def test_what_is_saved_loads_and_shards_are_joined(tmp_path):
    engine = tiny_engine("magicworld")
    save_dit(load_dit(engine.spec(), engine.runtime), tmp_path, {"model": "magicworld"})
    assert identity(tmp_path) == identity("magicworld")
    whole = next(tmp_path.glob("*.safetensors"))
    tensors = list(load_file(whole).items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), tmp_path / f"part-{shard}.safetensors")
    whole.unlink()
    assert identity(tmp_path) == identity("magicworld")


def test_a_wrong_folder_or_device_is_explained(tmp_path):
    with pytest.raises(ModelUnavailable, match="holds no weights"):
        family.resolve(tmp_path)
    with pytest.raises(InvalidInput, match="no model"):
        family.resolve(tmp_path / "absent")
    with pytest.raises(InvalidInput, match="'cuda:99' cannot be used"):
        identity("magicworld", device="cuda:99")


@pytest.fixture
def served(tmp_path):
    with Hub(tiny_weights()) as hub, hub.in_this_process(tmp_path / "hub"):
        yield hub


def test_a_download_tells_size_licence_and_progress_and_happens_once(served):
    told = {}

    def progress(what, done, total):
        told[what] = done, total

    assert identity("magicworld-fast", weights=None, progress=progress) == identity(
        "magicworld-fast"
    )
    assert "Downloading MagicWorld-Fast (0.0 GB, CC BY-NC-SA 4.0 (non-commercial))" in told
    assert "Loading magicworld-fast" in told
    assert all(done == total > 0 for done, total in told.values())
    served.requests.clear()
    identity("magicworld-fast", weights=None)
    assert not served.requests


def test_an_engine_downloads_what_its_models_lack(served):
    engine = tiny_engine("wan-camera", weights=None, turbo=["tiny-vae"])
    assert len(engine.spec().faults(engine.runtime)) == 5
    assert len(engine.download()) == 5
    assert engine.spec().faults(engine.runtime) == []
