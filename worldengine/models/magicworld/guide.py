"""The point-cloud video that the released weights were trained on, and the guide channels.

Shapes: N points, P pixels, K layers of a pixel, T frames, H rows, W columns.
Nothing here waits for the device or has a shape that depends on the data.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera, invert
from worldengine.runtime.parallel.communicator import Communicator

_LAYERS = 8


def guide_channels(start_BCFHW: Tensor, frames: int, cloud_BCFHW: Tensor | None = None) -> Tensor:
    """The start picture's latent frame, then zeros; beside it, the point-cloud video's latents."""
    start_BCFHW = F.pad(start_BCFHW, (0, 0, 0, 0, 0, frames - 1))
    return start_BCFHW if cloud_BCFHW is None else torch.cat([start_BCFHW, cloud_BCFHW], 1)


def drawn_in_shares(
    draw: Callable[[Pose], Tensor], poses_T44: Pose, communicator: Communicator
) -> Tensor:
    """A video whose frames depend only on their own pose and the first. Each member draws some."""
    if communicator.size == 1:
        return draw(poses_T44)
    count = len(poses_T44) - 1
    members = communicator.at_most(count)
    video = draw(poses_T44[[0, *(frame + 1 for frame in members.spans(count)[members.rank])]])
    return torch.cat([video[:1], members.gather(video[1:], members.sizes(count), 0)])


def point_cloud_video(
    image: Pixels,
    depth: Depth,
    camera: Camera,
    poses_T44: Pose,
    device: torch.device,
    radius_px: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The image, taken at the first pose, from each: uint8 `[T, H, W, 3]`, and where holes are."""
    radius_px = radius_px or 0.004 * min(camera.width, camera.height)
    image_HW3 = torch.tensor(image).to(device)
    colours_N3 = image_HW3.view(-1, 3) / 127.5 - 1
    depth_HW = _compress_far(torch.tensor(depth).to(device))
    kept_N = _away_from_edges(depth_HW).flatten()
    kept_N &= kept_N.sum() > _LAYERS
    points_N3 = (torch.tensor(camera.rays()).to(device) * depth_HW[..., None]).view(-1, 3)

    frames, holes = [image_HW3], [torch.zeros_like(depth_HW, dtype=torch.bool)]
    moves = torch.tensor(invert(poses_T44[1:]) @ poses_T44[0], dtype=torch.float32).to(device)
    for T_camera_first in moves:
        # Not a matrix product, which a GPU may round to ten bits.
        moved_N3 = (points_N3[:, None] * T_camera_first[:3, :3]).sum(-1) + T_camera_first[:3, 3]
        colour_P3, empty_P = _splat(moved_N3, colours_N3, kept_N, camera, radius_px)
        frames.append(((colour_P3 + 1) / 2 * 255).clamp(0, 255).byte().view_as(image_HW3))
        holes.append(empty_P.view_as(depth_HW))
    return torch.stack(frames), torch.stack(holes)


def _compress_far(depth_HW: Tensor) -> Tensor:
    limit = 8 * depth_HW.median()
    return torch.where(depth_HW > limit, 2 * limit - limit**2 / (depth_HW + 1e-6), depth_HW)


def _away_from_edges(depth_HW: Tensor) -> Tensor:
    near = 1 / (depth_HW + 1e-7)
    near = (near - near.min()) / (near.max() - near.min() + 1e-6)
    near = F.pad(near[None], (1, 1, 1, 1), "replicate")[0]
    across, down = near[:, 2:] - near[:, :-2], near[2:] - near[:-2]
    sobel_x = across[:-2] + 2 * across[1:-1] + across[2:]
    sobel_y = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return torch.exp(-10 * torch.hypot(sobel_x, sobel_y)) >= 0.35


def _splat(
    points_N3: Tensor, colours_N3: Tensor, kept_N: Tensor, camera: Camera, radius_px: float
) -> tuple[Tensor, Tensor]:
    """Blend the nearest discs that cover each pixel, over a background of 0."""
    device, pixels = points_N3.device, camera.width * camera.height
    nearest_first = points_N3[:, 2].argsort(stable=True)
    x, y, z = points_N3[nearest_first].T
    kept_N = kept_N[nearest_first] & (z > 0)

    # Each disc gives a fragment to every pixel of the square around it.
    side = math.ceil(2 * radius_px)
    offsets = torch.arange(side, device=device)

    def span(centre_N: Tensor, size: int) -> tuple[Tensor, Tensor]:
        centre_N = torch.where(kept_N, centre_N - 0.5, -side).clamp(-side, size + side)[:, None]
        cells = (centre_N - radius_px).floor() + 1 + offsets
        inside = (cells >= 0) & (cells < size)
        return cells.int(), torch.where(inside, (cells - centre_N) ** 2, math.inf)

    columns, dx2 = span(x / z * camera.fx + camera.cx, camera.width)
    rows, dy2 = span(y / z * camera.fy + camera.cy, camera.height)
    alpha = (1 - (dy2[:, :, None] + dx2[:, None]) / radius_px**2).flatten()
    pixel = (rows[:, :, None] * camera.width + columns[:, None]).flatten()

    # A stable sort by pixel leaves each pixel's fragments in order of depth.
    pixel, fragments = torch.where(alpha > 0, pixel, pixels).sort(stable=True)
    bounds = torch.searchsorted(pixel, torch.arange(pixels + 1, dtype=pixel.dtype, device=device))
    places_KP = bounds[:-1] + torch.arange(_LAYERS, device=device)[:, None]
    fragment_KP = fragments[places_KP.clamp(max=len(fragments) - 1)]
    alpha_KP = torch.where(places_KP < bounds[1:], alpha[fragment_KP], 0)
    light_KP = F.pad((1 - alpha_KP[:-1]).cumprod(0), (0, 0, 1, 0), value=1)
    colour_KP3 = colours_N3[nearest_first][fragment_KP // side**2]
    return (colour_KP3 * (alpha_KP * light_KP)[..., None]).sum(0), bounds[:-1] == bounds[1:]
