"""What a worker keeps off the thread that runs its models."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import inf
from threading import Event
from types import SimpleNamespace

from tests.support.inventor import INVENTOR, Inventor
from tests.support.worlds import engine, sample_world
from worldengine.family import StepOutput, finish
from worldengine.geometry.depth import layout
from worldengine_server import messages
from worldengine_server.worker.commit import encode_step
from worldengine_server.worker.runner import ModelRunner, RecentSteps


def test_a_step_is_handed_over_for_its_commit_before_its_depth_or_cloud_exist(monkeypatch):
    def frames_alone(_, request):
        yield
        return StepOutput(request.frame[None].repeat(32, 0))

    allowed, estimate = Event(), layout._depth
    monkeypatch.setattr(layout, "_depth", lambda *photo: allowed.wait(30) and estimate(*photo))
    monkeypatch.setattr(Inventor, "step", frames_alone)
    spec = replace(INVENTOR, step_frames=(32,), snapshot_every=1)
    session = SimpleNamespace(id="s", model=spec.name, fps=16)
    claim = SimpleNamespace(db=SimpleNamespace(now=lambda: 0), session=session)
    models = SimpleNamespace(record_pace=lambda *_: None, engine=engine(spec))
    runner = ModelRunner(SimpleNamespace(claim=claim, background=None), models, RecentSteps())
    runner.world, runner.inspected_until = sample_world("street", spec, memory=False), inf

    parent = SimpleNamespace(id="photo", frames=0, base="photo", milestone="photo", mapped="photo")
    work = runner.step(parent, None, runner.world.route("d"), None)
    with ThreadPoolExecutor(1) as model_thread:
        try:
            draft = model_thread.submit(finish, work).result(10)
        finally:
            allowed.set()
    assert draft.snapshot() == runner.world.snapshot()
    assert draft.inspection()[0].shape == runner.world.frame.shape
    assert {"depth", "points", "fragment"} <= messages.unpack(encode_step(draft, 0, 16)[1])[
        1
    ].keys()
