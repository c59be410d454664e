"""Full-size networks with seeded weights. They take as long as the real ones, and make noise."""

from pkgutil import resolve_name

import torch
from tokenizers import Tokenizer, models, processors

from worldengine.family import Generator, ModelSpec, resolve
from worldengine.models.magicworld.diffusion import Networks, place_networks
from worldengine.models.magicworld.specs import WanSpec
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


def load(spec: ModelSpec, runtime: Runtime) -> Generator:
    generator: Generator = resolve_name(resolve(spec.name).loader)(spec, runtime, networks)
    return generator


def networks(spec: WanSpec, runtime: Runtime) -> Networks:
    config = DiTConfig(in_dim=48, history_dim=16) if spec.geometry else DiTConfig()
    torch.manual_seed(0)
    # Prompts come from the cache while the clock runs, so umT5 only has to give the right width.
    umt5 = _checkpoint(TextEncoder(vocabulary=2, heads=1, ffn_dim=8, layers=1))
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0}, "</s>"))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 0)])
    with open_accelerator(runtime).seeding_device:
        dit, vae, clip = DiT(config), WanVAE(), PictureEncoder()
        tiny = _checkpoint(TinyVAE()) if "tiny-vae" in runtime.options.turbo else None
    prompts = Prompts(umt5, tokenizer, runtime)
    encoders = place_encoders(runtime, _checkpoint(vae), tiny, _checkpoint(clip), prompts)
    return place_networks(runtime, _checkpoint(dit), encoders)


def _checkpoint(network: Network) -> Checkpoint[Network]:
    return Checkpoint(f"seeded {type(network).__name__}", network.requires_grad_(False).eval())
