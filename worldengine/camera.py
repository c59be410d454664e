"""Pinhole cameras and rigid poses.

Axes are OpenCV's: x right, y down, z forward. The centre of pixel (column, row) is at
(column + 0.5, row + 0.5).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from worldengine.arrays import Floats, Pose
from worldengine.errors import InvalidInput

DEFAULT_FOCAL = 0.532139961
"""The released models' focal length, as a share of a 16:9 picture's width."""

MAX_DISTANCE_M = 100_000.0
_RIGID_TOLERANCE = 2e-3  # passes matrices printed with four decimals


@dataclass(frozen=True)
class Camera:
    """Intrinsics in pixels, with the picture size that they refer to."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def centred(cls, width: int, height: int, focal_px: float | None = None) -> Self:
        focal_px = focal_px or DEFAULT_FOCAL * max(width, height * 16 / 9)
        return cls(width, height, focal_px, focal_px, width / 2, height / 2)

    @property
    def intrinsics(self) -> tuple[float, float, float, float]:
        return self.fx, self.fy, self.cx, self.cy

    @property
    def matrix(self) -> Floats:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def resized(self, width: int, height: int) -> "Camera":
        """The same field of view in another number of pixels."""
        x, y = width / self.width, height / self.height
        return Camera(width, height, self.fx * x, self.fy * y, self.cx * x, self.cy * y)

    def rays(self) -> Floats:
        """`[H, W, 3]`: each pixel's point at depth 1."""
        rays_HW3 = np.ones((self.height, self.width, 3), np.float32)
        rays_HW3[..., 0] = (np.arange(self.width) + 0.5 - self.cx) / self.fx
        rays_HW3[..., 1] = ((np.arange(self.height) + 0.5 - self.cy) / self.fy)[:, None]
        return rays_HW3

    def project(self, points_camera_N3: Floats) -> Floats:
        """Pixel coordinates `[N, 2]`; meaningless for points behind the camera."""
        depth_N1 = np.maximum(points_camera_N3[..., 2:], 1e-6)
        slopes_N2 = points_camera_N3[..., :2] / depth_N1
        return np.asarray(slopes_N2 * (self.fx, self.fy) + (self.cx, self.cy))


def make_pose(
    position: Floats | tuple[float, float, float] = (0, 0, 0),
    yaw_deg: float = 0,
    pitch_deg: float = 0,
) -> Pose:
    """A camera with no roll. Right and up are positive."""
    yaw, pitch = np.radians([yaw_deg, pitch_deg])
    turn = [[np.cos(yaw), 0, np.sin(yaw)], [0, 1, 0], [-np.sin(yaw), 0, np.cos(yaw)]]
    tilt = [[1, 0, 0], [0, np.cos(pitch), -np.sin(pitch)], [0, np.sin(pitch), np.cos(pitch)]]
    pose = np.eye(4)
    pose[:3, :3] = np.array(turn) @ np.array(tilt)
    pose[:3, 3] = position
    return pose


def heading(pose: Pose) -> tuple[float, float]:
    """Yaw and pitch of the view direction, in degrees: the inverse of `make_pose`."""
    x, y, z = pose[:3, 2]
    return float(np.degrees(np.arctan2(x, z))), float(np.degrees(np.arctan2(-y, np.hypot(x, z))))


def invert(pose: Pose) -> Pose:
    return np.linalg.inv(pose).astype(np.float64)


def transform(T_to_from: Pose, points_N3: Floats) -> Floats:
    return points_N3 @ T_to_from[:3, :3].T + T_to_from[:3, 3]


def to_quaternions(poses_T44: Pose) -> Floats:
    """`[T, 4]`: the rotations as x, y, z, w."""
    from scipy.spatial.transform import Rotation  # slow to import, and few processes need it

    return np.asarray(Rotation.from_matrix(poses_T44[:, :3, :3]).as_quat())


def from_quaternions(positions_T3: Floats, quaternions_T4: Floats) -> Pose:
    from scipy.spatial.transform import Rotation

    poses = np.tile(np.eye(4), (len(positions_T3), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.from_quat(quaternions_T4).as_matrix(), positions_T3
    return poses


def interpolate(poses_T44: Pose, seconds_T: Floats, at: Floats, smooth: bool = False) -> Pose:
    """The poses `at` other moments; past the ends, the first or the last.

    A `smooth` path starts and ends at rest, has no corner, and never overshoots a pose.
    """
    from scipy.interpolate import PchipInterpolator
    from scipy.spatial.transform import Rotation, Slerp

    at, turns_T4 = at.clip(seconds_T[0], seconds_T[-1]), to_quaternions(poses_T44)
    if not smooth:
        positions_3T = [np.interp(at, seconds_T, axis) for axis in poses_T44[:, :3, 3].T]
        turns_T4 = Slerp(seconds_T, Rotation.from_quat(turns_T4))(at).as_quat()
        return from_quaternions(np.transpose(positions_3T), turns_T4)
    # Of a rotation's two quaternions, the one nearer to the last turns the short way.
    turns_T4[1:] *= np.cumprod(np.copysign(1, (turns_T4[1:] * turns_T4[:-1]).sum(1)))[:, None]
    resting_T7 = np.pad(np.hstack([poses_T44[:, :3, 3], turns_T4]), ((1, 1), (0, 0)), "edge")
    path_T7 = PchipInterpolator([seconds_T[0] - 1, *seconds_T, seconds_T[-1] + 1], resting_T7)(at)
    return from_quaternions(path_T7[:, :3], path_T7[:, 3:])


def check_rigid(poses_T44: Pose) -> None:
    """Refuse the first pose that is not a finite rotation and translation."""

    def refuse(faulty_T: np.typing.ArrayLike, fault: str) -> None:
        if np.any(faulty_T):
            raise InvalidInput(f"Pose {np.argmax(faulty_T)} {fault}.")

    refuse(~np.isfinite(poses_T44).all((1, 2)), "holds NaN or infinity")
    refuse(
        np.abs(poses_T44).max((1, 2)) > MAX_DISTANCE_M,
        f"is over {MAX_DISTANCE_M / 1000:.0f} km from the start; give metres",
    )
    refuse(
        np.abs(poses_T44[:, 3] - (0, 0, 0, 1)).max(1) > _RIGID_TOLERANCE,
        "is not rigid: its last row must be 0, 0, 0, 1 (is it transposed?)",
    )
    R_T33 = poses_T44[:, :3, :3]
    refuse(
        np.abs(R_T33 @ R_T33.mT - np.eye(3)).max((1, 2)) > _RIGID_TOLERANCE,
        "is not rigid: its rotation scales or shears",
    )
    refuse(np.linalg.det(R_T33) < 0, "is not rigid: it mirrors; use right-handed OpenCV axes")
