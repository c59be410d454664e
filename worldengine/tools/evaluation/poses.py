"""What COLMAP finds in frames: their poses, to compare with those asked for, and kept shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pycolmap
from PIL import Image
from scipy.spatial.transform import Rotation

from worldengine.arrays import Floats, Pixels, Pose
from worldengine.camera import Camera, invert

MAX_VIEWS = 16
"""EgoSim sums its errors over clips of 16 frames."""

_STANDING_M = 1e-3
_MIN_MATCHES = 15
_MAX_ERROR_PX = 1.5
_CELLS_ACROSS = 12


@dataclass(frozen=True)
class CameraError:
    rotation_rad: float
    """RotErr: the angles between asked and recovered rotations, summed over the views."""
    translation_m: float | None
    """TransErr: the distances between positions, summed. None where the camera only turns."""
    recovered: Pose
    """In the scale of the poses asked for."""


def camera_error(frames: Pixels, poses: Pose, camera: Camera) -> CameraError | None:
    """How far `frames` stray from `poses`, or None if not every view can be placed."""
    views = np.linspace(0, len(frames) - 1, min(len(frames), MAX_VIEWS)).round().astype(int)
    recovered = recover(frames[views], camera, moving=_moves(poses))
    return None if recovered is None else compare(poses[views], recovered)


def compare(asked: Pose, recovered: Pose) -> CameraError:
    """Both paths start at the identity. Only scale is aligned, so a wrong direction shows."""
    asked, recovered = invert(asked[0]) @ asked, invert(recovered[0]) @ recovered
    turns = Rotation.from_matrix(recovered[:, :3, :3] @ asked[:, :3, :3].mT)
    translation_m = None
    if _moves(asked):
        wanted_T3, found_T3 = asked[:, :3, 3], recovered[:, :3, 3]
        found_T3 *= np.linalg.norm(wanted_T3) / (np.linalg.norm(found_T3) or 1)
        translation_m = float(np.linalg.norm(found_T3 - wanted_T3, axis=1).sum())
    return CameraError(float(turns.magnitude().sum()), translation_m, recovered)


def recover(frames: Pixels, camera: Camera, moving: bool) -> Pose | None:
    """Poses up to scale. Without parallax there is no structure, so only rotations are found."""
    with _database(frames, camera) as (database, names):
        return _mapped(database, names) if moving else _turned(database, names, camera)


def shapes_kept(photo: Pixels, view: Pixels, camera: Camera) -> float | None:
    """Of the photo's cells that hold features, the share in which one is found again in `view`.

    SIFT finds a feature again after a shift, a turn or a zoom, but not after a shear or a smear.
    """
    with (
        _database(np.stack([photo, view]), camera) as (database, _),
        pycolmap.Database.open(database) as found,
    ):
        features_N2 = found.read_keypoints(1)[:, :2]
        again = found.read_matches(1, 2)[:, 0]
    if len(features_N2) < _MIN_MATCHES:
        return None
    cells_N2 = (features_N2 * _CELLS_ACROSS / max(camera.width, camera.height)).astype(int)
    return len(np.unique(cells_N2[again], axis=0)) / len(np.unique(cells_N2, axis=0))


@contextmanager
def _database(frames: Pixels, camera: Camera) -> Iterator[tuple[Path, list[str]]]:
    """COLMAP's features and matches of the frames, and the frames' names there."""
    pycolmap.logging.minloglevel = pycolmap.logging.FATAL.value
    pycolmap.set_random_seed(0)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        names = [f"{index:03}.png" for index in range(len(frames))]
        for name, frame in zip(names, frames, strict=True):
            Image.fromarray(frame).save(folder / name, compress_level=0)
        yield _matched(folder, names, camera), names


def _moves(poses: Pose) -> bool:
    return bool(np.ptp(poses[:, :3, 3], axis=0).max() > _STANDING_M)


def _matched(folder: Path, names: list[str], camera: Camera) -> Path:
    database = folder / "matches.db"
    reader = pycolmap.ImageReaderOptions(
        camera_model="PINHOLE", camera_params=",".join(map(str, camera.intrinsics))
    )
    # Importing first numbers the images in order, whichever thread ends first, so results repeat.
    pycolmap.Database.open(database).close()
    pycolmap.import_images(database, folder, pycolmap.CameraMode.SINGLE, names, reader)
    sift = {"max_num_features": 1000, "peak_threshold": 0.003}
    pycolmap.extract_features(
        database, folder, names, extraction_options=pycolmap.FeatureExtractionOptions(sift=sift)
    )
    pycolmap.match_sequential(
        database,
        verification_options=pycolmap.TwoViewGeometryOptions(
            detect_watermark=False, ransac={"random_seed": 0, "max_error": _MAX_ERROR_PX}
        ),
    )
    return database


def _mapped(database: Path, names: list[str]) -> Pose | None:
    # The incremental mapper starts from one pair, and on a walk straight ahead it can settle on
    # a wrong one without failing. The global mapper weighs all pairs.
    options = pycolmap.GlobalPipelineOptions(
        num_threads=1, random_seed=0, mapper={"bundle_adjustment": {"refine_focal_length": False}}
    )
    models = pycolmap.global_mapping(database, database.parent, database.parent, options)
    for model in models.values():
        if model.num_reg_images() == len(names):
            images = sorted(model.images.values(), key=lambda image: image.name)
            poses = np.tile(np.eye(4), (len(names), 1, 1))
            poses[:, :3] = [image.cam_from_world().inverse().matrix() for image in images]
            return poses
    return None


def _turned(database: Path, names: list[str], camera: Camera) -> Pose | None:
    poses = [np.eye(4)]
    with pycolmap.Database.open(database) as found:
        ids = {image.name: image.image_id for image in found.read_all_images()}
        for a, b in pairwise(ids[name] for name in names):
            pairs_N2 = found.read_two_view_geometry(a, b).inlier_matches
            if len(pairs_N2) < _MIN_MATCHES:
                return None
            before = _bearings(found.read_keypoints(a)[pairs_N2[:, 0], :2], camera)
            after = _bearings(found.read_keypoints(b)[pairs_N2[:, 1], :2], camera)
            turn = np.eye(4)
            turn[:3, :3] = _rotation_between(before, after)
            poses.append(poses[-1] @ turn)
    return np.stack(poses)


def _bearings(pixels_N2: Floats, camera: Camera) -> Floats:
    rays_N3 = np.c_[pixels_N2, np.ones(len(pixels_N2))] @ np.linalg.inv(camera.matrix).T
    bearings_N3: Floats = rays_N3 / np.linalg.norm(rays_N3, axis=1, keepdims=True)
    return bearings_N3


def _rotation_between(before_N3: Floats, after_N3: Floats) -> Floats:
    """`R_before_after`, refitted without the matches that agree least."""
    kept = np.ones(len(before_N3), bool)
    for _ in range(4):
        rotation = Rotation.align_vectors(before_N3[kept], after_N3[kept])[0]
        misses = np.linalg.norm(rotation.apply(after_N3) - before_N3, axis=1)
        kept = misses <= 2 * np.median(misses)
    matrix: Floats = rotation.as_matrix()
    return matrix
