"""Generation block by block: a few latent frames a step, attending to a cache of earlier ones.

After as many blocks as it was trained on, the rollout starts afresh from its last picture, the
anchor. A world's state is only the blocks since then; the caches follow from those, and are
rebuilt whenever they are missing: after a restore, a failed step or an abandoned one.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from worldengine.arrays import Floats, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import StepFailed
from worldengine.family import Rollout, StepInput, StepOutput, Work
from worldengine.models.magicworld import remembered
from worldengine.models.magicworld.diffusion import DiffusionGenerator, Networks
from worldengine.models.magicworld.guide import guide_channels
from worldengine.models.magicworld.specs import CausalConfig, WanSpec
from worldengine.models.wan.block import Context
from worldengine.models.wan.kv_cache import BlockInput, KVCache
from worldengine.models.wan.pixels import to_frames
from worldengine.models.wan.prompts import WorldPrompts, cleaned
from worldengine.models.wan.rays import latent_poses, packed_rays, relative
from worldengine.models.wan.sampling import causal_sigmas, draw_noise, sample_distilled
from worldengine.models.wan.vae_layers import CodecState
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot, pack, unpack

DEFAULT_PROMPT = "A high-quality cinematic video."


@dataclass(frozen=True)
class LatentBlock:
    """What one step was told, and what it made."""

    prompt: str
    poses: Pose
    """One for each frame decoded; an anchor's own comes first."""
    text_weight_L: Floats
    latents_BCFHW: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    def to_bytes(self) -> bytes:
        prompt = np.frombuffer(self.prompt.encode(), np.uint8)
        return pack(**vars(self) | {"prompt": prompt})

    @classmethod
    def from_bytes(cls, part: bytes) -> Self:
        arrays = unpack(part)
        return cls(arrays.pop("prompt").tobytes().decode(), **arrays)


@dataclass
class Caches:
    """What a world holds on the device. A step uses it up."""

    anchor: Pixels
    origin: Pose
    picture: Tensor
    prompt: str | None = None
    contexts: tuple[Context, ...] = ()
    past: Tensor | None = None
    stream: CodecState = field(default_factory=CodecState)


