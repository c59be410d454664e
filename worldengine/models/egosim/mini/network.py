"""The shared blocks on pixels. Shapes: B batch, V views, C channels, H rows, W columns, D width.

A picture has four channels: colour in -1..1 and log depth. What the network is shown has a
fifth that says where they are known; what it predicts has a fifth that says where the scene
changes. It predicts the clean picture, not the velocity, since a patch holds more numbers than
a token and so could not carry the noise through. It starts from as much as it likes of the guide
with its holes smoothly filled, which carries a photo's own colours and scale across the seam.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from worldengine.models.egosim.exclusive import JointCrossAttention, source_weights
from worldengine.models.egosim.mini.pictures import fill
from worldengine.models.egosim.mini.words import SCENERY_SLOTS, SLOTS, WORDS
from worldengine.models.egosim.plugin import EpipolarLayers, Geometry
from worldengine.models.egosim.rays import CODE_WIDTH, patch_rays
from worldengine.models.wan.block import Block
from worldengine.models.wan.dit import DiTConfig, OutputHead, PatchEmbedding
from worldengine.models.wan.layers import Linear, attend, rotary, sinusoid
from worldengine.settings import Frozen

CHANNELS = 5
HISTORY = 2
_PICTURE_GRID = (2, 4)
_TIME_WIDTH = 64


class MiniConfig(Frozen):
    columns: int = Field(16, ge=1, le=64)
    rows: int = Field(9, ge=1, le=64)
    patch: int = Field(8, ge=1, le=32)
    dim: int = Field(256, ge=32, le=1024, multiple_of=32)
    layers: int = Field(5, ge=1, le=32)
    epipolar: bool = True
    exclusive_text: bool = True

    @property
    def size(self) -> tuple[int, int]:
        """Width and height of what is imagined, in pixels."""
        return self.columns * self.patch, self.rows * self.patch


class Given(NamedTuple):
    views_BVCHW: Tensor
    """The guide at the pose to imagine, the current frame, then the history."""
    poses_BV44: Tensor
    lens_B4: Tensor
    words_B3: Tensor


class Mini(nn.Module):
    def __init__(self, config: MiniConfig):
        super().__init__()
        self.config = config
        dim, heads = config.dim, config.dim // 32
        shared = DiTConfig(dim=dim, patch=config.patch, out_dim=CHANNELS + 1)
        self.view_embedding = PatchEmbedding(CHANNELS, shared)
        self.noisy_embedding = PatchEmbedding(CHANNELS, shared)
        self.word_embedding = nn.Embedding(len(WORDS), dim)
        self.roles = nn.Parameter(torch.randn(2 + HISTORY, 1, dim) * 0.1)
        self.camera = Linear(CODE_WIDTH, dim)
        self.context_camera = Linear(CODE_WIDTH, dim)
        self.time_embedding = nn.Sequential(Linear(_TIME_WIDTH, dim), nn.SiLU(), Linear(dim, dim))
        self.time_projection = nn.Sequential(nn.SiLU(), Linear(dim, 6 * dim))
        blocks = [Block(dim, 4 * dim, heads, shared.eps, False) for _ in range(config.layers)]
        for block in blocks:
            block.cross_attn = JointCrossAttention(dim, heads, shared.eps)
            block.modulation.data[:, (2, 5)] = 0.5  # the two gates start half open
        self.blocks = nn.ModuleList(blocks)
        self.head = OutputHead(shared)
        nn.init.zeros_(self.head.head.weight)
        # Built last, so that one seed gives the other weights with and without it.
        before = range(0, config.layers, 2) if config.epipolar else ()
        self.plugin = EpipolarLayers(dim, max(dim // 64, 1) * 32, before)

    def geometry(self, given: Given) -> Geometry:
        poses_BV44 = _levelled(given.poses_BV44)
        rays = patch_rays(given.lens_B4, poses_BV44, self.config.rows, self.config.columns)
        return Geometry.of(rays, first_frame=1)

    def forward(
        self, noisy_BCHW: Tensor, sigma_B: Tensor, given: Given, geometry: Geometry, exclusive: bool
    ) -> Tensor:
        rows, columns, patch = self.config.rows, self.config.columns, self.config.patch
        count = given.views_BVCHW.shape[1]
        picture_B4HW, known_B1HW = given.views_BVCHW[:, 0].split([4, 1], 1)
        filled_B4HW = fill(picture_B4HW, known_B1HW)
        views_BVCHW = given.views_BVCHW.clone()
        views_BVCHW[:, 0, :4] = filled_B4HW
        tokens_BLD = self.view_embedding(views_BVCHW.transpose(1, 2))
        tokens_BVPD = (tokens_BLD + self.camera(geometry.code_BLC)).unflatten(1, (count, -1))
        guide_BPD, others_BVPD = tokens_BVPD[:, 0], tokens_BVPD[:, 1:]
        # Pure noise says nothing, so it fades out of the input as it takes over.
        signal_BCHW = noisy_BCHW * (1 - sigma_B**2).sqrt()[:, None, None, None]
        guide_BPD = guide_BPD + self.noisy_embedding(signal_BCHW[:, :, None])
        tokens_BLD = (torch.cat([guide_BPD[:, None], others_BVPD], 1) + self.roles).flatten(1, 2)

        sources_BSD = self._sources(given.words_B3, others_BVPD[:, 0], geometry)
        weights_BLS = _exclusive_weights(given, patch) if exclusive else None
        time_BD = self.time_embedding(sinusoid(1000 * sigma_B, _TIME_WIDTH)).float()
        time_B6D = self.time_projection(time_BD).unflatten(1, (6, -1)).float()
        angles = rotary(torch.arange(count, device=sigma_B.device), rows, columns, 32)
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            if self.plugin.acts_on(layer):
                tokens_BLD = tokens_BLD + self.plugin(layer, tokens_BLD, geometry)
            context = block.cross_attn.read(sources_BSD, None)
            wanted = rows * columns if layer == len(self.blocks) - 1 else None
            tokens_BLD = block(tokens_BLD, time_B6D, angles, attend, context, weights_BLS, wanted)
        patches = self.head(tokens_BLD, time_BD).mT.unflatten(2, (rows, columns))
        own_BCHW, doubt_B1HW = F.pixel_shuffle(patches, patch).split([CHANNELS, 1], 1)
        return F.pad(filled_B4HW * (1 - doubt_B1HW), (0, 0, 0, 0, 0, 1)).add(own_BCHW)

    def sample(
        self, given: Given, noise_BCHW: Tensor, steps: int, exclusive: bool = False
    ) -> Tensor:
        """Euler steps from noise to a picture. One step gives the mean of all likely pictures."""
        geometry, x = self.geometry(given), noise_BCHW
        exclusive = exclusive or self.config.exclusive_text
        for sigma, following in pairwise(shifted(torch.linspace(1, 0, steps + 1)).tolist()):
            clean = self(x, x.new_full((len(x),), sigma), given, geometry, exclusive)
            x = clean + (x - clean) * (following / sigma)
        return x

    def _sources(self, words_B3: Tensor, current_BPD: Tensor, geometry: Geometry) -> Tensor:
        """Words and a summary of the current frame, both told where the camera was and is."""
        grid_BDHW = current_BPD.mT.unflatten(2, (self.config.rows, self.config.columns))
        picture_BSD = F.adaptive_avg_pool2d(grid_BDHW, _PICTURE_GRID).flatten(2).mT
        camera_B1D = self.context_camera(geometry.code_BLC[:, geometry.first].mean(1, keepdim=True))
        sources_BSD: Tensor = (
            torch.cat([self.word_embedding(words_B3), picture_BSD], 1) + camera_B1D
        )
        return sources_BSD


def shifted(uniform: Tensor) -> Tensor:
    """Noise levels that dwell near pure noise, where a picture's layout is decided."""
    return 3 * uniform / (1 + 2 * uniform)


