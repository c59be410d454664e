"""The whole-chunk and the causal generator, on tiny seeded weights."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import SIZE, frames_of, tiny_engine, tiny_world
from worldengine.errors import AtCapacity, CheckpointMismatch, StepFailed, UnreadableSnapshot
from worldengine.family import finish
from worldengine.models.magicworld.baseline import Baseline
from worldengine.models.magicworld.retrieval import History
from worldengine.snapshot import under

CHUNK, CAUSAL = "magicworld", "magicworld-fast"
both = pytest.mark.parametrize("model", [CHUNK, CAUSAL])


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


@pytest.fixture(scope="module")
def usual(engine):
    """Two steps under default settings."""
    return {model: frames_of(tiny_world(engine, model), "wd") for model in (CHUNK, CAUSAL)}


def test_steps_have_the_promised_frames_and_none_twice(engine):
    world = tiny_world(engine, CAUSAL)
    steps = [world.step("w").frames for _ in range(8)]
    assert [len(frames) for frames in steps] == [8, 12, 12, 12, 12, 12, 12, 8]
    assert len({frame.tobytes() for frames in steps for frame in frames}) == 88
    assert tiny_world(engine, "wan-camera").step("w").frames.shape == (32, SIZE[1], SIZE[0], 3)


@both
def test_frames_are_those_of_the_plain_way(model):
    """The baseline has its own cache, guidance loop and VAE calls: diffusers' whole-clip ones."""
    engine = tiny_engine(model)
    world = tiny_world(engine)
    start = world.frame, world.depth, world.setup.camera
    steps = [world.step("wd") for _ in world.setup.spec.step_frames]
    poses = np.concatenate([np.eye(4)[None], *(step.poses for step in steps)])
    plain = Baseline(engine.load().generator, world.setup.settings, history=False).run(
        *start, poses
    )
    error = np.abs(np.concatenate([step.frames for step in steps]).astype(int) - plain)
    assert error.max() <= 1
    assert error.mean() < 0.01


@pytest.mark.parametrize(
    ("model", "setting", "from_step"),
    [
        (CHUNK, {"seed": 1}, 1),
        (CHUNK, {"prompt": "rain"}, 1),
        (CHUNK, {"guidance": 1}, 1),
        (CHUNK, {"guide": False}, 1),
        (CHUNK, {"memory": True}, 1),
        (CHUNK, {"text_on_unseen": True}, 1),
        (CHUNK, {"history": "none"}, 2),
        (CHUNK, {"history": "random"}, 2),
        (CAUSAL, {"seed": 1}, 1),
        (CAUSAL, {"prompt": "rain"}, 1),
        (CAUSAL, {"steps": 3}, 1),
        (CAUSAL, {"memory": True}, 1),
        (CAUSAL, {"text_on_unseen": True}, 1),
    ],
    ids=str,
)
def test_a_setting_reaches_the_network(engine, usual, model, setting, from_step):
    world, done = tiny_world(engine, model, **setting), 0
    for number, key in enumerate("wd"[:from_step], 1):
        frames = world.step(key).frames
        same = np.array_equal(frames, usual[model][done : done + len(frames)])
        assert same == (number < from_step)
        done += len(frames)


@both
def test_text_on_unseen_leaves_a_seen_view_to_the_picture(engine, model):
    def made(keys, prompt):
        return tiny_world(engine, model, prompt=prompt, text_on_unseen=True).step(keys).frames

    assert np.array_equal(made("", "rain"), made("", "snow"))
    assert not np.array_equal(made("d", "rain"), made("d", "snow"))


def test_rays_start_from_the_identity_after_an_anchor(engine):
    """The same picture, noise and motion give the same frames, wherever in the world."""
    world = tiny_world(engine, CAUSAL)
    frames_of(world, "d" * 7)
    moved = engine.restore(world.snapshot())
    moved.state.pose[:] = np.eye(4)
    error = np.abs(moved.step("w").frames.astype(int) - world.step("w").frames)
    assert error.max() <= 1


@pytest.mark.parametrize("settings", [{}, {"memory": True, "text_on_unseen": True}], ids=str)
def test_a_causal_world_resumes_exactly_from_any_step(engine, settings):
    world, other = tiny_world(engine, CAUSAL, prompt="a street", **settings), tiny_engine(CAUSAL)
    for number in range(9):
        snapshot = world.snapshot()
        prompt = {2: "rain", 4: "雪", 5: ""}.get(number)
        expected = world.step("wd", prompt).frames
        with other.restore(snapshot) as resumed:
            assert np.array_equal(resumed.step("wd", prompt).frames, expected)
            assert resumed.snapshot() == world.snapshot()


