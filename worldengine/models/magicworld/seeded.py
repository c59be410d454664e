"""Full-size networks with seeded weights. They take as long as the real ones, and make noise."""

from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

import torch
from tokenizers import Tokenizer, models, processors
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
from worldengine.family import MODELS, Generator, ModelSpec
from worldengine.geometry.depth.base import DepthSource, Estimate
from worldengine.geometry.depth.networks import DepthAnything, DepthPro
from worldengine.geometry.depth.sources import NETWORKS
from worldengine.io.scene import Scene
from worldengine.models.magicworld.diffusion import Networks, place_networks
from worldengine.models.wan.clip import PictureEncoder
from worldengine.models.wan.dit import DiT, DiTConfig
from worldengine.models.wan.encoders import place_encoders
from worldengine.models.wan.prompts import Prompts
from worldengine.models.wan.tiny_vae import TinyVAE
from worldengine.models.wan.umt5 import TextEncoder
from worldengine.models.wan.vae import WanVAE
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.tensors import Checkpoint, Network


def seeded_engine(like: Engine, scene: Scene) -> Engine:
    """`like` again, with nothing to download."""
    spec, options = like.spec(), like.runtime.options
    depth = options.depth_model or spec.depth_model or DepthAnything.name
    spec = replace(spec, loader=f"{__name__}:load")
    engine = Engine(spec, **options.model_copy(update={"depth_model": depth}).model_dump())
    if depth in NETWORKS:
        assert scene.depth is not None
        stand_in = SeededDepth(depth, scene.depth, engine.runtime)
        engine.runtime.shared(("depth", depth), lambda: stand_in)
    return engine


def load(spec: ModelSpec, runtime: Runtime) -> Generator:
    generator: Generator = resolve_name(MODELS[spec.name].loader)(spec, runtime, networks)
    return generator


def networks(spec: ModelSpec, runtime: Runtime) -> Networks:
    config = DiTConfig(in_dim=48, history_dim=16) if spec.geometry else DiTConfig()
    torch.manual_seed(0)
    # Prompts come from the cache while the clock runs, so umT5 only has to give the right width.
    umt5 = _checkpoint(TextEncoder(vocabulary=2, heads=1, ffn_dim=8, layers=1))
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0}, "</s>"))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 0)])
    with open_accelerator(runtime).device:
        dit, vae, clip = DiT(config), WanVAE(), PictureEncoder()
        tiny = _checkpoint(TinyVAE()) if "tiny-vae" in runtime.options.turbo else None
    prompts = Prompts(umt5, tokenizer, runtime)
    encoders = place_encoders(runtime, _checkpoint(vae), tiny, _checkpoint(clip), prompts)
    return place_networks(runtime, _checkpoint(dit), encoders)


def _checkpoint(network: Network) -> Checkpoint[Network]:
    return Checkpoint(f"seeded {type(network).__name__}", network.requires_grad_(False).eval())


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
        with accelerator.device:
            model = AutoModelForDepthEstimation.from_config(config).eval()
        self._network: DepthSource = kind(
            model.half() if accelerator.device.type == "cuda" else model, accelerator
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
