"""The diffusion transformer that every model shares, under the released tensor names.

Shapes: B batch, C channels, F latent frames, H rows, W columns, L tokens, D width.
What does not depend on the timestep is computed apart: `read` once for a prompt and a picture,
`condition` once for a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from worldengine.arrays import Pose
from worldengine.camera import Camera
from worldengine.models.wan.block import Attend, Block, Context, slots_of
from worldengine.models.wan.layers import (
    LayerNorm,
    Linear,
    attend,
    modulate,
    repeated_key_bias,
    rotary,
    sinusoid,
)


@dataclass(frozen=True)
class DiTConfig:
    """The defaults are the released sizes."""

    dim: int = 1536
    ffn_dim: int = 8960
    num_heads: int = 12
    num_layers: int = 30
    in_dim: int = 32
    """Channels of the noisy input and of the guide together."""
    out_dim: int = 16
    patch: int = 2
    freq_dim: int = 256
    text_dim: int = 4096
    text_len: int = 512
    image_dim: int = 1280
    """0 leaves out the picture's cross-attention."""
    ray_dim: int = 24
    ray_stride: int = 8
    """Ray pixels to a side of one input cell."""
    history_dim: int = 0
    """Channels of a history frame; 0 leaves history out."""
    eps: float = 1e-6

    @property
    def short_text_len(self) -> int:
        """The keys that stand for a shorter prompt and all its padding."""
        return self.text_len // 4


class Conditioning(NamedTuple):
    """Everything but the noisy input and the timestep."""

    guide_BCFHW: Tensor
    camera_BLD: Tensor
    history_BLD: Tensor | None
    rotary: Tensor
    contexts: tuple[Context, ...]
    """With B of 1 and several prompts, the prompts share the work before the first is read."""
    text_weight_BL1: Tensor | None = None
    """Scales what each token, history included, takes from the prompt."""
    geometry: Any = None
    """For the plug-in."""

    def for_prompt(self, number: int) -> Self:
        contexts = tree_map_only(Tensor, lambda x: x.split(1)[number % len(x)], self.contexts)
        return self._replace(contexts=contexts)


class Plugin(nn.Module):
    """Extra layers: `forward(layer, tokens_BLD, geometry)` is added to each block's input."""

    def prepare(self, camera: Camera, poses_F44: Pose, rows: int, columns: int) -> Any:
        """The geometry of one step, from a pose for each latent frame and the token grid."""
        raise NotImplementedError

    def acts_on(self, layer: int) -> bool:
        return True


class CameraAdapter(nn.Module):
    def __init__(self, config: DiTConfig):
        super().__init__()
        self.stride, dim = config.ray_stride, config.dim
        self.conv = nn.Conv2d(config.ray_dim * self.stride**2, dim, config.patch, config.patch)
        layers = {name: nn.Conv2d(dim, dim, 3, padding=1) for name in ("conv1", "conv2")}
        self.residual_blocks = nn.ModuleList([nn.ModuleDict(layers)])

    def forward(self, rays_BCFHW: Tensor) -> Tensor:
        frames = rays_BCFHW.to(self.conv.weight.dtype).transpose(1, 2).flatten(0, 1)
        x: Tensor = self.conv(F.pixel_unshuffle(frames, self.stride))
        first, second = self.residual_blocks[0].children()
        tokens: Tensor = (x + second(first(x).relu())).permute(0, 2, 3, 1)
        return tokens.reshape(len(rays_BCFHW), -1, x.shape[1]).contiguous()


class OutputHead(nn.Module):
    def __init__(self, config: DiTConfig):
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.randn(1, 2, config.dim) / config.dim**0.5)
        self.head = Linear(config.dim, config.out_dim * config.patch**2)

    def forward(self, tokens_BLD: Tensor, time_BD: Tensor) -> Tensor:
        shift, scale = (self.modulation + time_BD[:, None]).chunk(2, 1)
        patches: Tensor = self.head(modulate(tokens_BLD, shift, scale, self.eps))
        return patches.float()


class PatchEmbedding(nn.Conv3d):
    def __init__(self, channels: int, config: DiTConfig):
        size = (1, config.patch, config.patch)
        super().__init__(channels, config.dim, size, size)

    def forward(self, input: Tensor) -> Tensor:
        tokens_BDL = super().forward(input.to(self.weight.dtype)).flatten(2)
        return tokens_BDL.mT.contiguous().float()


