"""Clips with known cameras: `cameras.json` beside `frames/` and, optionally, `depth/`."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from worldengine.actions import Matrix
from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera, check_rigid, invert
from worldengine.errors import InvalidInput
from worldengine.io.photo import Size, read_file
from worldengine.io.scene import Scene, cropped, open_scene
from worldengine.settings import validated

_Row = tuple[float, float, float]


class _Frame(BaseModel):
    image: Path
    depth: Path | None = None
    camera_to_world: Matrix


class _Index(BaseModel):
    width: int = Field(gt=0)
    height: int = Field(gt=0)
    K: tuple[_Row, _Row, _Row]
    units: str = "metres"
    frames: list[_Frame] = Field(min_length=1)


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
    """Read a clip, centre-cropped to `size` if one is given."""
    path = folder / "cameras.json"
    try:
        index = validated(_Index, json.loads(read_file(path, "camera file")))
    except ValueError as error:
        raise InvalidInput(f"{path}: {error}") from None
    (fx, _, cx), (_, fy, cy), _ = index.K
    size = size or (index.width, index.height)
    scenes = [
        open_scene(folder / frame.image, size, frame.depth and folder / frame.depth)
        for frame in index.frames
    ]
    poses = np.array([frame.camera_to_world for frame in index.frames])
    check_rigid(poses)
    return PosedClip(
        np.stack([scene.image for scene in scenes]),
        invert(poses[0]) @ poses,
        cropped(Camera(index.width, index.height, fx, fy, cx, cy), size),
        [scene.depth for scene in scenes],
        index.units == "metres",
    )


def write_posed_clip(folder: Path, clip: PosedClip) -> None:
    """Depth is stored in millimetres, so beyond 65.5 m it becomes unknown."""
    (folder / "frames").mkdir(parents=True, exist_ok=True)
    (folder / "depth").mkdir(exist_ok=True)
    frames = []
    for i, (frame, depth, pose) in enumerate(
        zip(clip.frames, clip.depths, clip.poses, strict=True)
    ):
        image_name, depth_name = f"frames/{i:03}.png", None
        Image.fromarray(frame).save(folder / image_name)
        if depth is not None:
            depth_name = f"depth/{i:03}.png"
            millimetres = np.where(depth < 65.535, np.rint(depth * 1000), 0).astype(np.uint16)
            Image.fromarray(millimetres).save(folder / depth_name)
        frames.append({"image": image_name, "depth": depth_name, "camera_to_world": pose.tolist()})
    index = {
        "width": clip.camera.width,
        "height": clip.camera.height,
        "K": clip.camera.matrix.tolist(),
        "units": "metres" if clip.metric else "unscaled",
        "frames": frames,
    }
    (folder / "cameras.json").write_text(json.dumps(index, indent=1))
