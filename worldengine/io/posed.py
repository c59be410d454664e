"""Clips with known cameras: `cameras.json` beside `frames/` and, optionally, `depth/`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import InvalidInput
from worldengine.io.clip_files import ClipFiles
from worldengine.io.photo import Size
from worldengine.io.scene import Scene, cropped, open_scene


@dataclass(frozen=True)
class PosedClip:
    frames: Pixels
    poses: Pose
    """Relative to the first."""
    camera: Camera
    depths: list[Depth | None]
    metric: bool = True

    def scene(self, frame: int = 0) -> Scene:
        return Scene(self.frames[frame], self.camera, calibrated=True, depth=self.depths[frame])


def read_posed_clip(folder: Path, size: Size | None = None) -> PosedClip:
    """Read every frame of a clip, centre-cropped to `size` if one is given."""
    files = ClipFiles(folder)
    camera = files.frames[0].camera
    if any(frame.camera != camera or any(frame.distortion) for frame in files.frames):
        raise InvalidInput(f"The frames in {folder} must share one camera, with no distortion.")
    size = size or (camera.width, camera.height)
    scenes = [
        open_scene(
            files.read(frame.image, "photo"),
            size,
            frame.depth and files.read(frame.depth, "depth map"),
            whole=False,
        )
        for frame in files.frames
    ]
    return PosedClip(
        np.stack([scene.image for scene in scenes]),
        np.array([frame.pose for frame in files.frames]),
        cropped(camera, size),
        [scene.depth for scene in scenes],
        files.metric,
    )
