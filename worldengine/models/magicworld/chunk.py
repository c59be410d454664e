"""Generation chunk by chunk: each step denoises all its frames together, from the last picture.

With geometry, the network also sees that picture's point cloud from every pose of the step, and
three latent frames retrieved from earlier steps.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from worldengine.arrays import Floats, Pixels, Pose
from worldengine.camera import Camera
from worldengine.family import Rollout, StepInput, StepOutput, Work
from worldengine.geometry.queries import overlap
from worldengine.models.magicworld import remembered
from worldengine.models.magicworld.diffusion import DiffusionGenerator, Networks
from worldengine.models.magicworld.guide import drawn_in_shares, guide_channels, point_cloud_video
from worldengine.models.magicworld.retrieval import History, LatentFrames
from worldengine.models.magicworld.specs import ChunkConfig, WanSpec
from worldengine.models.wan.dit import Conditioning
from worldengine.models.wan.pixels import to_frames, to_video
from worldengine.models.wan.prompts import NEGATIVE_PROMPT, WorldPrompts
from worldengine.models.wan.rays import latent_poses, packed_rays, relative
from worldengine.models.wan.sampling import (
    StepCache,
    Velocity,
    chunk_sigmas,
    draw_noise,
    sample_guided,
)
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot


class ChunkGenerator(DiffusionGenerator):
    approximations = DiffusionGenerator.approximations | {"step-cache"}
    shapes_in_steps = 2

    def __init__(self, spec: WanSpec, networks: Networks):
        super().__init__(spec, networks)
        assert isinstance(spec.config, ChunkConfig)
        self.config = spec.config
        # A world is on the device only during a step, which holds about this much between passes.
        self.world_bytes = 2500 * spec.width * spec.height

    def rollout(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> "ChunkRollout":
        return ChunkRollout(self, camera, settings, History.restore(snapshot))


class ChunkRollout(Rollout):
    def __init__(self, model: ChunkGenerator, camera: Camera, settings: Settings, history: History):
        self._model, self._camera, self._settings = model, camera, settings
        self._history = history
        self._prompts = WorldPrompts(model.text)
        self._guidance = model.config.guidance if settings.guidance is None else settings.guidance

    def step(self, request: StepInput) -> Work[StepOutput]:
        model, settings = self._model, self._settings
        timings: dict[str, float] = {}
        stage, config = partial(model.accelerator.stage, timings=timings), model.config
        iterations, stride = settings.steps or config.iterations, config.frame_stride
        with stage("guide"):
            start = model.encoders.start(request.frame)
            guide, guide_picture = self._guide(request, start)
        with stage("condition"):
            start_FCHW = _by_frame(start)
            retrieved = self._retrieve(request, start_FCHW[0])
            given = self._condition(request, guide, retrieved)
            shape = model.latent_shape(guide.shape[2])
            noise = next(draw_noise(shape, settings.seed, request.number, guide.device))
        velocity = self._velocity(given, iterations)
        sigmas = chunk_sigmas(iterations, settings.shift or config.shift)
        sampler = sample_guided(velocity, noise, sigmas, self._guidance)
        latents = yield from model.iterate(sampler, iterations, timings)
        yield
        with stage("decode"):
            frames = to_frames(model.encoders.codec.decode(latents))

        history = self._history
        if model.spec.geometry and settings.history != "none":
            first = LatentFrames.of(start_FCHW, request.poses[:1], request.frame[None])
            poses = latent_poses(request.poses, stride)
            chunk = LatentFrames.of(_by_frame(latents), poses, frames[::stride])
            history = history.plus(first, chunk, settings.history_policy)

        def accept() -> None:
            self._history = history

        shown = tuple(entry.thumbnails[0] for entry in retrieved)
        return StepOutput(frames[1:], accept, guide=guide_picture, history=shown, timings=timings)

    def snapshot(self) -> Snapshot:
        return self._history.snapshot()

    def close(self) -> None:
        self._prompts.close()
        self._model.rollouts.discard(self)

    def _velocity(self, given: Conditioning, iterations: int) -> Velocity:
        """On a small card the guidance branches run in turn, and so need half the memory."""
        model, prompts = self._model, len(given.contexts[0].text[0])
        if prompts > 1 and model.accelerator.small and model.communicator.size == 1:
            branches = [self._velocity(given.for_prompt(n), iterations) for n in range(prompts)]
            return lambda x, timestep: torch.cat([branch(x, timestep) for branch in branches])
        if "step-cache" in model.accelerator.turbo:
            return StepCache(model.dit, given, iterations)
        return partial(model.dit, given=given)

    def _guide(self, request: StepInput, start: Tensor) -> tuple[Tensor, Pixels | None]:
        """The guide channels, and the point-cloud video's last frame if there is one."""
        model, camera, poses = self._model, self._camera, request.poses
        frames = len(latent_poses(poses, model.config.frame_stride))
        if not model.spec.geometry:
            return guide_channels(start, frames), None
        if not self._settings.guide:
            return guide_channels(start, frames, start.new_zeros(model.latent_shape(frames))), None

        def draw(path: Pose) -> Tensor:
            if self._settings.memory:
                drawn = remembered.guide_frames(request.cloud, camera, path, request.frame)
                return torch.from_numpy(drawn).to(start.device)
            return point_cloud_video(request.frame, request.depth, camera, path, start.device)[0]

        video = drawn_in_shares(draw, poses, model.communicator)
        latents = model.encoders.codec.encode(to_video(video, start.device))
        return guide_channels(start, frames, latents), video[-1].cpu().numpy().copy()

    def _retrieve(self, request: StepInput, start_CHW: Floats) -> list[LatentFrames]:
        history, settings = self._history, self._settings
        if not history.entries:
            return []
        if settings.history == "random":
            chance = np.random.default_rng([settings.seed, request.number, 1])
            return history.best(chance.random(len(history.poses)))
        scores = history.similarity(start_CHW)
        if settings.memory:  # the view that the step ends on; similarity only breaks ties
            shared = overlap(request.cloud, self._camera, request.poses[-1], history.poses)
            scores = shared + 1e-3 * scores
        return history.best(scores)

    def _condition(
        self, request: StepInput, guide: Tensor, retrieved: list[LatentFrames]
    ) -> Conditioning:
        model, camera, device = self._model, self._camera, guide.device
        dit, poses = model.dit, relative(request.poses, request.poses[0])
        stride = model.config.frame_stride
        prompts = [request.prompt, NEGATIVE_PROMPT] if self._guidance > 1 else [request.prompt]
        history = None
        if retrieved:
            latents_FCHW = np.concatenate([entry.latents_FCHW for entry in retrieved])
            history = torch.from_numpy(latents_FCHW).to(device).transpose(0, 1)[None]

        # Always a tensor, so that the setting needs no compilation of its own.
        patches = model.grid[0] * model.grid[1]
        weight_L = torch.ones((guide.shape[2] + len(retrieved)) * patches)
        if self._settings.text_on_unseen:
            at = latent_poses(request.poses, stride)
            unseen_L = remembered.unseen_share(request.cloud, camera, at, model.patch_px)
            weight_L = F.pad(torch.from_numpy(unseen_L), (0, len(retrieved) * patches))
        return dit.condition(
            guide,
            packed_rays(camera, poses, stride, device),
            dit.read(
                [*map(self._prompts.features, prompts)], model.encoders.picture(request.frame)
            ),
            history,
            text_weight_BL1=weight_L.to(device).view(1, -1, 1),
            geometry=dit.plugin
            and dit.plugin.prepare(camera, latent_poses(poses, stride), *model.grid),
        )


def _by_frame(latents_BCFHW: Tensor) -> Floats:
    latents_FCHW: Floats = latents_BCFHW[0].transpose(0, 1).contiguous().cpu().numpy()
    return latents_FCHW
