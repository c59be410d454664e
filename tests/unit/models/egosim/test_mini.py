import json
import shutil

import numpy as np
import pytest
import torch

from tests.support.worlds import engine
from worldengine import Move
from worldengine.camera import Camera
from worldengine.errors import CheckpointMismatch, InvalidInput
from worldengine.io.video import read_mp4
from worldengine.models.egosim.mini.episodes import PAST, film
from worldengine.models.egosim.mini.network import Mini, MiniConfig
from worldengine.models.egosim.mini.weights import load_mini, save_mini
from worldengine.models.egosim.mini.words import WORDS, tokenise
from worldengine.procedural import photograph
from worldengine.tools.training.recipes import choose
from worldengine.tools.training.run import train

SIZE = 160, 96
SMALL = ["network.columns=5", "network.rows=3", "network.patch=4", "network.dim=32", "worlds=60"]
TURN = Move(turn=(35, 0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "small"
    changes = [*SMALL, "network.layers=2", "steps=150", "warmup=10", "learning_rate=6e-3"]
    train(choose("mini-cpu", changes), out, size=SIZE)
    return out


def start(folder, **keywords):
    image, depth = photograph(0, Camera.centred(*SIZE), kind="street")
    return engine(folder, size=SIZE).start(image, depth=depth, **keywords)


def test_the_full_size_is_seven_million_weights_under_16_mb():
    assert 6.5e6 < sum(weight.numel() for weight in Mini(MiniConfig()).parameters()) < 7.5e6


def test_prompts_are_read_for_the_words_that_it_knows():
    assert [WORDS[i] for i in tokenise("The door OPENS on a red, then blue, town.")] == [
        "street",
        "red",
        "open",
    ]
    assert tokenise("a bored 猫 in the open") == [0, 0, 0]


def test_a_guide_shows_what_the_current_frame_saw_and_history_what_it_did_not():
    episodes = film(range(30), (40, 24))
    kept, memory = torch.ones(30, 1 + PAST, dtype=bool), torch.zeros(30, dtype=bool)

    def facing(history):
        poses = episodes.given(kept, memory, history, True).poses_BV44
        return (poses[:, 2:, :3, 2] * poses[:, :1, :3, 2]).sum(-1).mean()

    alone, remembered, unguided = (
        episodes.given(kept, memory | more, "none", guide).views_BVCHW[:, :, 4].mean((0, 2, 3))
        for more, guide in ((False, True), (True, True), (True, False))
    )
    assert 0.5 < alone[0] < remembered[0] < 1
    assert unguided.tolist() == [0, 1, 0, 0]
    assert facing("similar") > facing("random") + 0.2


def test_training_lowers_the_loss_and_films_a_walk(folder):
    losses = np.loadtxt(folder / "training" / "loss.csv", delimiter=",", skiprows=1)[:, 1]
    assert losses[-40:].mean() < 0.85 * losses[:40].mean()
    assert read_mp4(folder / "training" / "step-000150.mp4").shape == (32, 96, 160, 3)


def test_a_prompt_changes_what_is_unseen_and_nothing_that_was_seen(folder):
    red, blue = (start(folder, prompt=f"a {colour} street") for colour in ("red", "blue"))
    known = red.state.cloud.render(red.plan(TURN)[-1], red.setup.camera)
    frames = [world.step(TURN).frames[-1].astype(int) for world in (red, blue)]
    for frame in frames:
        assert np.array_equal(frame[known.trust == 1], known.colour[known.trust == 1])
    redder, _, bluer = (frames[0] - frames[1])[~known.seen].mean(0)
    assert redder - bluer > 2


def test_what_it_imagines_is_remembered(folder):
    world = start(folder, prompt="red")
    first = world.step(TURN).frames[-1].astype(int)
    assert world.state.cloud.render(world.pose, world.setup.camera).seen.mean() > 0.99
    world.step(Move(turn=(-35, 0)))
    assert np.abs(world.step(TURN, prompt="blue").frames[-1] - first).mean() < 1


def test_only_an_action_overrules_what_was_seen_and_the_change_is_remembered(folder, tmp_path):
    network, _ = load_mini(folder)
    bias = network.head.head.bias.view(6, -1)
    bias[2:5] += 2  # says that everything has changed, and is now blue and far away
    save_mini(network.config, network.state_dict(), tmp_path)
    world = start(tmp_path, prompt="an open street")
    assert world.step(Move(turn=(5, 0))).frames[-1, 80:, :80, 2].mean() < 150
    assert world.step("", prompt="the door opens").frames[-1, 80:, :80, 2].mean() > 250
    assert world.step("", prompt="").frames[-1, 80:, :80, 2].mean() > 250


def test_a_restored_world_goes_on_as_the_original(folder):
    world = start(folder, seed=3)
    for _ in range(3):
        world.step(TURN)
    restored = engine(folder, size=SIZE).restore(world.snapshot())
    assert np.array_equal(restored.step(TURN).frames, world.step(TURN).frames)
    assert len(restored.lazy_inspection()()[1]) == 2


@pytest.mark.parametrize(
    "setting", [{"guide": False}, {"history": "none"}, {"memory": False}, {"steps": 1}], ids=str
)
def test_settings_take_effect(folder, setting):
    def walk(**settings):
        world = start(folder, **settings)
        return [world.step(Move(turn=(yaw, 0))).frames for yaw in (35, -80)][-1]

    assert not np.array_equal(walk(**setting), walk())


def test_a_world_starts_from_text_alone(folder):
    red, blue = (engine(folder, size=SIZE).start(None, prompt=p) for p in ("red room", "blue room"))
    redder, _, bluer = (red.frame.astype(int) - blue.frame).mean((0, 1))
    assert redder - bluer > 2
    assert red.step("wd").frames.shape == (4, 96, 160, 3)


def test_damaged_weights_are_reported(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:999])
    with pytest.raises(CheckpointMismatch, match="not a whole mini model"):
        engine(copy).load()


def test_the_ablation_scores_every_variant_and_seed(tmp_path, capsys):
    changes = [*SMALL, "network.layers=2", "steps=3", "seeds=2", "test_worlds=9"]
    train(choose("ablation", changes), tmp_path)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert len({run["new"] for runs in scores.values() for run in runs.values()}) == 12
    assert scores["no point cloud"]["0"]["in view"] < scores["full"]["0"]["in view"] - 3
    assert "| random history | " in capsys.readouterr().out
    with pytest.raises(InvalidInput, match="steps=3, not 4"):
        train(choose("ablation", [*changes, "steps=4"]), tmp_path)
