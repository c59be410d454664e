"""One ray for each patch. Shapes: B batch, F frames, P patches of a frame, L = F·P tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from worldengine.camera import Camera

_OCTAVES = 4
CODE_WIDTH = 6 * (1 + 2 * _OCTAVES)


class PatchRays(NamedTuple):
    origins: Tensor
    """`[B, F, 3]`"""
    directions: Tensor
    """`[B, F, P, 3]`, of unit length."""
    radii: Tensor
    """`[B, P]`: the half-angle of the cone around a patch."""


def lens_of(camera: Camera) -> Tensor:
    """`fx, fy, cx, cy` as shares of the width and height, which hold at any resolution."""
    return torch.tensor(camera.resized(1, 1).intrinsics, dtype=torch.float32)


def patch_rays(lens_B4: Tensor, poses_BF44: Tensor, rows: int, columns: int) -> PatchRays:
    cells_P2 = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(lens_B4)
    spots_512 = lens_B4.new_tensor([[0.5, 0.5], [0, 0], [0, 1], [1, 0], [1, 1]])[:, None]
    shares_5P2 = (cells_P2 + spots_512) / lens_B4.new_tensor([columns, rows])
    focal, principal = lens_B4[:, None, None].chunk(2, -1)
    plane_B5P2 = (shares_5P2 - principal) / focal
    rays_B5P3 = normalize(torch.nn.functional.pad(plane_B5P2, (0, 1), value=1.0), dim=-1)
    centres, corners = rays_B5P3.split([1, 4], 1)
    radii_BP = 2 * ((corners - centres).norm(dim=-1).amax(1) / 2).asin()
    # Not a matrix product, which autocast would round to 16 bits.
    directions = (poses_BF44[:, :, None, :3, :3] * centres[..., None, :]).sum(-1)
    return PatchRays(poses_BF44[..., :3, 3], directions, radii_BP)


def camera_code(rays: PatchRays) -> Tensor:
    """`[B, L, CODE_WIDTH]`: Plücker coordinates and their positional encoding (section 2.2.2)."""
    moments = torch.linalg.cross(rays.origins[:, :, None], rays.directions)
    plucker_BL6 = torch.cat([moments, rays.directions], -1).flatten(1, 2)
    angles = torch.cat([plucker_BL6 * 2**octave for octave in range(1, _OCTAVES + 1)], -1)
    return torch.cat([plucker_BL6, angles.sin(), angles.cos()], -1)
