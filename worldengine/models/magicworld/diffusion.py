"""What the whole-chunk and the causal generator have in common: loading, seats and warm-up."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from worldengine.arrays import Pixels
from worldengine.camera import Camera
from worldengine.errors import (
    AtCapacity,
    CheckpointMismatch,
    InvalidInput,
    ModelUnavailable,
    StepFailed,
    UnreadableSnapshot,
)
from worldengine.family import ModelSpec, Rollout, StepInput, Work, finish
from worldengine.geometry.cloud import Cloud
from worldengine.models.magicworld.transformer import open_dit
from worldengine.models.wan.dit import DiT
from worldengine.models.wan.encoders import Encoders, open_encoders
from worldengine.models.wan.tuning import PRECISE, tune_dit
from worldengine.runtime.accelerator import Accelerator, open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.probe import reserved_bytes
from worldengine.runtime.progress import reporting
from worldengine.runtime.tensors import Checkpoint
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot

LATENT_PX = 8
MAX_WORLDS = 64


@dataclass(frozen=True)
class Networks:
    accelerator: Accelerator
    dit: DiT
    encoders: Encoders
    fingerprint: str


def open_networks(spec: ModelSpec, runtime: Runtime) -> Networks:
    open_accelerator(runtime)  # a wrong device is refused before anything is downloaded
    return place_networks(runtime, open_dit(spec, runtime), open_encoders(runtime, spec.folder))


def place_networks(runtime: Runtime, checkpoint: Checkpoint[DiT], encoders: Encoders) -> Networks:
    accelerator = open_accelerator(runtime)
    config = checkpoint.network.config
    if (config.text_dim, config.image_dim) != encoders.widths:
        raise CheckpointMismatch(
            f"{checkpoint.title} reads text and picture features of widths {config.text_dim} and "
            f"{config.image_dim}, which umT5 and CLIP do not give. Use the files released with it."
        )
    facts = f"{checkpoint.fingerprint()} {config} {encoders.fingerprint}"
    dit = checkpoint.place(accelerator.device, accelerator.dtype, runtime.progress, PRECISE)
    fingerprint = hashlib.sha256(facts.encode()).hexdigest()[:12]
    return Networks(accelerator, tune_dit(dit, accelerator), encoders, fingerprint)


class DiffusionGenerator:
    approximations = frozenset({"fp8", "tiny-vae"})
    """The turbo parts that act on this generator."""
    warm_up_steps: int
    """Enough to meet every shape."""
    world_bytes: int
    """The most that one world holds on the device while others work."""

    def __init__(self, spec: ModelSpec, networks: Networks):
        self.spec, self.accelerator = spec, networks.accelerator
        self.dit, self.encoders = networks.dit, networks.encoders
        self.patch_px = LATENT_PX * self.dit.config.patch
        self.grid = spec.height // self.patch_px, spec.width // self.patch_px
        turbo = sorted(self.accelerator.turbo & self.approximations)
        self.identity = " + ".join(
            [f"weights {networks.fingerprint} at {spec.width}×{spec.height}", *turbo]
        )
        self.rollouts: WeakSet[Rollout] = WeakSet()
        self.capacity = MAX_WORLDS

    @classmethod
    def load(
        cls,
        spec: ModelSpec,
        runtime: Runtime,
        source: Callable[[ModelSpec, Runtime], Networks] = open_networks,
    ) -> "DiffusionGenerator":
        try:
            generator = cls(spec, source(spec, runtime))
            generator.fit(runtime.large_models)
            generator.warm_up(runtime)
        except torch.OutOfMemoryError as error:
            raise _too_small(spec) from error
        except StepFailed as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise _too_small(spec) from error
            raise ModelUnavailable(f"{spec.name} gives NaN; check its weights.") from error
        return generator

    def start(self, photo: Pixels, camera: Camera, settings: Settings) -> Rollout:
        return self.restore({}, camera, settings)

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        spec = self.spec
        if (camera.width, camera.height) != (spec.width, spec.height):
            raise InvalidInput(f"{spec.name} needs a scene of {spec.width}×{spec.height} pixels.")
        if len(self.rollouts) >= self.capacity:
            raise AtCapacity(
                f"Memory holds {self.capacity} of {spec.name}'s worlds at once. Close one first."
            )
        try:
            rollout = self.rollout(snapshot, camera, settings)
        except (KeyError, TypeError, ValueError, SafetensorError) as error:
            raise UnreadableSnapshot(f"The snapshot is damaged: {error!r}.") from error
        self.rollouts.add(rollout)
        return rollout

    def rollout(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        raise NotImplementedError

    def fit(self, models: int) -> None:
        """Set the capacity from an equal share of the memory that so many models leave."""
        total = self.accelerator.device_bytes()
        spare = max(total - reserved_bytes(models), total / 5)
        self.capacity = int(np.clip(spare / models // self.world_bytes, 1, MAX_WORLDS))

    def text(self, prompt: str) -> Tensor:
        return self.encoders.prompt(prompt, self.dit.config.text_len)

    def latent_shape(self, frames: int) -> tuple[int, ...]:
        spec = self.spec
        return 1, self.dit.config.out_dim, frames, spec.height // LATENT_PX, spec.width // LATENT_PX

    def iterate(
        self, sampler: Iterator[Tensor], steps: int, timings: dict[str, float]
    ) -> Work[Tensor]:
        """Run a sampler to its end, pausing before each iteration."""
        for _ in range(steps):
            yield
            with self.accelerator.stage("denoise", timings):
                latents = next(sampler)
        return latents

    def warm_up(self, runtime: Runtime) -> None:
        """Compile and capture now, by standing still in a grey world, so that no user waits."""
        if not (self.accelerator.compiler or self.accelerator.capture):
            return
        spec = self.spec
        camera = Camera.centred(spec.width, spec.height)
        frame = np.full((spec.height, spec.width, 3), 127, np.uint8)
        depth = np.ones(frame.shape[:2], np.float32)
        cloud = Cloud.of_photo(frame, depth, camera)
        rollout = self.rollout({}, camera, Settings(steps=2))
        with reporting(runtime.progress, f"Compiling {spec.name}", self.warm_up_steps) as advance:
            for number in range(1, self.warm_up_steps + 1):
                poses = np.tile(np.eye(4), (spec.frames_in(number) + 1, 1, 1))
                finish(rollout.step(StepInput(number, "", poses, frame, depth, cloud))).accept()
                advance(1)


def _too_small(spec: ModelSpec) -> ModelUnavailable:
    return ModelUnavailable(
        f"{spec.name} does not fit in the GPU's free memory. It needs 20 GB: serve fewer models, "
        "or end other programs that use the GPU."
    )
