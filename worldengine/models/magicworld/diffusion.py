"""What the whole-chunk and the causal generator have in common: loading, and room for worlds."""

import hashlib
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Self
from weakref import WeakSet

from safetensors import SafetensorError
from torch import Tensor

from worldengine.camera import Camera
from worldengine.errors import (
    AtCapacity,
    CheckpointMismatch,
    InvalidInput,
    UnreadableSnapshot,
)
from worldengine.family import Generator, Rollout, Work
from worldengine.models.magicworld.lockstep import Lockstep
from worldengine.models.magicworld.specs import WanSpec
from worldengine.models.magicworld.transformer import open_dit
from worldengine.models.magicworld.trials import Tunable
from worldengine.models.wan.dit import DiT
from worldengine.models.wan.encoders import Encoders, open_encoders
from worldengine.models.wan.lora import merge, open_lora
from worldengine.models.wan.split import SplitDiT, in_rows
from worldengine.models.wan.tuning import PRECISE, tune_dit
from worldengine.runtime.accelerator import Accelerator, open_accelerator
from worldengine.runtime.attention import QUANTISED
from worldengine.runtime.context import GpuNeeds, Runtime
from worldengine.runtime.parallel.communicator import Communicator
from worldengine.runtime.parallel.group import open_communicator
from worldengine.runtime.tensors import Checkpoint
from worldengine.runtime.tuning import Tuning
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot

MAX_WORLDS = 64


@dataclass(frozen=True)
class Networks:
    accelerator: Accelerator
    dit: DiT
    encoders: Encoders
    fingerprint: str
    communicator: Communicator
    loras: tuple[str, ...]
    """The identities of those merged into `dit`."""


def open_networks(spec: WanSpec, runtime: Runtime) -> Networks:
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
    loras = [open_lora(file.path, file.scale, checkpoint.network) for file in runtime.options.lora]
    dit = checkpoint.place(accelerator.device, accelerator.dtype, runtime.progress, PRECISE)
    merge(dit, loras)
    fingerprint = hashlib.sha256(facts.encode()).hexdigest()[:12]
    dit, communicator = tune_dit(dit, accelerator), open_communicator(runtime)
    if communicator.size > 1:
        dit, encoders.vae.split = SplitDiT(dit, communicator), in_rows(communicator)
    merged = tuple(lora.identity for lora in loras)
    return Networks(accelerator, dit, encoders, fingerprint, communicator, merged)


class DiffusionGenerator(Tunable):
    """Holds the networks on the device. Opening a rollout past `capacity` raises `AtCapacity`."""

    approximations = frozenset({"fp8", "tiny-vae", QUANTISED})
    uses_graphs = False
    world_bytes: int
    """The most that one world holds on the device while others work."""

    def __init__(self, spec: WanSpec, networks: Networks):
        self.spec, self.accelerator = spec, replace(networks.accelerator)
        self.dit, self.encoders = networks.dit, networks.encoders
        self.communicator = networks.communicator
        self._lockstep: Lockstep | None = None
        self.patch_px = spec.config.pixel_stride * self.dit.config.patch
        changes = spec.config.model_dump(exclude_defaults=True)
        parts = [f"weights {networks.fingerprint} at {spec.width}×{spec.height}", *networks.loras]
        parts += sorted(self.accelerator.turbo & self.approximations)
        self.identity = " + ".join(parts + [f"{name} {value}" for name, value in changes.items()])
        if self.accelerator.compiler or self.accelerator.capture or self.accelerator.candidates:
            self.warm_up_steps = self.shapes_in_steps
        self.rollouts: WeakSet[Rollout] = WeakSet()
        self.capacity = MAX_WORLDS

    @classmethod
    def load(
        cls,
        spec: WanSpec,
        runtime: Runtime,
        source: Callable[[WanSpec, Runtime], Networks] = open_networks,
    ) -> "DiffusionGenerator":
        with open_accelerator(runtime).running():
            generator = cls(spec, source(spec, runtime))
        if generator.communicator.rank == 0:
            generator._lead(runtime, partial(cls.load, spec, source=source))
        return generator

    def _lead(self, runtime: Runtime, load: Callable[[Runtime], Generator]) -> None:
        """What the one process, or the leader of a group, decides for all."""
        if runtime.options.parallel > 1:
            self._lockstep = Lockstep(self, load, runtime)
        if offered := self.accelerator.candidates:
            self.tune(
                {k: v for k, v in offered.items() if k != "graphs" or self.uses_graphs}, runtime
            )
        self.fit(runtime.needs)

    def use(self, tuning: Tuning) -> None:
        if self._lockstep:
            self._lockstep.run(Tunable.use, tuning)
        super().use(tuning)

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        spec = self.spec
        if (camera.width, camera.height) not in spec.sizes:
            raise InvalidInput(
                f"{spec.name} needs {spec.width}×{spec.height} pixels, either way up."
            )
        if len(self.rollouts) >= self.capacity:
            raise AtCapacity(
                f"Memory holds {self.capacity} of {spec.name}'s worlds at once. Close one first."
            )
        try:
            rollout = self._sized(camera).rollout(snapshot, camera, settings)
        except (KeyError, TypeError, ValueError, SafetensorError) as error:
            raise UnreadableSnapshot(f"The snapshot is damaged: {error!r}.") from error
        self.rollouts.add(rollout)
        if self._lockstep:
            return self._lockstep.lead(rollout, snapshot, camera, settings, spec.geometry)
        return rollout

    def rollout(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        raise NotImplementedError

    def _sized(self, camera: Camera) -> Self:
        """This generator for one of its sizes. The copy shares the networks and the KV cache."""
        if (camera.width, camera.height) == (self.spec.width, self.spec.height):
            return self
        sized = copy(self)
        sized.spec = replace(self.spec, width=camera.width, height=camera.height)
        return sized

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of a frame's tokens."""
        return self.spec.height // self.patch_px, self.spec.width // self.patch_px

    def fit(self, needs: GpuNeeds) -> None:
        """One world always fits. Others get an equal share of the memory that the models leave."""
        total = self.accelerator.device_bytes()
        taken = 1e9 * (needs.least_gb if self.accelerator.small else needs.roomy_gb)
        spare = max(total - taken, total / 20)  # at a smaller size, the models take less
        self.capacity = int(min(1 + spare / needs.models // self.world_bytes, MAX_WORLDS))

    def text(self, prompt: str) -> Tensor:
        return self.encoders.prompt(prompt, self.dit.config.text_len)

    def unread_tokens(self, prompt: str) -> int:
        return max(len(self.encoders.prompt.tokens(prompt)) - self.dit.config.text_len, 0)

    def latent_shape(self, frames: int) -> tuple[int, ...]:
        spec, stride = self.spec, self.spec.config.pixel_stride
        return 1, self.dit.config.out_dim, frames, spec.height // stride, spec.width // stride

    def iterate(
        self, sampler: Iterator[Tensor], iterations: int, timings: dict[str, float]
    ) -> Work[Tensor]:
        """Run a sampler to its end, pausing before each iteration."""
        for _ in range(iterations):
            yield
            with self.accelerator.stage("denoise", timings):
                latents = next(sampler)
        return latents
