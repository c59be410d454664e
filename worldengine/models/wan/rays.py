"""Camera paths as Plücker rays. Shapes: T video frames, F latent frames, H rows, W columns."""

import torch
from torch import Tensor

from worldengine.arrays import Pose
from worldengine.camera import Camera, invert


def plucker(cameras: Camera | list[Camera], poses_T44: Pose, device: torch.device) -> Tensor:
    """Each pixel's moment and unit direction, `[6, T, H, W]`, in the axes the poses are in."""
    cameras = cameras if isinstance(cameras, list) else [cameras]
    intrinsics = torch.tensor([c.intrinsics for c in cameras], dtype=torch.float32).to(device)
    fx, fy, cx, cy = intrinsics.T[..., None, None]
    x = (torch.arange(cameras[0].width, device=device) + 0.5 - cx) / fx
    y = (torch.arange(cameras[0].height, device=device)[:, None] + 0.5 - cy) / fy
    poses = torch.tensor(poses_T44, dtype=torch.float32).to(device)
    right, down, forward, origin = poses[:, :3].permute(2, 1, 0)[..., None, None]
    direction = (right * x + down * y + forward) * (x * x + y * y + 1).rsqrt()
    return torch.cat([torch.linalg.cross(origin, direction, dim=0), direction])


def packed_rays(
    cameras: Camera | list[Camera], poses_T44: Pose, stride: int, device: torch.device
) -> Tensor:
    """`[1, 6 · stride, F, H, W]`: the rays of the `stride` video frames behind each latent frame.

    A pose that opens a sequence stands alone behind its latent frame.
    """
    rays = plucker(cameras, poses_T44, device)
    if missing := -len(poses_T44) % stride:
        rays = torch.cat([rays[:, :1].expand(-1, missing, -1, -1), rays], 1)
    return torch.unflatten(rays, 1, (-1, stride)).transpose(1, 2).flatten(0, 1)[None]


def relative(poses_T44: Pose, origin: Pose) -> Pose:
    """The weights were trained on paths that start at the identity."""
    return invert(origin) @ poses_T44


def latent_poses(poses_T44: Pose, stride: int) -> Pose:
    """The pose of the last video frame behind each latent frame."""
    return poses_T44[(len(poses_T44) - 1) % stride :: stride]
