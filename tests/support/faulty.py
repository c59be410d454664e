"""Generators that re-project the photo, each with one fault that evaluation must catch."""

from dataclasses import dataclass, replace

import numpy as np

from worldengine.camera import Camera, invert
from worldengine.errors import StepFailed
from worldengine.family import Generator, Rollout, StepOutput
from worldengine.models.preview.specs import PREVIEW

steps_taken = []


def faulty(fault):
    return replace(PREVIEW, name=fault, loader=f"{__name__}:load", step_frames=(20, 12))


@dataclass
class Faulty(Generator, Rollout):
    fault: str
    coarse: bool
    camera: Camera | None = None
    identity = "faulty"

    def restore(self, snapshot, camera, settings):
        return replace(self, camera=camera)

    def step(self, request):
        yield
        steps_taken.append(request)
        if self.fault == "failing":
            raise StepFailed("The step yielded NaN.")
        poses = request.poses[1:]
        if self.fault == "backwards":
            poses = invert(poses)
        if self.fault == "frozen":
            poses = [np.eye(4)] * len(poses)
        frames = np.array([request.cloud.render(pose, self.camera).on_grey() for pose in poses])
        tint = {"ramp": (2 * request.number, 0, 0), "pulsing": request.number % 2 * 60}
        frames = np.clip(frames + np.array(tint.get(self.fault, 0)), 0, 255).astype(np.uint8)
        frames = frames & 0xF0 if self.coarse else frames
        return StepOutput(frames, depth=request.depth, cloud=request.cloud)


def load(spec, runtime):
    return Faulty(spec.name, coarse="fp8" in runtime.options.turbo)
