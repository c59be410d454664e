"""`preview` dressed as slower and richer models, for the page to be tried against."""

import os
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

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
GATED = _spec("gated", "load_gated", summary="Loads when it is let.")
BROKEN = _spec("broken", "load_broken", summary="Never loads.")


def load_slow(spec, runtime):
    def step(rollout, request):
        due = time.monotonic() + 1
        clip = yield from rollout.step(request)
        time.sleep(max(0, due - time.monotonic()))
        return clip

    return _stepping_by(step, preview.load(spec, runtime))


def load_prompted(spec, runtime):
    def step(rollout, request):
        clip = yield from rollout.step(request)
        return replace(clip, history=(request.frame, *clip.frames[:2]))

    return _stepping_by(step, preview.load(spec, runtime))


def load_gated(spec, runtime):
    """Stays a quarter loaded until the file that `GATE` names exists."""
    while not Path(os.environ["GATE"]).exists():
        runtime.progress("Downloading", 1, 4)
        time.sleep(0.1)
    return preview.load(spec, runtime)


def load_broken(spec, runtime):
    raise ModelUnavailable("The weights are missing. Run `worldengine download`.")


def _stepping_by(step, generator):
    def restore(*args):
        rollout = type(generator).restore(generator, *args)
        return SimpleNamespace(
            step=lambda request: step(rollout, request),
            snapshot=rollout.snapshot,
            close=rollout.close,
        )

    generator.restore = restore
    return generator
