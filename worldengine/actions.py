"""What a walker can ask for, and the camera poses that each request means (paper, eqs. 2-5).

Keys walk level and yaw about the world's up, so roll never builds up.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, Protocol, Self, get_args

import numpy as np
from pydantic import Field, ValidationError, field_validator, model_validator

from worldengine.arrays import Floats, Pose
from worldengine.camera import check_rigid, heading, interpolate, make_pose
from worldengine.errors import InvalidInput
from worldengine.settings import Frozen, validated

WALK_MPS = 1.6
TURN_DPS = 20.0
MAX_PITCH_DEG = 85.0
MAX_ACT_SECONDS = 120
MAX_ACT_POSES = 2000
KEYS = "wsadqerfik"
ONE_ACTION = "Give exactly one action: `keys`, `move` and `turn`, `shot`, `keyframes` or `poses`."

Metres = Annotated[float, Field(ge=-100, le=100)]
Degrees = Annotated[float, Field(ge=-360, le=360)]
Seconds = Annotated[float, Field(gt=0, le=MAX_ACT_SECONDS)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ShotName = Literal["orbit", "dolly", "truck", "crane", "pan", "tilt"]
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
    seconds: Seconds | None = Field(
        None, description="Rounded up to whole steps. Default: one step."
    )
    # Left out of the JSON at its default, so that a request keeps the fingerprint that it had.
    speed: float = Field(
        1,
        gt=0,
        le=10,
        exclude_if=lambda speed: speed == 1,
        description="A multiple of the usual speed, of both walking and turning.",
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
        stride *= self.speed * WALK_MPS / spec.fps / max(float(np.linalg.norm(stride)), 1)
        turn_deg = np.array([axis("d", "a"), axis("i", "k")]) * self.speed * TURN_DPS / spec.fps
        poses = [start]
        for _ in range(frames):
            level = make_pose(yaw_deg=heading(poses[-1])[0] + turn_deg[0] / 2)[:3, :3]
            poses.append(_nudged(poses[-1], level @ stride, *turn_deg))
        return np.stack(poses[1:])


class Move(Frozen):
    """Move and turn evenly, over one step or a given time."""

    move: tuple[Metres, Metres, Metres] = Field(
        (0, 0, 0), description="Metres in camera axes: right, down, forward."
    )
    turn: tuple[Degrees, Degrees] = Field(
        (0, 0), description="Yaw and pitch in degrees; right and up are positive."
    )
    seconds: Seconds | None = Field(
        None,
        exclude_if=lambda seconds: seconds is None,
        description="Spread over this time, rounded up to whole steps. Default: one step.",
    )

    def path(self, start: Pose, frames: int, spec: Cadence) -> Pose:
        return glide(start, start[:3, :3] @ self.move, *self.turn, frames)

    def pieces(self, start: Pose, shares: Floats) -> "list[Move]":
        """The moves from each share of this one to the next, along the same straight line."""
        offset_world, moves = start[:3, :3] @ self.move, []
        for share in np.diff(shares):
            move, turn = start[:3, :3].T @ offset_world * share, np.multiply(self.turn, share)
            moves.append(Move.model_construct(move=tuple(move), turn=tuple(turn)))
            start = _nudged(start, np.zeros(3), *turn)
        return moves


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


class ShotPoses(Poses):
    """One step of a shot. Unlike absolute poses, it heeds `collision`."""


class Shot(Frozen):
    """A camera move that eases in and out."""

    shot: ShotName
    amount: float | None = Field(
        None,
        ge=-1000,
        le=1000,
        description="Degrees for `orbit` and `pan` (to the right) and `tilt` (up); metres for "
        "`dolly` (forward), `truck` (to the right) and `crane` (up). Default: suits the scene.",
    )
    seconds: Seconds = Field(3, description="Rounded up to whole steps.")
    target: tuple[Fraction, Fraction] | None = Field(
        None,
        description="The point that an `orbit` or a `dolly` keeps in its place in the picture, as "
        "shares of the frame from its left and top. Default: the centre.",
    )

    @model_validator(mode="after")
    def _has_use_for_target(self) -> Self:
        if self.target and self.shot not in ("orbit", "dolly"):
            raise ValueError(f"A {self.shot} has no target. Leave it out, or use orbit or dolly.")
        return self


@dataclass(frozen=True)
class AimedShot:
    """A `Shot` with all that depends on the scene settled."""

    shot: ShotName
    amount: float
    seconds: float
    target_m: tuple[float, float, float]
    """In the axes of the camera at the start."""

    def poses(self, start: Pose, frames: int) -> Pose:
        amounts = self.amount * np.sin(np.pi / 2 * np.arange(1, frames + 1) / frames) ** 2
        return np.stack([self._after(start, amount) for amount in amounts])

    def _after(self, start: Pose, amount: float) -> Pose:
        to_target, still = start[:3, :3] @ self.target_m, np.zeros(3)
        match self.shot:
            case "orbit":
                turn = make_pose(yaw_deg=-amount)[:3, :3]
                return _nudged(start, to_target - turn @ to_target, -amount, 0)
            case "dolly":
                return _nudged(start, amount * to_target / np.linalg.norm(to_target), 0, 0)
            case "truck":
                return _nudged(start, amount * start[:3, 0], 0, 0)
            case "crane":
                return _nudged(start, np.array([0, -amount, 0]), 0, 0)
            case "pan":
                return _nudged(start, still, amount, 0)
            case "tilt":
                return _nudged(start, still, 0, amount)


class TimedPose(Frozen):
    seconds: Seconds = Field(description="From the start of the act.")
    pose: Matrix = Field(description="Camera-to-world 4×4.")


class Keyframes(Frozen):
    """A smooth path from the current pose through others, which starts and ends at rest."""

    keyframes: list[TimedPose] = Field(
        min_length=1,
        max_length=MAX_ACT_POSES,
        description="In order of time. The last is held to fill the last step.",
    )

    @field_validator("keyframes")
    @classmethod
    def _in_order(cls, keyframes: list[TimedPose]) -> list[TimedPose]:
        check_rigid(np.array([keyframe.pose for keyframe in keyframes]))
        if (early := np.diff([0, *(keyframe.seconds for keyframe in keyframes)]) < 1e-3).any():
            raise ValueError(f"Keyframe {early.argmax()} must come later than the one before it.")
        return keyframes

    @property
    def seconds(self) -> float:
        return self.keyframes[-1].seconds

    def poses(self, start: Pose, frames: int, fps: int) -> Pose:
        poses = np.array([start, *(keyframe.pose for keyframe in self.keyframes)])
        seconds = np.array([0, *(keyframe.seconds for keyframe in self.keyframes)])
        return interpolate(poses, seconds, np.arange(1, frames + 1) / fps, smooth=True)


Action = Keys | Move | Poses | Shot | Keyframes
StepAction = Keys | Move | Poses
"""The kinds that one step is made from."""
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


def split(
    action: StepAction | Keyframes | AimedShot,
    spec: Cadence,
    steps_done: int,
    start: Pose | None = None,
) -> list[StepAction]:
    """The one-step actions that make up `action`, which begins at `start` or else the photo."""
    start = np.eye(4) if start is None else start
    ends = _step_ends(action, spec, steps_done)
    if isinstance(action, Poses):
        return [type(action).model_construct(poses=action.poses[a:b]) for a, b in pairwise(ends)]
    if isinstance(action, Keys | Move) and action.seconds is None:
        return [action]
    match action:
        case Keys():
            return [action.model_copy(update={"seconds": None})] * (len(ends) - 1)
        case Move():
            return [*action.pieces(start, np.divide(ends, ends[-1]))]
        case Keyframes():
            whole = Poses.model_construct(poses=action.poses(start, ends[-1], spec.fps).tolist())
        case AimedShot():
            whole = ShotPoses.model_construct(poses=action.poses(start, ends[-1]).tolist())
    return split(whole, spec, steps_done)


def count_steps(action: Action, spec: Cadence, steps_done: int) -> int:
    return len(_step_ends(action, spec, steps_done)) - 1


def _step_ends(action: Action | AimedShot, spec: Cadence, steps_done: int) -> list[int]:
    """0, and then how many frames have been made after each of the action's steps."""
    frames = len(action.poses) if isinstance(action, Poses) else (action.seconds or 0) * spec.fps
    ends = [0, spec.frames_in(steps_done + 1)]
    while ends[-1] < round(frames, 6):
        ends.append(ends[-1] + spec.frames_in(steps_done + len(ends)))
    return ends


def whole_path(path_T44: Pose) -> Poses:
    """A path of any length whose first pose is the photo's."""
    if len(path_T44) < 2:
        raise InvalidInput("The path has only the photo's own pose; give at least two.")
    return Poses.model_construct(poses=path_T44[1:].tolist())


def along(path_T44: Pose, spec: Cadence) -> list[StepAction]:
    return split(whole_path(path_T44), spec, 0)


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
