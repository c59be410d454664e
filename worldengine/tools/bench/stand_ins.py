"""An engine with nothing to download: networks with seeded weights take the real ones' time."""

from contextlib import suppress

import torch
from transformers import (
    AutoModelForDepthEstimation,
    DepthAnythingConfig,
    DepthProConfig,
    PreTrainedConfig,
)

from worldengine.arrays import Depth, Pixels
from worldengine.camera import Camera
from worldengine.engine import Engine
from worldengine.errors import StepFailed
from worldengine.geometry.depth.base import DepthSource, Estimate
from worldengine.geometry.depth.networks import DepthAnything, DepthPro
from worldengine.geometry.depth.sources import NETWORKS
from worldengine.io.scene import Scene
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import Runtime


def seeded_engine(like: Engine, scene: Scene) -> Engine:
    spec, options = like.spec(), like.runtime.options
    assert scene.depth is not None
    depth = options.depth_model or spec.depth_model or DepthAnything.name
    options = options.model_copy(update={"depth_model": depth})
    engine = Engine(spec.seeded(), **dict(options))
    if depth in NETWORKS:
        stand_in = SeededDepth(depth, scene.depth, engine.runtime)
        engine.runtime.shared(("depth", depth), lambda: stand_in)
    return engine


class SeededDepth:
    """Spends a depth network's time, then gives a real scene's depth for the cloud to work on."""

    def __init__(self, name: str, depth: Depth, runtime: Runtime):
        accelerator = open_accelerator(runtime)
        self.name, self._depth = f"{name} (seeded)", depth
        config, kind = (
            (_depth_pro(), DepthPro)
            if name == DepthPro.name
            else (DepthAnythingConfig(), DepthAnything)
        )
        with accelerator.seeding_device:
            model = AutoModelForDepthEstimation.from_config(config).eval()
        self._network: DepthSource = kind(
            model.half() if accelerator.dtype != torch.float32 else model, accelerator
        )

    def estimate(self, image: Pixels, camera: Camera) -> Estimate:
        with suppress(StepFailed):
            self._network.estimate(image, camera)
        return Estimate(self._depth)


def _depth_pro() -> PreTrainedConfig:
    large = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    tower = large | {"model_type": "dinov2", "image_size": 384, "patch_size": 16}
    return DepthProConfig(
        image_model_config=dict(tower),
        patch_model_config=dict(tower),
        fov_model_config=dict(tower),
        use_fov_model=True,
    )
