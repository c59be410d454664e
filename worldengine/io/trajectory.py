"""Camera paths as text, a pose in each line. How many numbers a line has tells the format:

8   TUM: seconds, the position, and the rotation as `qx qy qz qw`
12  KITTI: a 3×4 camera-to-world matrix
16  a 4×4 camera-to-world matrix
19  RealEstate10K: microseconds, `fx fy cx cy` as shares, two unused, a 3×4 world-to-camera matrix
25  a 3×3 intrinsic matrix as shares, and a 4×4 world-to-camera matrix
"""

import math
import re
from dataclasses import dataclass

import numpy as np

from worldengine.arrays import Floats, Pose
from worldengine.camera import (
    Camera,
    check_rigid,
    from_quaternions,
    interpolate,
    invert,
    to_quaternions,
)
from worldengine.errors import InvalidInput
from worldengine.io.photo import File, read_file

MAX_STAMPED_SECONDS = 3600

_LENGTHS = 8, 12, 16, 19, 25
_ANY_LENGTH = "8 (TUM), 12 (KITTI), 16, 19 (RealEstate10K) or 25"
_SAME_LENS = 1.02


@dataclass(frozen=True)
class Trajectory:
    poses: Pose
    """`[T, 4, 4]`, camera-to-world, relative to the first."""
    intrinsics: Floats | None = None
    """`[T, 4]`, as the file's shares."""
    seconds: Floats | None = None
    """`[T]`: the timestamps, from 0."""
    timed: bool = False
    """Whether the format's lines are moments, as TUM's are, and not frames."""

    def cameras(self, width: int, height: int) -> list[Camera]:
        """Each pose's camera, for a centre crop of this size."""
        if self.intrinsics is None or self.intrinsics[0, :2].min() <= 0:
            return [Camera.centred(width, height)] * len(self.poses)
        # Pixels are square, so the two shares of the focal length tell the picture's shape.
        shape = self.intrinsics[0, 1] / self.intrinsics[0, 0]
        shape = 16 / 9 if math.isclose(shape, 16 / 9, rel_tol=0.01) else shape
        uncropped = max(width, height * shape), max(height, width / shape)
        scaled_T4 = self.intrinsics * (*uncropped, width, height)
        return [Camera(width, height, *row) for row in scaled_T4.tolist()]

    def path(self, fps: int, timestamps: bool | None = None) -> Pose:
        """The photo's pose, and then one for each frame of a video.

        That is one for each line, or with `timestamps` the pose at each frame's moment.
        """
        if self._zoom > _SAME_LENS and np.allclose(self.poses, np.eye(4), atol=1e-4):
            raise InvalidInput(
                f"The trajectory only zooms ({self._zoom:.2g} times), and a world keeps one focal "
                "length. Move the camera instead, as the `dolly` shot does."
            )
        if not (self.timed if timestamps is None else timestamps):
            return self.poses
        seconds, first = np.unique(self._checked_seconds(fps), return_index=True)
        frames = math.ceil(round(seconds[-1] * fps, 2))
        return interpolate(self.poses[first], seconds, np.arange(frames + 1) / fps)

    def warnings(self, fps: int, timestamps: bool | None = None) -> list[str]:
        """What the file says and `path` does not follow."""
        said, played = [], (len(self.poses) - 1) / fps
        if self._zoom > _SAME_LENS:
            said.append(
                f"The trajectory zooms ({self._zoom:.2g} times), and a world keeps one focal "
                "length, so only its poses are followed."
            )
        if self.seconds is not None and not self.timed and timestamps is None:
            stamped = self.seconds[-1]
            if stamped >= 1 / fps and not math.isclose(stamped, played, rel_tol=0.1):
                said.append(
                    f"Each line of the trajectory is one frame, so it takes {played:.3g} s. "
                    f"Its timestamps span {stamped:.3g} s; the option `timestamps` follows them."
                )
        return said

    @property
    def _zoom(self) -> float:
        focal_T = np.ones(1) if self.intrinsics is None else self.intrinsics[:, 0]
        return float(focal_T.max() / focal_T.min()) if focal_T.min() > 0 else 1

    def _checked_seconds(self, fps: int) -> Floats:
        if self.seconds is None:
            raise InvalidInput("The trajectory's format has no timestamps to follow.")
        if (back_T := np.diff(self.seconds) < 0).any():
            raise InvalidInput(f"Pose {back_T.argmax() + 1} is stamped before the one above it.")
        if not 0.5 / fps <= self.seconds[-1] <= MAX_STAMPED_SECONDS:
            raise InvalidInput(
                f"The trajectory's timestamps span {self.seconds[-1]:.3g} s, and must span from a "
                "frame to an hour. TUM's are seconds, and RealEstate10K's are microseconds."
            )
        return self.seconds


