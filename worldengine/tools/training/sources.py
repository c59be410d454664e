"""Footage to train on: a MagicWorld manifest, a posed clip, or a folder of posed clips."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, RootModel

from worldengine.errors import InvalidInput
from worldengine.io.photo import Size
from worldengine.io.posed import PosedClip, read_posed_clip
from worldengine.io.scene import open_scene
from worldengine.io.trajectory import read_trajectory
from worldengine.io.video import read_mp4
from worldengine.settings import validated


class Video(BaseModel):
    """One entry of a manifest. Its other fields, `point_video_path` among them, are not needed."""

    file_path: Path
    control_file_path: Path
    text: str = ""
    type: Literal["video"] = "video"
    units: Literal["metres", "unscaled"] | None = None

    def files(self) -> list[Path]:
        """All that `read` depends on. The first names the footage in messages."""
        return [self.file_path, self.control_file_path]

    def read(self, size: Size) -> PosedClip:
        frames, path = read_mp4(self.file_path), read_trajectory(self.control_file_path)
        # MagicWorld skips the first line of a path unread, so that line may be a spare pose.
        spare = len(path.poses) - len(frames)
        if spare not in (0, 1):
            raise InvalidInput(
                f"It has {len(frames)} frames and {self.control_file_path.name} has "
                f"{len(path.poses)} poses. Give one pose for each frame."
            )
        # RealEstate10K's files, whose scale is arbitrary, open with the video's address.
        addressed = b"://" in self.control_file_path.read_bytes()[:16]
        return PosedClip(
            np.stack([open_scene(frame, size).image for frame in frames]),
            path.poses[spare:],
            path.cameras(*size)[spare],
            [None] * len(frames),
            metric=self.units == "metres" if self.units else not addressed,
        )


@dataclass(frozen=True)
class ClipFolder:
    folder: Path

    @property
    def text(self) -> str:
        caption = self.folder / "caption.txt"
        return caption.read_text("utf-8-sig", "replace").strip() if caption.exists() else ""

    def files(self) -> list[Path]:
        return [self.folder / "cameras.json", *sorted(self.folder.glob("*/*"))]

    def read(self, size: Size) -> PosedClip:
        return read_posed_clip(self.folder, size)


Footage = Video | ClipFolder


def find_footage(data: Path) -> list[Footage]:
    found: list[Footage] = []
    if data.is_dir():
        found += [ClipFolder(index.parent) for index in sorted(data.rglob("cameras.json"))]
    else:
        found += _read_manifest(data)
    if not found:
        raise InvalidInput(f"{data} holds no clips. Give a JSON manifest, or posed clips' folder.")
    return found


def _read_manifest(path: Path) -> list[Video]:
    try:
        videos = validated(RootModel[list[Video]], json.loads(path.read_bytes())).root
    except (OSError, ValueError) as error:
        raise InvalidInput(f"Cannot read the manifest {path}: {error}") from None
    for number, video in enumerate(videos):
        video.file_path, video.control_file_path = (path.parent / name for name in video.files())
        if missing := [file for file in video.files() if not file.is_file()]:
            raise InvalidInput(f"Entry {number} of {path} names {missing[0]}, which is not there.")
    return videos
