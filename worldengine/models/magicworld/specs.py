"""What the MagicWorld family declares. This module loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, Self

from pydantic import Field

from worldengine.family import Family, ModelSpec
from worldengine.models.wan.files import CAMERA_REPOSITORY, frozen_files
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import APACHE, Files
from worldengine.settings import Frozen, Options, validated

_PACKAGE = "worldengine.models.magicworld"
_NON_COMMERCIAL = "CC BY-NC-SA 4.0 (non-commercial)"


class RolloutConfig(Frozen):
    """How the weights are run. The defaults are the released ones, and a folder may give others."""

    iterations: int = Field(ge=1, le=100)
    block_frames: int = Field(ge=2, le=64, description="Latent frames that one step denoises.")
    blocks: int = Field(ge=1, le=64, description="Steps until it starts afresh from a picture.")
    shift: float = Field(5, gt=0, description="How long the schedule dwells near pure noise.")
    frame_stride: Literal[4] = Field(4, description="Video frames in a latent frame of Wan's VAE.")
    pixel_stride: Literal[8] = Field(8, description="Pixels along the side of a latent cell.")


class ChunkConfig(RolloutConfig):
    iterations: int = Field(20, ge=1, le=100)
    block_frames: int = Field(9, ge=2, le=64)
    blocks: Literal[1] = 1
    guidance: float = Field(6, ge=0, le=30)


class CausalConfig(RolloutConfig):
    iterations: int = Field(4, ge=1, le=100)
    block_frames: int = Field(3, ge=2, le=64)
    blocks: int = Field(7, ge=1, le=64)
    sink_decay: float = Field(0.999, ge=0, le=1, description="What the sink keeps at each block.")


@dataclass(frozen=True, kw_only=True)
class WanSpec(ModelSpec):
    """A Wan transformer with camera control, run chunk by chunk or causally as `config` says."""

    config: RolloutConfig
    weights: Files
    """The transformer's weights, then its config."""
    geometry: bool = False
    """Whether the transformer takes the point-cloud video and history."""

    def __post_init__(self) -> None:
        """The first latent frame after a fresh start is the picture that was already shown."""
        config = self.config
        latents = config.block_frames - 1, *[config.block_frames] * (config.blocks - 1)
        object.__setattr__(self, "step_frames", tuple(config.frame_stride * n for n in latents))
        object.__setattr__(self, "snapshot_every", config.blocks)
        # Turned on its side a frame has as many tokens, and so needs no more memory.
        sizes = dict.fromkeys([(self.width, self.height), (self.height, self.width)])
        object.__setattr__(self, "sizes", tuple(sizes))

    def files(self, options: Options) -> list[Files]:
        if self.loader == self.stand_in:
            return []
        return [*[self.weights] * (not self.folder), *frozen_files(options)]

    def faults(self, runtime: Runtime) -> list[str]:
        faults: list[str] = resolve_name(f"{_PACKAGE}.transformer:list_faults")(self, runtime)
        return faults

    def was_released_as(self, folder: Path) -> bool:
        repository = self.weights.repository
        if inside := Path(self.weights.patterns[0]).parent.name:
            return folder.name == inside
        in_hub_cache = folder.parent.parent.name == f"models--{repository.replace('/', '--')}"
        return folder.name == Path(repository).name or in_hub_cache

    def configured(self, entry: Mapping[str, Any]) -> Self:
        fields = {name: value for name, value in entry.items() if name != "egosim"}
        return replace(self, config=validated(type(self.config), fields))


def _released(title: str, weights: str, config: str) -> Files:
    return Files(title, "LuckyLiGY/MagicWorld", (weights, config), _NON_COMMERCIAL)


MAGICWORLD_BASE = WanSpec(
    name="magicworld-base",
    summary="MagicWorld without geometry or history: it follows the camera, and forgets.",
    loader=f"{_PACKAGE}.chunk:ChunkGenerator.load",
    stand_in=f"{_PACKAGE}.seeded:load",
    trained_sizes=((832, 480),),
    top_speed_mps=3.2,
    top_turn_dps=20.0,
    settings=("steps", "guidance", "shift", "text_on_unseen"),
    uses_prompt=True,
    licence=_NON_COMMERCIAL,
    gpu_gb=8,
    idle_gpu_gb=4,
    roomy_gpu_gb=15,
    host_gb=24,  # umT5 alone is 11 GB
    config=ChunkConfig(),
    weights=_released(
        "MagicWorld-Base", "MagicWorld-Base/*.safetensors", "MagicWorld-Base/config.json"
    ),
)

MAGICWORLD = replace(
    MAGICWORLD_BASE,
    name="magicworld",
    summary="The paper's model, guided by geometry. Two seconds of video at a time.",
    settings=(*MAGICWORLD_BASE.settings, "guide", "history", "history_policy", "memory"),
    depth_model="depth-pro",
    geometry=True,
    bare=MAGICWORLD_BASE.name,
    weights=_released("MagicWorld", "MagicWorld/*.safetensors", "MagicWorld/config.json"),
)

MAGICWORLD_FAST = replace(
    MAGICWORLD_BASE,
    name="magicworld-fast",
    summary="The real-time model. It imagines the world as you walk.",
    loader=f"{_PACKAGE}.causal:CausalGenerator.load",
    settings=("steps", "shift", "memory", "text_on_unseen"),
    gpu_gb=12,
    idle_gpu_gb=8,
    roomy_gpu_gb=16,
    config=CausalConfig(),
    weights=_released("MagicWorld-Fast", "MagicWorld-Fast/*.pt", "MagicWorld-Base/config.json"),
)

WAN_CAMERA = replace(
    MAGICWORLD_BASE,
    name="wan-camera",
    summary="Wan's camera-controlled model, free for commercial use. No geometry or history.",
    trained_sizes=((832, 480), (480, 832)),
    licence=APACHE,
    weights=Files(
        "Wan2.1-Fun Control-Camera",
        CAMERA_REPOSITORY,
        ("diffusion_pytorch_model*.safetensors", "config.json"),
        APACHE,
    ),
)

FAMILY = Family(
    (MAGICWORLD, MAGICWORLD_FAST, MAGICWORLD_BASE, WAN_CAMERA),
    defaults=(MAGICWORLD, MAGICWORLD_FAST),
)
