"""An example model family: the photo in 3D, in a fog that thickens with every step.

pip install examples/fog
worldengine serve --model fog
"""

from dataclasses import dataclass

import numpy as np

from worldengine.camera import Camera
from worldengine.family import Family, Generator, ModelSpec, Rollout, StepInput, StepOutput, Work
from worldengine.runtime.context import Runtime
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot

FOG_COLOUR = np.array([205, 210, 215], np.float32)
FAR_M = np.float32(1000)

FOG = ModelSpec(
    name="fog",
    summary="Your photo in 3D. Fog hides what it does not show.",
    loader="worldengine_fog:load",
    step_frames=(4,),
    gives_depth=True,
)
FAMILY = Family((FOG,))


def load(spec: ModelSpec, runtime: Runtime) -> Generator:
    """A model with weights would fetch them here, with `worldengine.runtime.hub.fetch`."""
    return FogGenerator()


class FogGenerator(Generator):
    identity = "fog-1"  # stored worlds resume only on the same, so change it with the pictures

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        return FogRollout(camera, float(snapshot.get("visibility", 60)))


@dataclass
class FogRollout(Rollout):
    camera: Camera
    visibility_m: float

    def step(self, request: StepInput) -> Work[StepOutput]:
        frames = []
        for pose in request.poses[1:]:
            yield  # lets the worker serve other worlds
            view = request.cloud.render(pose, self.camera)
            depth = np.where(view.seen, view.depth, FAR_M)
            clear = np.exp(-depth / self.visibility_m)[..., None]
            frames.append((FOG_COLOUR + clear * (view.colour - FOG_COLOUR)).astype(np.uint8))
        # Nothing changes until `accept` is called, so a step that fails leaves the world as it was.
        return StepOutput(np.stack(frames), self.thicken, depth, request.cloud)

    def thicken(self) -> None:
        self.visibility_m = max(0.99 * self.visibility_m, 15)

    def snapshot(self) -> Snapshot:
        return {"visibility": repr(self.visibility_m).encode()}
