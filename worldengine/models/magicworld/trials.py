"""Tuning a model at its first load on a card, by short rollouts with its real weights."""

import math
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from importlib.metadata import version
from time import perf_counter

import numpy as np
import torch

from worldengine.actions import Keys
from worldengine.arrays import Pixels
from worldengine.errors import OutOfMemory
from worldengine.family import Generator, StepInput, finish
from worldengine.geometry.cloud import Cloud
from worldengine.io.scene import open_scene
from worldengine.models.magicworld.specs import WanSpec
from worldengine.runtime.accelerator import Accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.progress import reporting
from worldengine.runtime.tuning import Candidates, Trial, Tuning, TuningReport, choose, remembered
from worldengine.samples import SAMPLES
from worldengine.settings import Settings

_TINY_VAE_SHARE = 0.1
"""Of the decoder's time that `tiny-vae` is taken to leave. It has 4% of the arithmetic."""


class Tunable(Generator):
    """What tuning needs of a generator."""

    spec: WanSpec
    accelerator: Accelerator
    shapes_in_steps: int
    """How many steps it takes to meet every shape that is compiled or captured, and to
    show in the frames what each has made."""

    def use(self, tuning: Tuning) -> None:
        self.accelerator.tuning = tuning

    def tune(self, candidates: Candidates, runtime: Runtime) -> None:
        """Use what is remembered for this card, these versions and this model, or find it now."""
        device = self.accelerator
        versions = torch.__version__, torch.backends.cudnn.version(), version("worldengine-server")
        setup = self.spec.loader, self.identity, device.small, runtime.options.parallel
        defaults = runtime.options.defaults_for(self.spec.name, self.spec.settings)
        facts = device.device_name(), versions, setup, candidates, defaults
        measure = partial(self._measure, candidates, Settings(**defaults), runtime)
        self.tuning = remembered(runtime.options.cache, facts, measure)
        self.use(self.tuning.choices)

    def _measure(
        self, candidates: Candidates, usual: Settings, runtime: Runtime
    ) -> tuple[TuningReport, bool]:
        """Also whether the result is the card's own, and owes nothing to the machine's state."""
        failed, had_room = self.accelerator.failed, True
        brief = usual.model_copy(update={"steps": 2})

        def run(tuning: Tuning) -> Trial:
            nonlocal had_room
            self.use(tuning)
            try:
                frames, timings = self._roll_out(brief, self.shapes_in_steps)
            except OutOfMemory:
                had_room = False
                raise
            failure = next((failed[choice] for choice in tuning if choice in failed), None)
            return Trial(np.concatenate(frames), sum(step["all"] for step in timings), failure)

        what, period = f"Tuning {self.spec.name} for this card", len(self.spec.step_frames)
        with reporting(runtime.progress, what, sum(map(len, candidates.values())) + 1) as advance:
            choices, rejected = choose(candidates, run, advance)
            self.use(choices)
            run(choices)  # on this thread, cuDNN has yet to plan
            _, (_, *timings) = self._roll_out(usual, 1 + period)  # the first has no history
            advance()
        seconds = {
            stage: sum(step[stage] for step in timings) for stage in ("all", "denoise", "decode")
        }
        report = TuningReport(
            model=self.spec.name,
            device=self.accelerator.device_name(),
            choices=self.accelerator.tuning_in_effect,
            rejected=rejected,
            fps=sum(self.spec.step_frames) / seconds["all"],
            advice=advice(self.spec, seconds, "tiny-vae" in self.accelerator.turbo, usual.steps),
        )
        return report, had_room and ("compilation", "default") not in failed

    def _roll_out(
        self, settings: Settings, steps: int
    ) -> tuple[list[Pixels], list[dict[str, float]]]:
        """Each step starts from the same photo, so that rounding does not build up through it."""
        spec, street, frames, timings = self.spec, SAMPLES["street"], [], []
        scene = open_scene(street.image, (spec.width, spec.height), street.depth)
        assert scene.depth is not None
        view = scene.image, scene.depth, Cloud.of_photo(scene.image, scene.depth, scene.camera)
        poses = np.eye(4)[None]
        with closing(self.start(scene.image, scene.camera, settings)) as rollout:
            for number in range(1, steps + 1):
                path = Keys(keys="wd").path(poses[-1], spec.frames_in(number), spec)
                poses, started = np.concatenate([poses[-1:], path]), perf_counter()
                output = finish(rollout.step(StepInput(number, "", poses, *view)))
                output.accept()
                self.accelerator.wait()
                frames.append(output.frames)
                timings.append(output.timings | {"all": perf_counter() - started})
        return frames, timings


def advice(
    spec: WanSpec, seconds: Mapping[str, float], has_tiny_vae: bool, steps: int | None = None
) -> str | None:
    """The mildest settings under which these measured stages would keep up with playback."""
    late_s = seconds["all"] - sum(spec.step_frames) / spec.fps
    if late_s <= 0:
        return None
    changes = []
    if not has_tiny_vae:
        changes.append("--turbo tiny-vae")
        late_s -= seconds["decode"] * (1 - _TINY_VAE_SHARE)
    usual = steps or spec.config.iterations
    iterations = min(usual, math.floor(usual * (1 - late_s / seconds["denoise"])))
    if iterations < usual / 2:
        return "No setting that keeps half the iterations reaches real time here; see --parallel."
    if iterations < usual:
        changes.append(f"the setting steps={iterations}")
    return f"Real time is estimated to need {' and '.join(changes)}."