class DiT(nn.Module):
    def __init__(self, config: DiTConfig, plugin: Plugin | None = None):
        super().__init__()
        self.config = config
        dim, image_dim = config.dim, config.image_dim
        self.patch_embedding = PatchEmbedding(config.in_dim, config)
        if config.history_dim:
            self.history_patch_embedding = PatchEmbedding(config.history_dim, config)
        self.control_adapter = CameraAdapter(config)
        self.text_embedding = nn.Sequential(
            Linear(config.text_dim, dim), nn.GELU("tanh"), Linear(dim, dim)
        )
        if image_dim:
            layers = Linear(image_dim, image_dim), nn.GELU(), Linear(image_dim, dim)
            projection = nn.Sequential(LayerNorm(image_dim), *layers, LayerNorm(dim))
            self.img_emb = nn.ModuleDict({"proj": projection})
        self.time_embedding = nn.Sequential(
            Linear(config.freq_dim, dim), nn.SiLU(), Linear(dim, dim)
        )
        self.time_projection = nn.Sequential(nn.SiLU(), Linear(dim, 6 * dim))
        self.blocks: Sequence[Block] = nn.ModuleList(  # type: ignore[assignment]
            Block(dim, config.ffn_dim, config.num_heads, config.eps, image_dim > 0)
            for _ in range(config.num_layers)
        )
        self.head = OutputHead(config)
        self.plugin = plugin

    def read(self, texts: Sequence[Tensor], image_BLC: Tensor | None) -> tuple[Context, ...]:
        """Each block's context, from unpadded prompts `[tokens, C]` and picture features.

        The weights were trained attending to the padding, whose keys are all equal. Short prompts
        are padded only to `short_text_len`, and the last key stands for the rest. There are just
        two lengths, because each needs its own attention plans and graphs.
        """
        short, whole = self.config.short_text_len, self.config.text_len
        keys = short if max(map(len, texts)) < short else whole
        padded = [F.pad(text, (0, 0, 0, keys - len(text))) for text in texts]
        text_BLD = self.text_embedding(torch.stack(padded))
        bias = repeated_key_bias(keys, whole - keys + 1, text_BLD) if keys < whole else None
        image_BLD = None if image_BLC is None else self.img_emb["proj"](image_BLC)
        return tuple(block.cross_attn.read(text_BLD, image_BLD, bias) for block in self.blocks)

    def condition(
        self,
        guide_BCFHW: Tensor,
        rays_BCFHW: Tensor,
        contexts: tuple[Context, ...],
        history_BCFHW: Tensor | None = None,
        *,
        first_time: int = 0,
        text_weight_BL1: Tensor | None = None,
        geometry: Any = None,
    ) -> Conditioning:
        """History frames follow the video's in time; `first_time` is the position of its first."""
        frames, height, width = guide_BCFHW.shape[2:]
        history_BLD = None
        if history_BCFHW is not None:
            history_BLD = self.history_patch_embedding(history_BCFHW)
            frames += history_BCFHW.shape[2]
        times = torch.arange(first_time, first_time + frames, device=guide_BCFHW.device)
        config = self.config
        angles = rotary(
            times, height // config.patch, width // config.patch, config.dim // config.num_heads
        )
        camera_BLD = self.control_adapter(rays_BCFHW)
        return Conditioning(
            guide_BCFHW, camera_BLD, history_BLD, angles, contexts, text_weight_BL1, geometry
        )

    def forward(
        self,
        x_BCFHW: Tensor,
        timestep_B: Tensor,
        given: Conditioning,
        attention: Sequence[Attend] | None = None,
    ) -> Tensor:
        """The prediction at a timestep in 0…1000, with one attention strategy for each block."""
        time_BD, time_B6D = self.embed_time(timestep_B)
        tokens_BLD = self.transform(self.embed(x_BCFHW, given), time_B6D, given, attention)
        return self.unembed(tokens_BLD, time_BD, x_BCFHW.shape)

    def embed_time(self, timestep_B: Tensor) -> tuple[Tensor, Tensor]:
        time_BD = self.time_embedding(sinusoid(timestep_B, self.config.freq_dim))
        return time_BD.float(), self.time_projection(time_BD).unflatten(1, (6, -1)).float()

    def embed(self, x_BCFHW: Tensor, given: Conditioning) -> Tensor:
        tokens_BLD: Tensor = self.patch_embedding(torch.cat([x_BCFHW, given.guide_BCFHW], 1))
        tokens_BLD = tokens_BLD + given.camera_BLD
        if given.history_BLD is None:
            return tokens_BLD
        return torch.cat([tokens_BLD, given.history_BLD], 1)

    def transform(
        self,
        tokens_BLD: Tensor,
        time_B6D: Tensor,
        given: Conditioning,
        attention: Sequence[Attend] | None = None,
    ) -> Tensor:
        """Run the blocks that `attention` covers, or all. The last of all drops history tokens."""
        strategies = [attend] * len(self.blocks) if attention is None else attention
        for layer, strategy in enumerate(strategies):
            tokens_BLD = self.blocks[layer](
                self.plugged(layer, tokens_BLD, given),
                time_B6D,
                given.rotary,
                strategy,
                given.contexts[layer],
                given.text_weight_BL1,
                given.camera_BLD.shape[1] if layer == len(self.blocks) - 1 else None,
            )
        return tokens_BLD

    def unembed(self, tokens_BLD: Tensor, time_BD: Tensor, shape: torch.Size) -> Tensor:
        return self.unpatch(self.head(tokens_BLD, time_BD), shape)

    def unpatch(self, patches: Tensor, shape: torch.Size) -> Tensor:
        frames, height, width = shape[2:]
        side = self.config.patch
        patches = patches.view(len(patches), frames, height // side, width // side, side, side, -1)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(len(patches), -1, frames, height, width)

    def last_keys(
        self, clean_BCFHW: Tensor, given: Conditioning, attention: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:
        """Show clean frames to `attention`, stopping at the last block's keys and values."""
        _, time_B6D = self.embed_time(clean_BCFHW.new_zeros(1))
        return self.up_to_keys(self.embed(clean_BCFHW, given), time_B6D, given, attention)

    def up_to_keys(
        self, tokens_BLD: Tensor, time_B6D: Tensor, given: Conditioning, attention: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:
        last = len(self.blocks) - 1
        # Not an override's `transform`: these tokens and strategies are already this member's.
        tokens_BLD = DiT.transform(self, tokens_BLD, time_B6D, given, attention[:last])
        tokens_BLD = self.plugged(last, tokens_BLD, given)
        return self.blocks[last].project(
            tokens_BLD, time_B6D, given.rotary, slots_of(attention[last])
        )[1:]

    def heads_held(self, tokens: int) -> int:
        """How many heads' keys reach `attention` here, in a pass over so many tokens."""
        return self.config.num_heads

    def plugged(self, layer: int, tokens_BLD: Tensor, given: Conditioning) -> Tensor:
        if self.plugin is not None and self.plugin.acts_on(layer):
            tokens_BLD = tokens_BLD + self.plugin(layer, tokens_BLD, given.geometry)
        return tokens_BLD
