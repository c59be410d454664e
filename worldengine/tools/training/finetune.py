"""Fine-tuning a released layout: all of it, LoRA adapters, or plugged-in epipolar layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from worldengine.camera import Camera
from worldengine.models.egosim import plugin
from worldengine.models.magicworld.guide import guide_channels
from worldengine.models.magicworld.specs import RolloutConfig
from worldengine.models.magicworld.transformer import save_dit
from worldengine.models.wan.dit import DiT
from worldengine.models.wan.lora import save_lora
from worldengine.models.wan.rays import latent_poses, packed_rays
from worldengine.models.wan.sampling import chunk_sigmas
from worldengine.tools.training.loop import Task
from worldengine.tools.training.recipes import FineTuneRecipe

_ADAPTED = r"blocks\.\d+\.((self_attn|cross_attn)\.[qkvo]|ffn\.[02])"
_LEFT_OUT = 0.1
"""How often each of the start frame, the guide, the picture and the prompt is withheld."""


class FineTune(Task):
    def __init__(
        self,
        recipe: FineTuneRecipe,
        dit: DiT,
        samples: Sequence[Path],
        config: RolloutConfig,
        entry: dict[str, Any],
    ):
        """`entry` is the `worldengine` entry of the folder to write."""
        super().__init__()
        self.recipe, self.samples, self.entry = recipe, samples, entry
        self.sigmas, self.stride = chunk_sigmas(1000, config.shift)[:-1], config.frame_stride
        torch.manual_seed(recipe.seed)
        self.dit = dit.requires_grad_(recipe.full)
        if recipe.lora_rank:
            rank = recipe.lora_rank
            inject_adapter_in_model(
                LoraConfig(r=rank, lora_alpha=rank, target_modules=_ADAPTED), dit
            )
        if recipe.epipolar_width:
            if dit.plugin is None:
                entry["egosim"] = {"width": recipe.epipolar_width, "every": recipe.epipolar_every}
                dit.plugin = plugin.build(dit.config, **entry["egosim"])
            dit.plugin.requires_grad_()
        for block in dit.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]

    def forward(self, draw: int, random: torch.Generator) -> Tensor:
        losses = []
        # One at a time, since some samples have history and some have none.
        for number in range(draw * self.recipe.batch, (draw + 1) * self.recipe.batch):
            epoch, place = divmod(number, len(self.samples))
            path = self.samples[_order(len(self.samples), self.recipe.seed, epoch)[place]]
            losses.append(self._loss(load_file(path, str(random.device)), random))
        loss = torch.stack(losses).mean()
        if self.dit.config.history_dim:
            # FSDP needs every process to have a gradient for the same weights.
            for weight in self.dit.history_patch_embedding.parameters():
                loss = loss + 0 * weight.sum()
        return loss

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        merged, pairs = {}, {}
        for name, weight in weights.items():
            layer, adapted, kind = name.rpartition(".base_layer.")
            if adapted and kind == "weight":
                down, up = (weights[f"{layer}.lora_{side}.default.weight"] for side in "AB")
                weight, pairs[layer.removeprefix("dit.")] = weight + up @ down, (down, up)
            if ".lora_" not in name:
                merged[name.removeprefix("dit.").replace(".base_layer", "")] = weight
        config, egosim = self.dit.config, self.entry.get("egosim")
        with torch.device("meta"):
            plain = DiT(config, plugin.build(config, **egosim) if egosim else None)
        plain.load_state_dict(merged, assign=True)
        save_dit(plain, folder, self.entry)
        if pairs:
            save_lora(pairs, folder / "lora.safetensors")

    def _loss(self, sample: dict[str, Tensor], random: torch.Generator) -> Tensor:
        dit, device, clean_BCFHW = self.dit, random.device, sample["latents"].float()
        level, *chances = torch.rand(5, generator=random, device=device).tolist()
        start, cloud, picture, text = (chance > _LEFT_OUT for chance in chances)
        frames, height, width = clean_BCFHW.shape[2:]
        camera = Camera(*self.recipe.size, *sample["intrinsics"].tolist())
        poses = sample["poses"].cpu().numpy()
        grid = height // dit.config.patch, width // dit.config.patch
        given = dit.condition(
            # The VAE is causal, so the first latent frame is that of the first picture alone.
            guide_channels(
                clean_BCFHW[:, :, :1] * start,
                frames,
                sample["cloud"] * cloud if "cloud" in sample else None,
            ),
            packed_rays(camera, poses, self.stride, device),
            dit.read([sample["text" if text else "no_text"]], sample["picture"] * picture),
            sample.get("history"),
            geometry=dit.plugin
            and dit.plugin.prepare(camera, latent_poses(poses, self.stride), *grid),
        )
        sigma = self.sigmas[int(level * len(self.sigmas))]
        noise_BCFHW = torch.randn(clean_BCFHW.shape, generator=random, device=device)
        timestep = noise_BCFHW.new_full((1,), 1000 * sigma)
        velocity_BCFHW = dit(clean_BCFHW.lerp(noise_BCFHW, sigma), timestep, given)
        return F.mse_loss(velocity_BCFHW, noise_BCFHW - clean_BCFHW)


def with_geometry(dit: DiT) -> DiT:
    """A camera-control model with inputs for the guide and history, as MagicWorld began.

    The guide starts with no effect, and history starts embedded as a noisy frame is.
    """
    latent = dit.config.out_dim
    weights = dit.state_dict()
    weight = weights["patch_embedding.weight"]
    weights |= {
        "patch_embedding.weight": torch.cat([weight, torch.zeros_like(weight[:, :latent])], 1),
        "history_patch_embedding.weight": weight[:, :latent].clone(),
        "history_patch_embedding.bias": weights["patch_embedding.bias"].clone(),
    }
    with torch.device("meta"):
        widened = DiT(replace(dit.config, in_dim=3 * latent, history_dim=latent), dit.plugin)
    widened.load_state_dict(weights, assign=True)
    return widened


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return list(np.random.default_rng([seed, epoch]).permutation(count))
