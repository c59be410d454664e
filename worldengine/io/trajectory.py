"""Camera paths in the text format of RealEstate10K, CameraCtrl, VideoX-Fun and MagicWorld.

A row has 19 numbers: a timestamp, `fx fy cx cy` as shares of a 16:9 picture, two unused, and a
3×4 world-to-camera matrix. Or it has 25: a 3×3 intrinsic matrix and a 4×4 world-to-camera one.
"""

import re
from dataclasses import dataclass

import numpy as np

from worldengine.arrays import Floats, Pose
from worldengine.camera import Camera, check_rigid, invert
from worldengine.errors import InvalidInput
from worldengine.io.photo import File, read_file


@dataclass(frozen=True)
class Trajectory:
    poses: Pose
    """`[T, 4, 4]`, camera-to-world, relative to the first."""
    intrinsics: Floats
    """`[T, 4]`, as the file's shares."""

    def cameras(self, width: int, height: int) -> list[Camera]:
        """Each pose's camera, for a centre crop of this size."""
        full_width, full_height = _uncropped(width, height)
        scaled_T4 = self.intrinsics * (full_width, full_height, width, height)
        return [Camera(width, height, *row) for row in scaled_T4.tolist()]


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
        if len(row) not in ((len(rows[0]),) if rows else (19, 25)):
            raise InvalidInput(
                f"Line {number} of the trajectory has {len(row)} numbers; "
                "every line needs 19, or every line 25."
            )
        if not np.isfinite(row).all():
            raise InvalidInput(f"Line {number} of the trajectory holds NaN or infinity.")
        rows.append(row)
    if not rows:
        raise InvalidInput("The trajectory has no poses: each is a line of 19 numbers.")
    return parse_rows(np.array(rows))


def parse_rows(rows: Floats) -> Trajectory:
    """From `[T, 19]` or `[T, 25]` numbers."""
    T_camera_world = np.tile(np.eye(4), (len(rows), 1, 1))
    if rows.shape[1] == 25:
        intrinsics_T4 = rows[:, [0, 4, 2, 5]]
        T_camera_world[:] = rows[:, 9:].reshape(-1, 4, 4)
    else:
        intrinsics_T4 = rows[:, 1:5]
        T_camera_world[:, :3] = rows[:, 7:].reshape(-1, 3, 4)
    check_rigid(T_camera_world)
    return Trajectory(T_camera_world[0] @ invert(T_camera_world), intrinsics_T4)


def format_trajectory(poses: Pose, camera: Camera) -> str:
    """The 19-number form, under a title line, since other readers skip the first line."""
    shares = np.divide(
        camera.intrinsics, (*_uncropped(camera.width, camera.height), camera.width, camera.height)
    )
    row = "%d " + " ".join(f"{share:.9g}" for share in shares) + " 0 0" + " %.9g" * 12 + "\n"
    matrices = invert(poses)[:, :3].reshape(-1, 12).tolist()
    return "worldengine\n" + "".join(row % (i, *matrix) for i, matrix in enumerate(matrices))


def _uncropped(width: int, height: int) -> tuple[float, float]:
    return max(width, height * 16 / 9), max(height, width * 9 / 16)


def _is_title(line: str) -> bool:
    """A damaged first pose must be reported, not skipped: a title has few numbers."""
    return len(re.findall(r"(?:^|[\s,;])[-+.]?\d", line)) < 10