def likeness(pose_B44: Tensor, past_BV44: Tensor) -> Tensor:
    """`[B, V]`: history is ranked by how nearly it looked the same way from the same spot."""
    agreement_BV = (past_BV44[..., :3, 2] * pose_B44[:, None, :3, 2]).sum(-1)
    apart_m: Tensor = (past_BV44[..., :3, 3] - pose_B44[:, None, :3, 3]).norm(dim=-1)
    return agreement_BV - apart_m / 10


def _exclusive_weights(given: Given, patch: int) -> Tensor:
    seen_BL = F.avg_pool2d(given.views_BVCHW[:, :, -1], patch).flatten(1)
    picture = _PICTURE_GRID[0] * _PICTURE_GRID[1]
    return source_weights(seen_BL, SCENERY_SLOTS, len(SLOTS) - SCENERY_SLOTS, picture)


def _levelled(poses_BV44: Tensor) -> Tensor:
    """Relative to the first view's place and heading, but not its tilt: up stays up."""
    x, y, z, last = (poses_BV44 - F.pad(poses_BV44[:, :1, :3, 3:], (3, 0, 0, 1))).unbind(2)
    yaw_B11 = torch.atan2(x[:, :1, 2:3], z[:, :1, 2:3])
    cos, sin = yaw_B11.cos(), yaw_B11.sin()
    return torch.stack([cos * x - sin * z, y, sin * x + cos * z, last], 2)