def read_trajectory(source: File) -> Trajectory:
    """Read every pose. A title, such as the video's URL, may stand above them."""
    try:
        text = read_file(source, "trajectory").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput("The trajectory is not UTF-8 text. Save it as UTF-8.") from None
    rows: list[list[float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words or (not rows and _is_title(line)):
            continue
        try:
            row = [float(word) for word in words]
        except ValueError as error:
            raise InvalidInput(
                f"Line {number} of the trajectory: {str(error)[:80]}. "
                "Separate numbers by spaces, and write decimals with a point."
            ) from None
        if len(row) not in ((len(rows[0]),) if rows else _LENGTHS):
            raise InvalidInput(
                f"Line {number} of the trajectory has {len(row)} numbers; "
                f"every line needs the same, of {_ANY_LENGTH}."
            )
        if not np.isfinite(row).all():
            raise InvalidInput(f"Line {number} of the trajectory holds NaN or infinity.")
        rows.append(row)
    if not rows:
        raise InvalidInput(f"The trajectory has no poses: each is a line of {_ANY_LENGTH} numbers.")
    return parse_rows(np.array(rows))


def parse_rows(rows: Floats) -> Trajectory:
    """From a row of numbers for each pose."""
    length, matrices = rows.shape[1], np.tile(np.eye(4), (len(rows), 1, 1))
    intrinsics_T4, seconds_T = None, None
    if length == 8:
        if (skewed_T := np.abs(np.linalg.norm(rows[:, 4:], axis=1) - 1) > 0.01).any():
            raise InvalidInput(
                f"Pose {skewed_T.argmax()} does not end in a unit quaternion. "
                "TUM's order is: seconds, x y z, qx qy qz qw."
            )
        matrices, seconds_T = from_quaternions(rows[:, 1:4], rows[:, 4:]), rows[:, 0] - rows[0, 0]
    else:
        held = 3 if length in (12, 19) else 4
        matrices[:, :held] = rows[:, -4 * held :].reshape(-1, held, 4)
    if length < 19:
        matrices[:, :3, 3] -= matrices[0, :3, 3]  # map coordinates lie far from their origin
        check_rigid(matrices)
        return Trajectory(invert(matrices[0]) @ matrices, None, seconds_T, timed=length == 8)
    if length == 19:
        intrinsics_T4, seconds_T = rows[:, 1:5], (rows[:, 0] - rows[0, 0]) / 1e6
    else:
        intrinsics_T4 = rows[:, [0, 4, 2, 5]]
    check_rigid(matrices)
    return Trajectory(matrices[0] @ invert(matrices), intrinsics_T4, seconds_T)


def format_trajectory(poses: Pose, camera: Camera) -> str:
    """The 19-number form, under a title line, since other readers skip the first line."""
    shares = np.divide(camera.intrinsics, (camera.width, camera.height) * 2)
    row = "%d " + " ".join(f"{share:.9g}" for share in shares) + " 0 0" + " %.9g" * 12 + "\n"
    matrices = invert(poses)[:, :3].reshape(-1, 12).tolist()
    return "worldengine\n" + "".join(row % (i, *matrix) for i, matrix in enumerate(matrices))


def format_tum(poses: Pose, fps: int) -> str:
    seconds_T = np.arange(len(poses)) / fps
    rows = np.column_stack([seconds_T, poses[:, :3, 3], to_quaternions(poses)]).tolist()
    row = "%.6f" + " %.9g" * 7 + "\n"
    return "# timestamp tx ty tz qx qy qz qw\n" + "".join(row % tuple(values) for values in rows)


def _is_title(line: str) -> bool:
    """A damaged first pose must be reported, not skipped: a title has few numbers."""
    numbers = len(re.findall(r"(?:^|[\s,;])[-+.]?\d", line))
    return numbers < (10 if line.lstrip()[0].isalpha() else 5)
