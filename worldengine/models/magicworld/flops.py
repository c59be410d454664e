"""The arithmetic that a model needs, counted, and the rate at which the device can do any."""

from time import perf_counter

import torch
from torch.utils.flop_counter import FlopCounterMode

from worldengine.models.magicworld import causal, chunk
from worldengine.models.magicworld.diffusion import DiffusionGenerator
from worldengine.models.magicworld.retrieval import RETRIEVED
from worldengine.models.wan.dit import DiTConfig
from worldengine.models.wan.kv_cache import BLOCK_FRAMES
from worldengine.models.wan.rays import FRAMES_PER_LATENT
from worldengine.models.wan.vae import CodecState, WanVAE
from worldengine.runtime.accelerator import Accelerator

_PICTURE_TOKENS = 257


def pass_flops(config: DiTConfig, queries: int, keys: int) -> int:
    """The blocks' matrix products and attention, in one pass."""
    attended = keys + config.text_len + _PICTURE_TOKENS
    per_token = 4 * config.dim * (3 * config.dim + config.ffn_dim + attended)
    return config.num_layers * queries * per_token


def flops_per_frame(model: DiffusionGenerator, steps: int | None) -> float:
    """Denoising and decoding under default settings, averaged over a long walk."""
    config, spec, patches = model.dit.config, model.spec, model.grid[0] * model.grid[1]
    frames = sum(spec.step_frames)
    if isinstance(model, causal.CausalGenerator):
        tokens, last = BLOCK_FRAMES * patches, len(spec.step_frames) - 1
        passes = [pass_flops(config, tokens, min(b + 1, 3) * tokens) for b in range(last + 1)]
        denoising = (steps or causal.STEPS) * sum(passes) + sum(passes[:last])
    else:
        tokens = (frames // FRAMES_PER_LATENT + 1 + RETRIEVED * spec.geometry) * patches
        denoising = 2 * (steps or chunk.STEPS) * pass_flops(config, tokens, tokens)
    return denoising / frames + decode_flops(model) / FRAMES_PER_LATENT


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


def matrix_rate(accelerator: Accelerator) -> float:
    """FLOP/s of large matrix products, in the networks' precision."""
    side, repeats = (8192, 100) if accelerator.device.type == "cuda" else (512, 20)
    matrix = torch.randn(side, side, device=accelerator.device, dtype=accelerator.dtype)
    torch.mm(matrix, matrix)
    accelerator.wait()
    started = perf_counter()
    for _ in range(repeats):
        torch.mm(matrix, matrix)
    accelerator.wait()
    return 2 * side**3 * repeats / (perf_counter() - started)
