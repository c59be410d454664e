"""What a walker can ask for, and the camera poses that each request means (paper, eqs. 2-5).

Keys walk level and yaw about the world's up, so roll never builds up.
"""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Annotated, Any, Protocol, get_args

import numpy as np
from pydantic import Field, ValidationError, field_validator

from worldengine.arrays import Floats, Pose
from worldengine.camera import check_rigid, heading, make_pose
from worldengine.errors import InvalidInput
from worldengine.settings import Frozen, validated

WALK_MPS = 1.6
TURN_DPS = 20.0
MAX_PITCH_DEG = 85.0
MAX_ACT_SECONDS = 120
MAX_ACT_POSES = 2000
KEYS = "wsadqerfik"
ONE_ACTION = "Give exactly one action: `keys`, `move` and `turn`, or `poses`."

Metres = Annotated[float, Field(ge=-100, le=100)]
Degrees = Annotated[float, Field(ge=-360, le=360)]
Row = tuple[float, float, float, float]
Matrix = tuple[Row, Row, Row, Row]


class Cadence(Protocol):
    """How a model divides time into steps. Every `ModelSpec` is one."""

    @property
    def fps(self) -> int: ...

    def frames_in(self, step_number: int) -> int: ...


class Keys(Frozen):
    """Hold keys: 1.6 m/s and 20°/s."""

    keys: str = Field(
        max_length=32,
        description="`w` `s` forward and back, `a` `d` turn, `q` `e` step sideways, `r` `f` rise "
        "and sink, `i` `k` look up and down. Any combination; none stands still.",
    )
    seconds: float | None = Field(
        None, gt=0, le=MAX_ACT_SECONDS, description="Rounded up to whole steps. Default: one step."
    )

    @field_validator("keys")
    @classmethod
    def _known(cls, keys: str) -> str:
        if unknown := sorted(set(keys.lower()) - set(KEYS)):
            raise ValueError(f"Unknown key {unknown[0]!r}. Use any of {' '.join(KEYS)}.")
        return keys.lower()

    def path(self, start: Pose, frames: int, spec: Cadence) -> Pose:
        def axis(plus: str, minus: str) -> int:
            return (plus in self.keys) - (minus in self.keys)

        stride = np.array([axis("e", "q"), axis("f", "r"), axis("w", "s")], float)
        stride *= WALK_MPS / spec.fps / max(float(np.linalg.norm(stride)), 1)
        turn_deg = np.array([axis("d", "a"), axis("i", "k")]) * TURN_DPS / spec.fps
        poses = [start]
        for _ in range(frames):
            level = make_pose(yaw_deg=heading(poses[-1])[0] + turn_deg[0] / 2)[:3, :3]
            poses.append(_nudged(poses[-1], level @ stride, *turn_deg))
        return np.stack(poses[1:])


class Move(Frozen):
    """Move and turn evenly over one step."""

    move: tuple[Metres, Metres, Metres] = Field(
        (0, 0, 0), description="Metres in camera axes: right, down, forward."
    )
    turn: tuple[Degrees, Degrees] = Field(
        (0, 0), description="Yaw and pitch in degrees; right and up are positive."
    )

    def path(self, start: Pose, frames: int, spec: Cadence) -> Pose:
        return glide(start, start[:3, :3] @ self.move, *self.turn, frames)


class Poses(Frozen):
    """Follow a path."""

    poses: list[Matrix] = Field(
        min_length=1,
        max_length=MAX_ACT_POSES,
        description="Camera-to-world 4×4, one for each frame, without the current pose. "
        "The last is held to fill the last step.",
    )

    @field_validator("poses", mode="wrap")
    @classmethod
    def _rigid(cls, given: object, parse: Callable[[object], list[Matrix]]) -> list[Matrix]:
        try:
            poses = parse(given)
        except ValidationError as error:
            if not (where := error.errors()[0]["loc"]):
                raise
            raise ValueError(
                f"Pose {where[0]} is not 4×4 finite numbers (no NaN). Give a list of such matrices."
            ) from None
        check_rigid(np.array(poses))
        return poses

    @classmethod
    def of(cls, poses_T44: Pose) -> "Poses":
        return validated(cls, {"poses": poses_T44.tolist()})

    def path(self, start: Pose, frames: int, spec: Cadence) -> Pose:
        if len(self.poses) > frames:
            raise InvalidInput(f"This step has {frames} frames; use `act` for a longer path.")
        return np.array(self.poses + self.poses[-1:] * (frames - len(self.poses)))


Action = Keys | Move | Poses
ActionLike = Action | str | Mapping[str, Any]


def parse_action(action: ActionLike) -> Action:
    """An action from itself, from its keys or from its JSON form."""
    if isinstance(action, Action):
        return action
    fields = {"keys": action} if isinstance(action, str) else action
    if kind := kind_of(fields):
        return validated(kind, fields)
    raise InvalidInput(ONE_ACTION)


def kind_of(fields: Mapping[str, Any]) -> type[Action] | None:
    """The one kind of action that these fields name. `seconds` alone names none."""
    named = fields.keys() - {"seconds"}
    kinds = [kind for kind in get_args(Action) if named & kind.model_fields.keys()]
    return kinds[0] if len(kinds) == 1 else None


def split(action: Action, spec: Cadence, steps_done: int) -> list[Action]:
    """The one-step actions that make up `action`."""
    if isinstance(action, Poses):
        frames = float(len(action.poses))
    elif isinstance(action, Keys) and action.seconds:
        frames = round(action.seconds * spec.fps, 6)
    else:
        return [action]
    steps: list[Action] = []
    first = 0
    for number in count(steps_done + 1):
        end = first + spec.frames_in(number)
        if isinstance(action, Poses):
            steps.append(Poses.model_construct(poses=action.poses[first:end]))
        else:
            steps.append(Keys(keys=action.keys))
        if (first := end) >= frames:
            break
    return steps


def along(path_T44: Pose, spec: Cadence) -> list[Action]:
    """The one-step actions for a whole path, of any length, whose first pose is the photo's."""
    if len(path_T44) < 2:
        raise InvalidInput("The path has only the photo's own pose; give at least two.")
    return split(Poses.model_construct(poses=path_T44[1:].tolist()), spec, 0)


def glide(start: Pose, offset_world: Floats, yaw_deg: float, pitch_deg: float, frames: int) -> Pose:
    """`frames` evenly spaced poses after `start`."""
    shares = np.arange(1, frames + 1) / frames
    return np.stack([_nudged(start, offset_world * s, yaw_deg * s, pitch_deg * s) for s in shares])


def _nudged(pose: Pose, offset_world: Floats, yaw_deg: float, pitch_deg: float) -> Pose:
    yaw_now, pitch_now = heading(pose)
    limit = max(MAX_PITCH_DEG, abs(pitch_now))
    pitch = float(np.clip(pitch_now + pitch_deg, -limit, limit))
    turn = (
        make_pose(yaw_deg=yaw_now + yaw_deg, pitch_deg=pitch)
        @ make_pose(yaw_deg=yaw_now, pitch_deg=pitch_now).T
    )
    nudged = pose.copy()
    if yaw_deg or pitch_deg:
        nudged[:3, :3] = turn[:3, :3] @ pose[:3, :3]
    nudged[:3, 3] += offset_world
    return nudged
