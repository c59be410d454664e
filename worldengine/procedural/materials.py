"""Surface patterns. Each is averaged over the pixel's footprint, so nothing aliases."""

from enum import IntEnum, auto

import torch
from torch import Tensor


class Material(IntEnum):
    PLAIN = 0
    BRICK = auto()
    PLASTER = auto()
    OFFICE = auto()
    SHOP = auto()
    ROAD = auto()
    PAVING = auto()
    PLANKS = auto()
    WALL = auto()
    SHELVES = auto()
    GRASS = auto()
    LEAVES = auto()
    ROCK = auto()


BAY_M = 3.0
"""Façades repeat at this interval, across and up."""
ROAD_M = 7.0

# Tiles are the fine pattern: width, height, contrast. Panes are the coarse one: spacing across
# and up, the share of each that they fill, and whether they are glass. Grain is size, contrast.
_TILES_PANES_GRAIN = {
    Material.PLAIN: (1, 1, 0, 1, 1, 0, 0, 0, 0.5, 0.1),
    Material.BRICK: (0.45, 0.18, 0.3, BAY_M, BAY_M, 0.4, 0.55, 1, 1.5, 0.25),
    Material.PLASTER: (1.5, 0.6, 0.08, BAY_M, BAY_M, 0.45, 0.5, 1, 1.2, 0.25),
    Material.OFFICE: (1.5, 1.5, 0.1, BAY_M / 2, BAY_M, 0.8, 0.6, 1, 2, 0.15),
    Material.SHOP: (0.75, 0.375, 0.2, BAY_M, BAY_M, 0.75, 0.68, 1, 1, 0.2),
    Material.ROAD: (1, 1, 0, ROAD_M, 5, 0.02, 0.45, 0, 0.9, 0.4),
    Material.PAVING: (0.7, 0.7, 0.25, 1, 1, 0, 0, 0, 0.8, 0.25),
    Material.PLANKS: (1.4, 0.16, 0.35, 1, 1, 0, 0, 0, 0.3, 0.25),
    Material.WALL: (1, 1, 0, 2.4, 3.2, 0.4, 0.36, 1, 0.6, 0.15),
    Material.SHELVES: (0.09, 0.36, 0.9, 1, 1, 0, 0, 0, 0.4, 0.3),
    Material.GRASS: (1, 1, 0, 1, 1, 0, 0, 0, 2.5, 0.8),
    Material.LEAVES: (1, 1, 0, 1, 1, 0, 0, 0, 0.55, 1.5),
    Material.ROCK: (1, 1, 0, 1, 1, 0, 0, 0, 9, 0.9),
}


def surface(material_R: Tensor, colour_R3: Tensor, uv_R2: Tensor, footprint_R2: Tensor) -> Tensor:
    """The colour at `uv`, in metres from a solid's corner, of a pixel `footprint` metres wide."""
    table = uv_R2.new_tensor([_TILES_PANES_GRAIN[material] for material in Material])
    tile, contrast, spacing, fill, glazed, size, grain = table[material_R].split(
        [2, 1, 2, 2, 1, 1, 1], -1
    )

    at, width = uv_R2 / tile, footprint_R2 / tile
    at = torch.stack([at[..., 0] + at[..., 1].floor() / 2, at[..., 1]], -1)
    own_shade = (_hash(at.floor()) - 0.5) * (1 - width.amax(-1, keepdim=True)).clamp_min(0)
    shade = 1 + contrast * (own_shade + 1.5 * (_pulses(at, 0.92, width) - 0.85))
    mottle = fractal_noise(uv_R2 / size, footprint_R2.mean(-1, keepdim=True) / size)
    colour_R3 = colour_R3 * shade * (1 + grain * mottle)

    at, width = uv_R2 / spacing, footprint_R2 / spacing
    colour_R3 = colour_R3.lerp(uv_R2.new_tensor(0.88), _pulses(at, fill, width))
    bars = 1 - _pulses(at[..., :1], 0.02, width[..., :1])
    glass = _pulses(at, (fill - 0.16 / spacing).clamp_min(0), width) * bars * glazed
    sheen = _hash(at.floor()) * 0.6 + at[..., 1:] % 1 * 0.5 + mottle * 0.4
    dark, bright = uv_R2.new_tensor([[0.05, 0.08, 0.12], [0.42, 0.56, 0.7]])
    return colour_R3.lerp(dark.lerp(bright, sheen), glass)


def fractal_noise(at_R2: Tensor, footprint_R1: Tensor) -> Tensor:
    """`[R, 1]`, around 0. Octaves finer than the footprint fade out."""
    total_R1 = torch.zeros_like(footprint_R1)
    turn = at_R2.new_tensor([[0.8, 0.6], [-0.6, 0.8]])
    for octave in range(4):
        frequency = 3.0**octave
        visible_R1 = (1.2 - 2 * footprint_R1 * frequency).clamp(0, 1)
        at_R2 = at_R2[..., :1] * turn[0] + at_R2[..., 1:] * turn[1]
        total_R1 += (_noise(at_R2 * frequency) - 0.5) * visible_R1 * 0.6 * 0.8**octave
    return total_R1


def _noise(at_R2: Tensor) -> Tensor:
    cell = at_R2.floor()
    within = at_R2 - cell
    across, up = (within * within * (3 - 2 * within)).split(1, -1)
    a, b, c, d = (
        _hash(cell + corner) for corner in cell.new_tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
    )
    return a.lerp(b, across).lerp(c.lerp(d, across), up)


def _hash(cell_R2: Tensor) -> Tensor:
    """In integers, so that every device draws the same world."""
    x, y = cell_R2.int().split(1, -1)
    mixed: Tensor = x * 374761393 + y * 668265263
    mixed = (mixed ^ (mixed >> 13)) * 1274126177
    return (mixed >> 12).bitwise_and(1023).div(1023)


def _pulses(at: Tensor, fill: Tensor | float, width: Tensor) -> Tensor:
    """The share of a pixel covered by boxes that fill the middle of each unit cell."""

    def integral(x: Tensor) -> Tensor:
        return x.floor() * fill + (x % 1).clamp_max(fill)

    start, width = (at - (1 - fill) / 2) % 1, width.clamp_min(1e-3)
    covered = (integral(start + width / 2) - integral(start - width / 2)) / width
    return covered.prod(-1, keepdim=True)
