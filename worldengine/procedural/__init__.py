"""Seeded worlds with exact depth and poses, for training, tests and the sample scene.

    rgb, depth = photograph(7, Camera.centred(832, 480), make_pose(yaw_deg=10), kind="street")

The first camera stands at the origin, 1.6 m above level ground.
"""

import torch

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.procedural.layouts import EYE_M, KINDS, Kind, Layout, lay_out
from worldengine.procedural.raycast import SKY_M, Stage, View

__all__ = ["EYE_M", "KINDS", "SKY_M", "Kind", "Layout", "Stage", "View", "lay_out", "photograph"]


def photograph(
    seed: int,
    camera: Camera,
    pose: Pose | None = None,
    *,
    kind: Kind | None = None,
    door: float = 0.0,
    supersample: int = 1,
    device: str = "cpu",
) -> tuple[Pixels, Depth]:
    """One view of one world. `door` says how far a room's door is open, from 0 to 1."""
    stage = Stage.of([lay_out(seed, kind)], device).opened(torch.tensor([door], device=device))
    pose_144 = (torch.eye(4) if pose is None else torch.tensor(pose)).float().to(device)[None]
    view = stage.render(camera, pose_144, supersample)
    return (view.colour[0] * 255).round().byte().cpu().numpy(), view.depth[0].cpu().numpy()