class CausalGenerator(DiffusionGenerator):
    shapes_in_steps = 4  # the window first slides after the third
    uses_graphs = True

    def __init__(self, spec: WanSpec, networks: Networks):
        super().__init__(spec, networks)
        assert isinstance(spec.config, CausalConfig)
        self.config, block = spec.config, (spec.config.block_frames, *self.grid)
        self.kv_cache = KVCache(self.dit, self.accelerator, block, spec.config.sink_decay)
        self.encoders.prompt.stock.add(DEFAULT_PROMPT)
        config = self.dit.config
        read = config.text_len + self.encoders.clip.model.embeddings.num_positions
        values = 2 * config.num_layers * read * config.dim  # the contexts
        values += self.encoders.codec.state_per_pixel * spec.width * spec.height
        self.world_bytes = self.kv_cache.past_bytes + values * self.accelerator.dtype.itemsize

    def rollout(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> "CausalRollout":
        return CausalRollout(self, camera, settings, snapshot)


class CausalRollout(Rollout):
    def __init__(
        self, model: CausalGenerator, camera: Camera, settings: Settings, parts: Mapping[str, bytes]
    ):
        self._model, self._camera, self._settings = model, camera, settings
        self._anchor = unpack(parts["anchor"])["picture"] if parts else None
        self._blocks = [
            LatentBlock.from_bytes(parts[str(index)]) for index in range(len(parts) - 1)
        ]
        self._caches: Caches | None = None
        self._prompts = WorldPrompts(model.text)

    def step(self, request: StepInput) -> Work[StepOutput]:
        model, settings, device = self._model, self._settings, self._model.accelerator.device
        timings: dict[str, float] = {}
        stage, config = partial(model.accelerator.stage, timings=timings), model.config
        iterations = settings.steps or config.iterations
        earlier, caches, self._caches = self._blocks, self._caches, None
        if earlier and caches is None:
            caches = yield from self._rebuild(timings)
        with stage("condition"):
            caches = caches or self._open(self._anchor_for(request), request.poses[0])
            block = self._plan(request, request.poses[1:] if earlier else request.poses)
            block_input = self._block_input(caches, block)
        adjust = None
        if settings.memory:
            with stage("guide"):
                path = request.cloud, self._camera, request.poses
                adjust = remembered.Pull(*path, config, model.encoders.codec, device)
        shape = model.latent_shape(config.block_frames)
        noises = draw_noise(shape, settings.seed, request.number, device)
        velocity = partial(model.kv_cache.velocity, block_input)
        sampler = sample_distilled(
            velocity, noises, causal_sigmas(iterations, settings.shift or config.shift), adjust
        )
        latents = yield from model.iterate(sampler, iterations, timings)
        with stage("decode"):
            frames = to_frames(model.encoders.codec.decode(latents, caches.stream))
            blocks = [*earlier, replace(block, latents_BCFHW=latents.cpu().numpy())]

        def accept() -> None:
            if len(blocks) == config.blocks:
                self._anchor, self._blocks = None, []
                return
            self._anchor, self._blocks = caches.anchor, blocks
            # The refresh pass is only queued here. If memory fails it, the next step rebuilds.
            with suppress(StepFailed), model.accelerator.working():
                caches.past = model.kv_cache.remember(block_input, latents)
                self._caches = caches

        return StepOutput(frames if earlier else frames[1:], accept, timings=timings)

    def snapshot(self) -> Snapshot:
        if self._anchor is None:
            return {}
        blocks = {str(index): block.to_bytes() for index, block in enumerate(self._blocks)}
        return {"anchor": pack(picture=self._anchor), **blocks}

    def close(self) -> None:
        self._caches = None
        self._prompts.close()
        self._model.rollouts.discard(self)

    def _anchor_for(self, request: StepInput) -> Pixels:
        if not self._settings.memory:
            return request.frame
        where = request.cloud, self._camera, request.poses[0]
        return remembered.pulled_picture(*where, request.frame)

    def _open(self, anchor: Pixels, origin: Pose) -> Caches:
        return Caches(anchor, origin, self._model.encoders.picture(anchor))

    def _plan(self, request: StepInput, poses: Pose) -> LatentBlock:
        model, config = self._model, self._model.config
        weight_L: Floats = np.ones(config.block_frames * model.grid[0] * model.grid[1], np.float32)
        if self._settings.text_on_unseen:
            where = request.cloud, self._camera, latent_poses(poses, config.frame_stride)
            weight_L = remembered.unseen_share(*where, model.patch_px)
        prompt = cleaned(request.prompt) or DEFAULT_PROMPT
        return LatentBlock(prompt, poses.copy(), weight_L)

    def _block_input(self, caches: Caches, block: LatentBlock) -> BlockInput:
        model, device = self._model, self._model.accelerator.device
        frames, stride = model.config.block_frames, model.config.frame_stride
        if caches.prompt != block.prompt:
            caches.contexts = model.dit.read([self._prompts.features(block.prompt)], caches.picture)
            caches.prompt = block.prompt
        if caches.past is None:
            guide = guide_channels(model.encoders.start(caches.anchor), frames)
        else:
            guide = torch.zeros(model.latent_shape(frames), device=device)
        given = model.dit.condition(
            guide,
            packed_rays(self._camera, relative(block.poses, caches.origin), stride, device),
            caches.contexts,
            first_time=model.kv_cache.first_time(caches.past),
            text_weight_BL1=torch.tensor(block.text_weight_L).to(device).view(1, -1, 1),
        )
        return BlockInput(caches.past, given)

    def _rebuild(self, timings: dict[str, float]) -> Work[Caches]:
        """Show the blocks since the anchor to the network and the decoder again."""
        assert self._anchor is not None
        model = self._model
        with model.accelerator.stage("rebuild", timings):
            caches = self._open(self._anchor, self._blocks[0].poses[0])
        for block in self._blocks:
            with model.accelerator.stage("rebuild", timings):
                latents = torch.tensor(block.latents_BCFHW).to(model.accelerator.device)
                model.encoders.codec.decode(latents, caches.stream)
                caches.past = model.kv_cache.remember(self._block_input(caches, block), latents)
            yield
        return caches
