"""Depth and the cloud are off a step's path, bounded, and the same whenever they are computed."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import numpy as np
import pytest

from tests.support.inventor import INVENTOR, Inventor
from tests.support.worlds import engine, sample_world
from worldengine.errors import StepFailed
from worldengine.family import finish
from worldengine.geometry import keyframes
from worldengine.geometry.depth import layout
from worldengine.geometry.fusion import remember
from worldengine.runtime.lazy import Lazy

TURN = {"turn": [20, 0]}
WALK = [TURN, "w", {"move": [1, 0, 3]}, TURN, {"move": [0, 0, 2], "turn": [30, 5]}, "sa", TURN]


@pytest.fixture(autouse=True)
def depth_is_estimated(monkeypatch):
    """As for the large models, which give frames alone and do not read the last depth."""
    invent = Inventor.step

    def step(self, request):
        flat = np.full(request.frame.shape[:2], 5, np.float32)
        return replace((yield from invent(self, replace(request, lazy_depth=flat))), depth=None)

    monkeypatch.setattr(Inventor, "step", step)


@pytest.fixture
def allowed(monkeypatch):
    """Depth and fusion wait until this is set."""
    allowed, estimate = Event(), layout._depth
    monkeypatch.setattr(layout, "_depth", lambda *photo: allowed.wait(30) and estimate(*photo))
    yield allowed
    allowed.set()


def walker(memory=False):
    return sample_world("street", INVENTOR, memory=memory)


def test_steps_wait_for_no_depth_or_fusion_until_they_are_two_keyframes_ahead(allowed):
    world = walker()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(4):
            step = thread.submit(world.step, TURN).result(10)
        thread.submit(world.lazy_inspection).result(10)
        snapshot = thread.submit(world.lazy_snapshot).result(10)
        too_far_ahead = thread.submit(world.step, TURN)
        with pytest.raises(TimeoutError):
            too_far_ahead.result(0.2)
        allowed.set()
    assert too_far_ahead.result().number == 5
    assert (engine(INVENTOR).restore(snapshot()).depth == step.depth).all()


def test_a_step_with_memory_does_not_wait_for_its_own_fusion(allowed):
    world = walker(memory=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(world.step, TURN).result(10)
    allowed.set()
    assert len(world.state.cloud.patches) == 2


@pytest.mark.parametrize(("memory", "fusions"), [(False, 5), (True, 10)])
def test_only_keyframes_and_views_that_are_read_are_fused(monkeypatch, memory, fusions):
    fused = []
    monkeypatch.setattr(keyframes, "remember", lambda *view: fused.append(1) or remember(*view))
    world = walker(memory)
    for _ in range(10):
        world.step(TURN)
    assert world.state.cloud.render(world.pose, world.setup.camera).seen.mean() > 0.95
    assert len(fused) == fusions


@pytest.mark.parametrize("memory", [False, True])
def test_results_depend_on_no_timing_reader_or_restore(monkeypatch, memory):
    def outcome(world, steps):
        arrays = [array for step in steps for array in (step.frames, step.depth)]
        return [a.tobytes() for a in arrays], world.state.cloud.snapshot(), world.snapshot()

    unread = walker(memory)
    expected = outcome(unread, [unread.step(action) for action in WALK])

    chance, compute = random.Random(0), Lazy.__call__
    monkeypatch.setattr(
        Lazy, "__call__", lambda it: time.sleep(chance.random() / 500) or compute(it)
    )
    world, steps = walker(memory), []
    for action in WALK:
        steps.append(world.step(action))
        world.state.cloud.points()
        world = engine(INVENTOR).restore(world.snapshot())
    assert outcome(world, steps) == expected
    assert (world.depth == steps[-1].depth).all()


def test_steps_of_the_first_release_replay_to_its_cloud():
    """The counts are those that release 0.1.0 gives."""
    world = walker()
    for action in WALK:
        finish(world.follow(world.plan(action), revision=0))
    points = [np.count_nonzero(patch.inverse_NSS) for patch in world.state.cloud.patches]
    assert points == pytest.approx([77852, 40202, 1006, 37828, 13407, 60189, 16985, 33087], abs=3)


def test_a_depth_network_that_fails_leaves_the_world_as_it_was(monkeypatch):
    world, twin = walker(), walker()
    for each in (world, twin):
        list(each.act({"keys": "d", "seconds": 2}))

    def fail(*_):
        raise StepFailed("The depth network gave NaN.")

    with monkeypatch.context() as patched:
        patched.setattr(layout.LayoutDepth, "estimate", fail)
        with pytest.raises(StepFailed):
            world.step({"turn": [90, 0]})
    assert (world.step("w").depth == twin.step("w").depth).all()
    assert world.snapshot() == twin.snapshot()