@pytest.mark.parametrize(
    "settings", [{}, {"memory": True, "history_policy": "paper"}, {"history": "random"}], ids=str
)
def test_a_chunk_world_resumes_exactly(engine, settings):
    world = tiny_world(engine, CHUNK, **settings)
    world.step("w")
    world.step("d", "rain")
    resumed = tiny_engine(CHUNK).restore(world.snapshot())
    assert np.array_equal(resumed.step("a").frames, world.step("a").frames)
    assert len(world.lazy_inspection()()[1]) == 3


@both
def test_snapshots_grow_by_one_small_part_and_the_rest_keep_their_bytes(engine, model):
    world = tiny_world(engine, model)
    world.step("w")
    before = set(under("rollout", world.snapshot()).values())
    world.step("w")
    after = set(under("rollout", world.snapshot()).values())
    assert before < after
    (new,) = after - before
    assert len(new) < 20_000  # latents; the caches would take ten times that
    with pytest.raises(UnreadableSnapshot):
        engine.restore(world.snapshot() | {"rollout/0": new[:100]})


@both
def test_worlds_that_take_turns_inside_a_step_stay_independent(engine, usual, model):
    ours, theirs = tiny_world(engine, model), tiny_world(engine, model, seed=5, prompt="fog")
    made = []
    for key in "wd":
        mine, other = ours.follow(ours.plan(key)), theirs.follow(theirs.plan("a"))
        try:
            while True:
                next(other, None)
                next(mine)
        except StopIteration as done:
            made.append(done.value.frames)
        finish(other)
    assert np.array_equal(np.concatenate(made), usual[model])


def poison(module, args, output):
    return output * torch.nan


def exhaust(module, args, output):
    raise torch.OutOfMemoryError


@both
@pytest.mark.parametrize(("fault", "cause"), [(poison, "NaN"), (exhaust, "out of memory")])
def test_a_failed_step_changes_nothing(engine, usual, model, fault, cause):
    world = tiny_world(engine, model)
    first, before = world.step("w").frames, world.snapshot()
    hook = engine.load(model).generator.dit.head.register_forward_hook(fault)
    with hook, pytest.raises(StepFailed, match=cause):
        world.step("a")
    assert world.snapshot() == before
    assert np.array_equal(np.concatenate([first, world.step("d").frames]), usual[model])


@both
def test_a_step_pauses_between_iterations_and_may_be_abandoned(engine, usual, model):
    world = tiny_world(engine, model)
    first, work = world.step("w").frames, world.follow(world.plan("a"))
    next(work), next(work)
    assert torch.is_grad_enabled()
    work.close()
    assert np.array_equal(np.concatenate([first, world.step("d").frames]), usual[model])


def test_a_commit_without_memory_for_the_refresh_still_counts(engine, usual, monkeypatch):
    world = tiny_world(engine, CAUSAL)
    with monkeypatch.context() as patch:
        window = engine.load(CAUSAL).generator.kv_cache
        patch.setattr(window, "remember", lambda *_: exhaust(None, None, None))
        first = world.step("w").frames
    assert np.array_equal(np.concatenate([first, world.step("d").frames]), usual[CAUSAL])


def test_a_seat_comes_back_when_its_world_is_closed_or_forgotten():
    engine = tiny_engine(CAUSAL)
    engine.load().generator.capacity = 1
    with tiny_world(engine) as world, pytest.raises(AtCapacity):
        tiny_world(engine)
    world.close()
    tiny_world(engine)
    tiny_world(engine)


@pytest.mark.parametrize("other", [{"turbo": ["tiny-vae"]}, {"size": (64, 32)}], ids=str)
def test_a_world_does_not_resume_on_another_function(engine, other):
    with pytest.raises(CheckpointMismatch, match="was made with"):
        tiny_engine(CAUSAL, **other).restore(tiny_world(engine, CAUSAL).snapshot())


def test_with_memory_history_comes_from_where_the_step_looks(engine):
    world = tiny_world(engine, CHUNK, memory=True, steps=1)
    world.step({"turn": (120, 0)})
    world.step({"turn": (60, 0)})
    opening = History.restore(under("rollout", world.snapshot())).entries[0]
    world.step({"turn": (-180, 0)})
    np.testing.assert_array_equal(world.lazy_inspection()()[1], opening.thumbnails[:3])


def test_with_memory_the_guide_shows_the_photo_again(engine):
    def guide_on_return(memory):
        world = tiny_world(engine, CHUNK, memory=memory, steps=1)
        photo = world.frame
        world.step({"turn": (150, 0)})
        world.step({"turn": (-150, 0)})
        return np.abs(world.lazy_inspection()()[0].astype(int) - photo).mean()

    assert guide_on_return(True) < 3
    assert guide_on_return(False) > 20
