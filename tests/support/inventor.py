"""A generator that shows what the cloud has seen, and invents the rest anew at every step."""

from dataclasses import replace

import numpy as np
from PIL import Image

from worldengine.family import Generator, Rollout, StepOutput
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.patch import Patch
from worldengine.models.preview.specs import PREVIEW

INVENTOR = replace(PREVIEW, name="inventor", loader=f"{__name__}:load")


class InventorGenerator(Generator):
    identity = "inventor"

    def restore(self, snapshot, camera, settings):
        return Inventor(camera, settings)


class Inventor(Rollout):
    def __init__(self, camera, settings):
        self.camera, self.settings = camera, settings

    def step(self, request):
        yield
        camera, cloud = self.camera, request.cloud
        if not self.settings.memory:
            cloud = Cloud((Patch.cut(request.frame, request.depth, request.poses[0], camera),))
        random = np.random.default_rng([self.settings.seed, request.number])
        blobs = Image.fromarray(random.integers(256, size=(9, 16, 3), dtype=np.uint8))
        invented = np.asarray(blobs.resize((camera.width, camera.height), Image.Resampling.BICUBIC))
        renders = cloud.renders(request.poses[1:], camera)
        frames = np.stack([render.over(invented) for render in renders])
        depth = np.where(renders[-1].seen, renders[-1].depth, np.float32(random.uniform(10, 14)))
        return StepOutput(frames, depth=depth)


def load(spec, runtime):
    return InventorGenerator()
