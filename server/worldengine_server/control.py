"""Live control: plan each step toward where the walker is heading."""

from typing import Annotated

import numpy as np
from pydantic import Field, field_validator

from worldengine.actions import MAX_PITCH_DEG, Degrees, Matrix, Metres, glide
from worldengine.arrays import Pose
from worldengine.camera import check_rigid, heading
from worldengine.family import ModelSpec
from worldengine.settings import Frozen

_SAME_POSE = 1e-3  # a millimetre, or 0.06°


class Control(Frozen):
    """Where the walker is and how it moves. Each control replaces the one before.

    A control reaches one step past its pose and no further, so a world whose walker falls
    silent stops by itself.
    """

    number: Annotated[int, Field(ge=0, lt=2**53)] = Field(
        description="Repeated in the steps that answer this control."
    )
    pose: Matrix = Field(description="The target: camera-to-world 4×4. Its roll is ignored.")
    velocity: tuple[Metres, Metres, Metres] = Field(
        (0, 0, 0), description="Metres a second, in world axes."
    )
    turn: tuple[Degrees, Degrees] = Field(
        (0, 0), description="Yaw and pitch in degrees a second; right and up are positive."
    )

    @field_validator("pose")
    @classmethod
    def _rigid(cls, pose: Matrix) -> Matrix:
        check_rigid(np.array([pose]))
        return pose


def plan_step(pose: Pose, control: Control, spec: ModelSpec, frames: int) -> Pose | None:
    """One step from `pose` to where the walker will be when it ends; None if it is there."""
    seconds = frames / spec.fps
    target = np.array(control.pose)

    offset = target[:3, 3] + np.multiply(control.velocity, seconds) - pose[:3, 3]
    reach_m = spec.top_speed_mps * seconds
    offset *= reach_m / max(float(np.linalg.norm(offset)), reach_m)

    yaw, pitch = np.add(heading(target), np.multiply(control.turn, seconds))
    yaw_now, pitch_now = heading(pose)
    limit = max(MAX_PITCH_DEG, abs(pitch_now))
    turn = (yaw - yaw_now + 180) % 360 - 180, np.clip(pitch, -limit, limit) - pitch_now
    reach_deg = spec.top_turn_dps * seconds
    yaw_deg, pitch_deg = np.clip(turn, -reach_deg, reach_deg)

    poses = glide(pose, offset, yaw_deg, pitch_deg, frames)
    return poses if moves(pose, poses) else None


def moves(pose: Pose, poses: Pose) -> bool:
    """Whether `poses` lead away from `pose`. A path that a wall has cut short may not."""
    return bool(np.abs(poses[-1] - pose).max() > _SAME_POSE)
