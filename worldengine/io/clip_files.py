"""The files of a posed clip, in a folder or a zip, and the cameras that its index lists.

The index is our `cameras.json` or nerfstudio's `transforms.json`.
"""

import io
import json
import posixpath
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Literal
from zipfile import ZipFile

import numpy as np
from pydantic import BaseModel, Field

from worldengine.actions import Matrix
from worldengine.arrays import Pose
from worldengine.camera import Camera, check_rigid, invert
from worldengine.errors import InvalidInput, TooLarge
from worldengine.io.photo import File, decoding, read_file
from worldengine.io.scene import checked_camera
from worldengine.settings import validated

INDEXES = "cameras.json", "transforms.json"
MAX_UPLOAD_BYTES = 100_000_000
MAX_FRAMES = 10_000
_MAX_INDEX_BYTES = 10_000_000
_MAX_FILES = 4 * MAX_FRAMES
_OPENGL_TO_OPENCV = np.diag([1.0, -1, -1, 1])

_Row = tuple[float, float, float]


@dataclass(frozen=True)
class ClipFrame:
    image: str
    depth: str | None
    mask: str | None
    camera: Camera
    pose: Pose
    distortion: tuple[float, float, float, float, float] = (0, 0, 0, 0, 0)
    """OpenCV's k1, k2, k3, p1, p2."""


class ClipFiles:
    """Reads the index at once, and other files when asked. A zip is never unpacked."""

    frames: list[ClipFrame]
    """Their poses are relative to the first."""
    metric = True

    def __init__(self, source: File) -> None:
        self._root: Path | ZipFile
        if isinstance(source, str | PathLike) and Path(source).is_dir():
            self._root = Path(source)
            found = [name for name in INDEXES if (self._root / name).is_file()]
        else:
            self._root = _open_zip(source)
            names = self._root.namelist()
            found = [n for index in INDEXES for n in names if posixpath.basename(n) == index]
        if not found:
            raise InvalidInput(f"The clip has no {' or '.join(INDEXES)}.")
        self._folder, name = posixpath.split(min(found, key=lambda path: path.count("/")))
        self.index, text = name, self.read(name, "clip's index")
        if len(text) > _MAX_INDEX_BYTES:
            raise TooLarge(f"{name} is over {_MAX_INDEX_BYTES // 10**6} MB. Give fewer frames.")
        try:
            if name == "cameras.json":
                ours = validated(_Cameras, json.loads(text))
                frames, self.metric = ours.listed(), ours.units == "metres"
            else:
                frames = validated(_Transforms, json.loads(text)).listed()
            check_rigid(np.array([frame.pose for frame in frames]))
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name}: {error}") from None
        T_first_world = invert(frames[0].pose)
        self.frames = [replace(frame, pose=T_first_world @ frame.pose) for frame in frames]

    def read(self, name: str, what: str) -> bytes:
        if isinstance(self._root, Path):
            return read_file(self._root / name, what)
        path = posixpath.normpath(posixpath.join(self._folder, name))
        if path not in self._root.NameToInfo:
            raise InvalidInput(f"The clip's zip has no {path[:200]}, which its index names.")
        with decoding("clip's zip", ""), self._root.open(path) as file:
            return read_file(file, what)


def zipped(source: File) -> bytes:
    """A clip for uploading. Of a folder, only the index and the files that it names are taken."""
    if not isinstance(source, str | PathLike):
        return source if isinstance(source, bytes) else source.read()
    files, buffer = ClipFiles(source), io.BytesIO()
    named = {name for f in files.frames for name in (f.image, f.depth, f.mask) if name}
    with ZipFile(buffer, "w") as archive:
        for name in sorted({posixpath.normpath(name) for name in (files.index, *named)}):
            archive.writestr(name, files.read(name, "clip's file"))
    return buffer.getvalue()


def _open_zip(source: File) -> ZipFile:
    with decoding("clip's zip", ""):
        if isinstance(source, str | PathLike):
            if not Path(source).is_file():
                raise InvalidInput(f"There is no clip {source}. Give a folder or a zip.")
            return ZipFile(source)
        data = source if isinstance(source, bytes) else source.read(MAX_UPLOAD_BYTES + 1)
        if len(data) > MAX_UPLOAD_BYTES:
            raise TooLarge(f"The clip is over {MAX_UPLOAD_BYTES // 10**6} MB. Give fewer frames.")
        # Each entry of a zip's directory starts so. Listing millions would take gigabytes.
        if data.count(b"PK\x01\x02") > _MAX_FILES:
            raise TooLarge(f"The clip's zip has over {_MAX_FILES:,} files. Give fewer frames.")
        if not data.startswith(b"PK"):
            raise InvalidInput("The clip is not a zip. Zip its folder.")
        return ZipFile(io.BytesIO(data))


class _Frame(BaseModel):
    image: str
    depth: str | None = None
    mask: str | None = None
    camera_to_world: Matrix


class _Cameras(BaseModel):
    width: int = Field(gt=0)
    height: int = Field(gt=0)
    K: tuple[_Row, _Row, _Row]
    units: str = "metres"
    frames: list[_Frame] = Field(min_length=1, max_length=MAX_FRAMES, fail_fast=True)

    def listed(self) -> list[ClipFrame]:
        (fx, _, cx), (_, fy, cy), _ = self.K
        camera = checked_camera((fx, fy, cx, cy), (self.width, self.height))
        return [
            ClipFrame(frame.image, frame.depth, frame.mask, camera, np.array(frame.camera_to_world))
            for frame in self.frames
        ]


class _Lens(BaseModel):
    """nerfstudio states these once or for each frame."""

    w: int = Field(0, ge=0)
    h: int = Field(0, ge=0)
    fl_x: float = 0
    fl_y: float = 0
    cx: float = 0
    cy: float = 0
    k1: float = Field(0, ge=-100, le=100)
    k2: float = Field(0, ge=-100, le=100)
    k3: float = Field(0, ge=-100, le=100)
    p1: float = Field(0, ge=-100, le=100)
    p2: float = Field(0, ge=-100, le=100)


class _TransformsFrame(_Lens):
    file_path: str
    depth_file_path: str | None = None
    mask_path: str | None = None
    transform_matrix: Matrix


class _Transforms(_Lens):
    camera_model: Literal["OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL"] = (
        "OPENCV"
    )
    frames: list[_TransformsFrame] = Field(min_length=1, max_length=MAX_FRAMES, fail_fast=True)

    def listed(self) -> list[ClipFrame]:
        """In the order of their file names, as nerfstudio takes them."""
        return [self._listed(frame) for frame in sorted(self.frames, key=lambda f: f.file_path)]

    def _listed(self, frame: _TransformsFrame) -> ClipFrame:
        lens = frame.model_copy(update=self.model_dump(include=self.model_fields_set - {"frames"}))
        if not (lens.w and lens.h and lens.fl_x):
            raise InvalidInput("Give w, h, fl_x, fl_y, cx and cy, once or for each frame.")
        return ClipFrame(
            frame.file_path,
            frame.depth_file_path,
            frame.mask_path,
            checked_camera((lens.fl_x, lens.fl_y, lens.cx, lens.cy), (lens.w, lens.h)),
            np.array(frame.transform_matrix) @ _OPENGL_TO_OPENCV,
            (lens.k1, lens.k2, lens.k3, lens.p1, lens.p2),
        )
