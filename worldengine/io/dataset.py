"""A walk as a dataset for other tools: each frame with its depth, mask and pose."""

import json
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Floats, Mask, Pixels, Pose
from worldengine.camera import Camera, invert, to_quaternions
from worldengine.io.photo import encode_png
from worldengine.io.ply import to_ply
from worldengine.io.trajectory import format_tum

MAX_POINTS = 100_000

NamedFiles = dict[str, bytes]

_OPENGL_AXES = np.diag([1.0, -1, -1, 1])


def frame_files(number: int, image: Pixels, depth: Depth, seen: Mask) -> NamedFiles:
    files = encode_png(image), encode_png(millimetres(depth)), encode_png(seen * np.uint8(255))
    return dict(zip(_paths(number), files, strict=True))


def millimetres(depth: Depth) -> NDArray[np.uint16]:
    """What lies beyond 65.5 m, as the sky does, becomes 0: unknown."""
    return np.where(depth < 65.534, np.rint(depth * 1000), 0).astype(np.uint16)


def point_files(xyz_N3: Floats, rgb_N3: Pixels) -> NamedFiles:
    """The points that Gaussian splatting starts from, for nerfstudio and for COLMAP."""
    near_N = np.linalg.norm(xyz_N3, axis=1) < 1000  # the sky would set the scale of the scene
    xyz_N3, rgb_N3 = xyz_N3[near_N], rgb_N3[near_N]
    rows = np.column_stack([np.arange(len(xyz_N3)) + 1, xyz_N3, rgb_N3]).tolist()
    lines = "".join("%d %.4f %.4f %.4f %d %d %d 0\n" % tuple(row) for row in rows)  # noqa: UP031
    ply = to_ply(xyz_N3, rgb_N3, np.zeros(len(xyz_N3), bool))
    return {"points.ply": ply, "sparse/0/points3D.txt": lines.encode()}


def camera_files(poses: Pose, camera: Camera, fps: int) -> Iterator[NamedFiles]:
    """One at a time, since each grows with the walk."""
    (width, height), (fx, fy, cx, cy) = (camera.width, camera.height), camera.intrinsics
    ours = {"width": width, "height": height, "K": camera.matrix.tolist(), "units": "metres"}
    keys = "image", "depth", "mask", "camera_to_world"
    yield {"cameras.json": _index(ours | {"fps": fps}, keys, poses)}

    lens = {"w": width, "h": height, "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}
    nerfstudio = {"camera_model": "OPENCV", **lens, "ply_file_path": "points.ply"}
    keys = "file_path", "depth_file_path", "mask_path", "transform_matrix"
    yield {"transforms.json": _index(nerfstudio, keys, poses @ _OPENGL_AXES)}

    yield {
        "sparse/0/cameras.txt": f"1 PINHOLE {width} {height} {fx} {fy} {cx} {cy}\n".encode(),
        "sparse/0/images.txt": "".join(_colmap_images(invert(poses))).encode(),
        "trajectory.tum": format_tum(poses, fps).encode(),
    }


def _name(number: int) -> str:
    return f"{number:06}.png"


def _paths(number: int) -> list[str]:
    return [f"{folder}/{_name(number)}" for folder in ("images", "depth", "masks")]


def _index(shared: object, keys: Iterable[str], poses: Pose) -> bytes:
    """A JSON object with `frames` added, one in each line."""
    frames = (
        json.dumps(dict(zip(keys, [*_paths(number), pose.round(9).tolist()], strict=True)))
        for number, pose in enumerate(poses)
    )
    return (json.dumps(shared)[:-1] + ', "frames": [\n' + ",\n".join(frames) + "\n]}\n").encode()


def _colmap_images(T_camera_world: Pose) -> Iterator[str]:
    """An image's second line lists its keypoints, of which there are none."""
    rows = np.hstack([np.roll(to_quaternions(T_camera_world), 1, 1), T_camera_world[:, :3, 3]])
    for number, row in enumerate(rows):
        yield f"{number + 1} {' '.join(f'{value:.9g}' for value in row)} 1 {_name(number)}\n\n"
