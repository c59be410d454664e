"""`preview` dressed as slower and richer models, for the page to be tried against."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from worldengine.errors import ModelUnavailable
from worldengine.models.preview import generator as preview
from worldengine.models.preview.specs import PREVIEW


def _spec(name, loader, **changes):
    return replace(PREVIEW, name=name, loader=f"{__name__}:{loader}", **changes)


SLOW = _spec("slow", "load_slow", summary="Takes a second for each step.")
PROMPTED = _spec(
    "prompted",
    "load_prompted",
    summary="Takes a prompt and retrieves history.",
    uses_prompt=True,
    memory=False,
)
LONG_STEPS = replace(
    PROMPTED, name="long-steps", step_frames=(20,), top_speed_mps=3.2, top_turn_dps=20.0
)
LIVE_CHUNKS = replace(
    LONG_STEPS, name="live-chunks", loader=f"{__name__}:load_live_chunks", step_frames=(32,)
)
GATED = _spec("gated", "load_gated", summary="Loads when it is let.")
BROKEN = _spec("broken", "load_broken", summary="Never loads.")


def load_slow(spec, runtime, seconds=1):
    def step(plain_step, request):
        due = time.monotonic() + seconds
        clip = yield from plain_step(request)
        time.sleep(max(0, due - time.monotonic()))
        return clip

    return _stepping_by(step, spec, runtime)


def load_live_chunks(spec, runtime):
    return load_slow(spec, runtime, 1.5)


def load_prompted(spec, runtime):
    def step(plain_step, request):
        clip = yield from plain_step(request)
        return replace(clip, history=(request.frame, *clip.frames[:2]))

    return _stepping_by(step, spec, runtime)


def load_gated(spec, runtime):
    """Stays a quarter loaded until the file that `GATE` names exists."""
    while not Path(os.environ["GATE"]).exists():
        runtime.progress("Downloading", 1, 4)
        time.sleep(0.1)
    return preview.load(spec, runtime)


def load_broken(spec, runtime):
    raise ModelUnavailable("The weights are missing. Run `worldengine download`.")


def _stepping_by(step, spec, runtime):
    generator = preview.load(spec, runtime)

    def restore(*args):
        rollout = type(generator).restore(generator, *args)
        rollout.step = partial(step, partial(type(rollout).step, rollout))
        if spec.step_frames != PREVIEW.step_frames:  # like the large models, it has no edge
            rollout.edge = lambda *_: None
        return rollout

    generator.restore = restore
    return generator
