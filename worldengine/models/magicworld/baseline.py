"""The same networks, run the plain way: the yardstick for speed, and a second opinion on results.

Eager, with torch's own choice of attention. Every pass computes the camera features and the
contexts again; the guidance branches run one after the other; the cache is joined and rotated
on every pass; and diffusers' VAE decodes the whole clip at the end. It does no depth or memory.
"""

from functools import partial

import torch
from torch import Tensor

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.models.magicworld import causal, chunk
from worldengine.models.magicworld.diffusion import DiffusionGenerator
from worldengine.models.magicworld.guide import guide_channels, point_cloud_video
from worldengine.models.magicworld.retrieval import RETRIEVED
from worldengine.models.wan.layers import attend, rotary, rotate
from worldengine.models.wan.pixels import to_frames, to_video
from worldengine.models.wan.prompts import NEGATIVE_PROMPT
from worldengine.models.wan.rays import packed_rays
from worldengine.models.wan.sampling import (
    causal_sigmas,
    chunk_sigmas,
    draw_noise,
    sample_distilled,
    sample_guided,
)
from worldengine.settings import Settings


class Baseline:
    """Takes over an eager generator's networks."""

    def __init__(self, model: DiffusionGenerator, settings: Settings, history: bool = True):
        """With `history`, a model that takes some is given some, as in any step but the first."""
        self._model, self._settings, self._history = model, settings, history
        self._vae, self._device = model.encoders.vae, model.accelerator.device
        for weight in self._vae.parameters():
            weight.data = weight.data.contiguous()

    @torch.no_grad()
    def run(self, image: Pixels, depth: Depth, camera: Camera, poses: Pose) -> Pixels:
        """The new frames along a path from the identity: one chunk, or the blocks of one anchor."""
        model, vae = self._model, self._vae
        rays = packed_rays(camera, poses, model.spec.config.frame_stride, self._device)
        cloud = None
        if model.spec.geometry:
            cloud = self._encode(point_cloud_video(image, depth, camera, poses, self._device)[0])
        sample = self._blocks if isinstance(model, causal.CausalGenerator) else self._chunk
        guide = guide_channels(self._encode(image[None]), rays.shape[2], cloud)
        latents = sample(guide, rays, model.encoders.picture(image)) * vae.deviation + vae.mean
        return to_frames(vae.model.decode(latents.to(vae.model.dtype)).sample)[1:]

    def _encode(self, frames: Pixels | Tensor) -> Tensor:
        vae = self._vae
        video = to_video(frames, self._device).to(vae.model.dtype).contiguous()
        latents: Tensor = (vae.model.encode(video).latent_dist.mean - vae.mean) / vae.deviation
        return latents

    def _chunk(self, guide: Tensor, rays: Tensor, picture: Tensor) -> Tensor:
        model, dit, settings = self._model, self._model.dit, self._settings
        assert isinstance(model, chunk.ChunkGenerator)
        texts = model.text(""), model.text(NEGATIVE_PROMPT)
        history = None
        if self._history and model.spec.geometry:
            history = guide[:, -dit.config.history_dim :, :RETRIEVED]

        def velocity(x: Tensor, timestep: Tensor) -> Tensor:
            branches = (dit.condition(guide, rays, dit.read([t], picture), history) for t in texts)
            return torch.cat([dit(x, timestep, given) for given in branches])

        noise = next(draw_noise(model.latent_shape(guide.shape[2]), settings.seed, 1, self._device))
        sigmas = chunk_sigmas(settings.steps or model.config.iterations, model.config.shift)
        return list(sample_guided(velocity, noise, sigmas, model.config.guidance))[-1]

    def _blocks(self, guide: Tensor, rays: Tensor, picture: Tensor) -> Tensor:
        model, dit, settings = self._model, self._model.dit, self._settings
        assert isinstance(model, causal.CausalGenerator)
        config, frames, decay = model.config, model.config.block_frames, model.config.sink_decay
        text, layers = model.text(causal.DEFAULT_PROMPT), range(len(dit.blocks))
        kept: list[list[Tensor]] = [[] for _ in layers]
        current: dict[int, Tensor] = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            current[layer] = torch.stack([key, value])
            keys, values = torch.cat([*kept[layer], current[layer]], 2)
            times = torch.arange(frames * (len(kept[layer]) + 1), device=self._device)
            angles = rotary(times, *model.grid, key.shape[-1])
            query = rotate(query, angles[-key.shape[1] :]).type_as(value)
            return attend(query, rotate(keys, angles).type_as(value), values)

        def velocity(guide: Tensor, rays: Tensor, x: Tensor, timestep: Tensor) -> Tensor:
            given = dit.condition(guide, rays, dit.read([text], picture))
            unturned = given._replace(rotary=given.rotary[:1])  # the first token's angles are 0
            result: Tensor = dit(x, timestep, unturned, [partial(attention, i) for i in layers])
            return result

        blocks, sigmas = [], causal_sigmas(settings.steps or config.iterations, config.shift)
        pieces = zip(guide.split(frames, 2), rays.split(frames, 2), strict=True)
        for number, piece in enumerate(pieces, 1):
            noises = draw_noise(model.latent_shape(frames), settings.seed, number, self._device)
            blocks.append(list(sample_distilled(partial(velocity, *piece), noises, sigmas))[-1])
            velocity(*piece, blocks[-1], blocks[-1].new_zeros(1))
            for layer, past in enumerate(kept):
                if len(past) == 2:
                    past[0] = decay * past[0] + (1 - decay) * past.pop()
                past.append(current[layer])
        return torch.cat(blocks, 2)
