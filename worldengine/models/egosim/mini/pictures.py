"""Pictures as the network takes them: colour in -1..1 and log depth, channels first."""

import torch
import torch.nn.functional as F
from torch import Tensor


def to_picture(colour_HW3: Tensor, depth_HW: Tensor) -> Tensor:
    """`[..., 4, H, W]` from colour in 0..1 and metres."""
    log_depth = (depth_HW.clamp(0.1, 1000) / 8).log() / 3
    return torch.cat([colour_HW3 * 2 - 1, log_depth[..., None]], -1).movedim(-1, -3)


def from_picture(picture_4HW: Tensor) -> tuple[Tensor, Tensor]:
    colour_HW3 = (picture_4HW[..., :3, :, :].movedim(-3, -1) / 2 + 0.5).clamp(0, 1)
    return colour_HW3, (8 * (3 * picture_4HW[..., 3, :, :]).exp()).clamp(0.1, 1000)


def shown(picture_4HW: Tensor, known_HW: Tensor) -> Tensor:
    """A view for the network: the picture where it is known, and where that is."""
    known_1HW = known_HW.unsqueeze(-3).to(picture_4HW).expand_as(picture_4HW[..., :1, :, :])
    return torch.cat([picture_4HW * known_1HW, known_1HW], -3)


def fill(weighted_BCHW: Tensor, weight_B1HW: Tensor) -> Tensor:
    """Push-pull: holes take the mean of ever wider surroundings. Values come times their weight."""
    values_BCHW = weighted_BCHW / weight_B1HW.clamp_min(1e-6)
    size = weight_B1HW.shape[2:]
    if max(size) == 1:
        return values_BCHW
    coarse = fill(*(F.avg_pool2d(x, 2, ceil_mode=True) for x in (weighted_BCHW, weight_B1HW)))
    around_BCHW = F.interpolate(coarse, size, mode="bilinear")
    return around_BCHW.lerp(values_BCHW, (4 * weight_B1HW).clamp_max(1))
