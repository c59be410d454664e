"""Spacetime epipolar attention (section 2.2.1) and attention to the first frame (2.3.1).

Shapes: B batch, F frames, L tokens, D width.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldengine.arrays import Pose
from worldengine.camera import Camera
from worldengine.models.egosim.epipolar import EpipolarMask
from worldengine.models.egosim.rays import CODE_WIDTH, PatchRays, camera_code, lens_of, patch_rays
from worldengine.models.wan.dit import DiTConfig, Plugin
from worldengine.models.wan.layers import Linear, RMSNorm

HEAD_SIZE = 32


class Geometry(NamedTuple):
    code_BLC: Tensor
    spacetime: EpipolarMask
    to_first: EpipolarMask
    first: slice
    """The tokens of the frame that was given."""

    @classmethod
    def of(cls, rays: PatchRays, first_frame: int = 0) -> Self:
        patches = rays.radii.shape[1]
        return cls(
            camera_code(rays),
            EpipolarMask.between(rays),
            EpipolarMask.between(rays, slice(first_frame, first_frame + 1)),
            slice(first_frame * patches, (first_frame + 1) * patches),
        )


class MaskedAttention(nn.Module):
    """Gives exactly zero until it is trained."""

    def __init__(self, dim: int, width: int):
        super().__init__()
        self.q, self.k, self.v = (Linear(dim, width) for _ in range(3))
        self.norm_q, self.norm_k = RMSNorm(HEAD_SIZE, 1e-6), RMSNorm(HEAD_SIZE, 1e-6)
        self.o = Linear(width, dim, bias=False)
        nn.init.zeros_(self.o.weight)

    def forward(self, tokens_BLD: Tensor, source_BKD: Tensor, mask: EpipolarMask) -> Tensor:
        projected = self.q(tokens_BLD), self.k(source_BKD), self.v(source_BKD)
        query, key, value = (x.unflatten(-1, (-1, HEAD_SIZE)) for x in projected)
        query, key = self.norm_q(query).type_as(value), self.norm_k(key).type_as(value)
        result: Tensor = self.o(mask.attend(query, key, value))
        return result


class EpipolarLayer(nn.Module):
    def __init__(self, dim: int, width: int):
        super().__init__()
        self.camera = Linear(CODE_WIDTH, dim)
        self.spacetime, self.to_first = MaskedAttention(dim, width), MaskedAttention(dim, width)

    def forward(self, tokens_BLD: Tensor, geometry: Geometry) -> Tensor:
        x = F.layer_norm(tokens_BLD, tokens_BLD.shape[-1:]) + self.camera(geometry.code_BLC)
        from_first = self.to_first(x, x[:, geometry.first], geometry.to_first)
        return torch.add(self.spacetime(x, x, geometry.spacetime), from_first)


class EpipolarLayers(Plugin):
    """A layer in front of each of the given blocks."""

    def __init__(self, dim: int, width: int, blocks: Iterable[int]):
        super().__init__()
        self.layers = nn.ModuleDict({str(block): EpipolarLayer(dim, width) for block in blocks})

    def prepare(self, camera: Camera, poses_F44: Pose, rows: int, columns: int) -> Geometry:
        device = next(self.parameters()).device
        poses_1F44 = torch.tensor(poses_F44, dtype=torch.float32, device=device)[None]
        return Geometry.of(patch_rays(lens_of(camera)[None].to(device), poses_1F44, rows, columns))

    def acts_on(self, layer: int) -> bool:
        return str(layer) in self.layers

    def forward(self, layer: int, tokens_BLD: Tensor, geometry: Geometry) -> Tensor:
        # The released models' history tokens come last and have no pose.
        posed = geometry.code_BLC.shape[1]
        change_BLD = self.layers[str(layer)](tokens_BLD[:, :posed], geometry)
        return F.pad(change_BLD, (0, 0, 0, tokens_BLD.shape[1] - posed))


def build(config: DiTConfig, width: int, every: int) -> EpipolarLayers:
    """For a released layout, from the `egosim` entry of a trained folder's config."""
    return EpipolarLayers(config.dim, width, range(0, config.num_layers, every))
