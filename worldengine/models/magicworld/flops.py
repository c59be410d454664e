"""The arithmetic that a model needs, counted."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from worldengine.models.magicworld.diffusion import DiffusionGenerator
from worldengine.models.magicworld.retrieval import RETRIEVED
from worldengine.models.wan.dit import DiTConfig
from worldengine.models.wan.vae import WanVAE
from worldengine.models.wan.vae_layers import CodecState
from worldengine.settings import Settings

_PICTURE_TOKENS = 257


def pass_flops(config: DiTConfig, queries: int, keys: int) -> int:
    """The blocks' matrix products and attention, in one pass with a short prompt."""
    attended = keys + config.short_text_len + _PICTURE_TOKENS
    per_token = 4 * config.dim * (3 * config.dim + config.ffn_dim + attended)
    return config.num_layers * queries * per_token


def flops_per_frame(model: DiffusionGenerator, settings: Settings) -> float:
    """Denoising and decoding under these settings, averaged over a long walk."""
    dit, spec, config = model.dit.config, model.spec, model.spec.config
    iterations = settings.steps or config.iterations
    tokens = (config.block_frames + RETRIEVED * spec.geometry) * model.grid[0] * model.grid[1]
    passes = [pass_flops(dit, tokens, min(b + 1, 3) * tokens) for b in range(config.blocks)]
    guidance = getattr(config, "guidance", 0) if settings.guidance is None else settings.guidance
    branches = 2 if "guidance" in spec.settings and guidance > 1 else 1
    denoising = branches * iterations * sum(passes) + sum(passes[:-1])  # with the refresh passes
    return denoising / sum(spec.step_frames) + decode_flops(model) / config.frame_stride


def decode_flops(model: DiffusionGenerator) -> int:
    """For one latent frame past the opening one."""
    with torch.device("meta"):
        vae, stream = WanVAE(model.encoders.vae.model.config.base_dim).to("meta"), CodecState()
        latents = torch.empty(model.latent_shape(1))
    with torch.no_grad():
        vae.decode(latents, stream)
        with FlopCounterMode(display=False) as counter:
            vae.decode(latents, stream)
    return int(counter.get_total_flops())
