"""From the frames of one walk to its scores."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from worldengine.arrays import Depth, Floats, Pixels, Pose
from worldengine.camera import Camera
from worldengine.tools.evaluation.features import ImageFeatures, VideoFeatures
from worldengine.tools.evaluation.metrics import (
    colour_drift,
    frame_changes,
    psnr,
    seam_flicker,
    ssim,
)
from worldengine.tools.evaluation.poses import camera_error, shapes_kept
from worldengine.tools.evaluation.results import Record

STRIDE = 5
"""Comparisons take every fifth frame, which visits each place in a group of four."""

FROZEN_DB = 30.0
"""A video whose every frame is this close to its last never moved."""


@dataclass(frozen=True)
class Recording:
    frames: Pixels
    """`[T + 1, H, W, 3]`, starting with the photo."""
    poses: Pose
    camera: Camera
    seams: list[int]
    """The frame after which each step begins."""
    frames_per_second: float
    """Of generation, at the median step."""


def score_steadiness(record: Record, footage: Recording) -> None:
    changes = frame_changes(footage.frames)
    drift = colour_drift(footage.frames)
    if (flicker := seam_flicker(changes, footage.seams)) is not None:
        record.scores["seam_flicker"] = flicker
    record.scores["colour_drift"] = float(drift[-1])
    record.scores["frames_per_second"] = footage.frames_per_second
    _keep(record, change=changes, colour_drift=drift)


def score_revisit(record: Record, frames: Pixels, features: ImageFeatures | None) -> None:
    """A video that never moves would return perfectly, so it is counted, not scored."""
    photo, last = frames[0], frames[-1]
    views = frames[:0:-STRIDE][::-1]
    on_the_way = [psnr(photo, view) for view in views]
    _keep(record, psnr=on_the_way)
    record.scores["away_psnr"] = min(on_the_way)
    record.scores["frozen"] = float(all(psnr(last, view) > FROZEN_DB for view in views))
    if not record.scores["frozen"]:
        record.scores["return_psnr"] = on_the_way[-1]
        if features:
            record.scores["return_similarity"] = features.similarity([photo], [last])


def score_way(record: Record, footage: Recording, features: ImageFeatures | None) -> None:
    """The far end of an orbit against the photo. The return alone shows no distortion."""
    if record.scores["frozen"]:
        return
    photo, far = footage.frames[0], footage.frames[len(footage.frames) // 2]
    if (kept := shapes_kept(photo, far, footage.camera)) is not None:
        record.scores["shapes_kept"] = kept
    if features:
        record.scores["way_similarity"] = features.similarity([photo], [far])


def depth_ratios(estimated: Depth, sensor: Depth) -> Floats:
    return estimated[sensor > 0] / sensor[sensor > 0]


def score_estimate(record: Record, frames: Pixels, truth: Pixels, ratios: Floats) -> None:
    """Under names of their own, so that they stay out of the means of walks with true depth."""
    record.scores["estimated_psnr"] = fmean(map(psnr, frames[1:], truth[1:]))
    record.scores["estimated_ssim"] = fmean(map(ssim, frames[1:], truth[1:]))
    record.scores["depth_error"] = float(np.abs(ratios / np.median(ratios) - 1).mean())


def score_camera(record: Record, footage: Recording) -> None:
    error = camera_error(footage.frames, footage.poses, footage.camera)
    record.scores["unrecovered"] = float(error is None)
    if error is None:
        return
    record.scores["rot_err"] = error.rotation_rad
    if error.translation_m is not None:
        record.scores["trans_err"] = error.translation_m
        asked, found = footage.poses[:, :3, 3], error.recovered[:, :3, 3]
        _keep(record, asked_x=asked[:, 0], asked_z=asked[:, 2], x=found[:, 0], z=found[:, 2])


def score_truth(
    record: Record, frames: Pixels, truth: Pixels, features: VideoFeatures | None
) -> None:
    record.scores["psnr"] = fmean(map(psnr, frames[1:], truth[1:]))
    record.scores["ssim"] = fmean(map(ssim, frames[1:], truth[1:]))
    record.scores["still_psnr"] = fmean(psnr(truth[0], frame) for frame in truth[1:])
    if features:
        record.series["features"] = features.embed(frames).tolist()
        record.series["true_features"] = features.embed(truth).tolist()


def compared_frames(frames: Pixels) -> Pixels:
    """Those that fidelity is measured on."""
    return frames[STRIDE::STRIDE]


def score_fidelity(
    record: Record, frames: Pixels, default: Pixels, features: ImageFeatures | None
) -> None:
    """`default` holds the default variant's `compared_frames`, at whose size we compare."""
    size = default.shape[2], default.shape[1]
    ours = np.array([Image.fromarray(frame).resize(size) for frame in compared_frames(frames)])
    _keep(record, psnr=list(map(psnr, ours, default)))
    # Pooled, since in a mean of decibels a few equal frames would hide all the others.
    record.scores["psnr"] = psnr(ours, default)
    record.scores["first_psnr"] = psnr(ours[0], default[0])
    record.scores["ssim"] = fmean(map(ssim, ours, default))
    if features:
        record.scores["similarity"] = features.similarity(list(ours[::3]), list(default[::3]))


def _keep(record: Record, **series: ArrayLike) -> None:
    for name, values in series.items():
        record.series[name] = np.asarray(values, float).round(3).tolist()
