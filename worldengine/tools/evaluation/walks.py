"""The protocols: which paths are walked from which pictures. Every variant gets the same poses."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np
from pydantic import RootModel

from worldengine.actions import TURN_DPS, WALK_MPS, Keys, Move
from worldengine.arrays import Pixels, Pose
from worldengine.camera import invert, make_pose
from worldengine.errors import InvalidInput
from worldengine.family import ModelSpec
from worldengine.io.photo import FORMATS, Size, read_file
from worldengine.io.posed import read_posed_clip
from worldengine.io.scene import Intrinsics, Scene, open_scene
from worldengine.samples import SAMPLES
from worldengine.settings import Prompt, validated

COMMAND_SECONDS = 2
WORLDBENCH_GROUPS = ("wwwwwww", "wwawwdw", "wdwdwas", "aawwdds", "swdwsaw")
"""The paper gives their number and length, not their keys, so these are ours."""

ORBIT, ORBIT_DEG, ORBIT_M = "orbit and back", 15, 8.0
"""To the right, around the point that far ahead."""
WITHOUT_DEPTH = "clip without its depth"

_SUFFIXES = {".jpg", ".heic", ".tif", *(f".{name.lower()}" for name in FORMATS)}
_SMALLEST = (16, 16)


class Suite(StrEnum):
    FIDELITY = "fidelity"
    REVISIT = "revisit"
    CAMERA = "camera"
    POSED = "posed"
    WORLDBENCH = "worldbench"


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    prompt: str = ""
    depth: Path | None = None
    intrinsics: Intrinsics | None = None


@dataclass(frozen=True)
class Walk:
    suite: Suite
    route: str
    source: Subject
    """In the posed suite, its path is the clip's folder."""
    poses: Pose
    """`[T + 1, 4, 4]`, starting at the photo's."""

    def open(self, size: Size) -> tuple[Scene, Pixels | None]:
        """Where the walk starts, and the true frames if they are known."""
        source = self.source
        if self.suite is Suite.POSED:
            clip = read_posed_clip(source.path, size)
            return clip.scene(), clip.frames
        return open_scene(source.path, size, source.depth, source.intrinsics), None


def plan(
    suites: Collection[Suite], photos: Sequence[Subject], clips: Sequence[Subject], spec: ModelSpec
) -> list[Walk]:
    """Every walk, after checking that each input opens: a run can take days."""
    for photo in photos:
        try:
            open_scene(photo.path, _SMALLEST)
        except InvalidInput as error:
            raise InvalidInput(f"{photo.path}: {error}") from None
    walks = [
        Walk(suite, route, photo, poses)
        for suite, routes in _routes(spec).items()
        for photo in photos
        for route, poses in routes.items()
    ]
    for clip in clips:
        read = read_posed_clip(clip.path, _SMALLEST)
        poses = read.poses
        if len(poses) < 3:
            raise InvalidInput(f"{clip.path} has under three frames, too few to recover poses.")
        walks.append(Walk(Suite.POSED, "clip", clip, poses))
        if read.depths[0] is not None:
            walks.append(Walk(Suite.POSED, WITHOUT_DEPTH, clip, poses))
    return [walk for walk in walks if walk.suite in suites]


def find_photos(path: Path | None) -> list[Subject]:
    """One photo, the photos in a folder, or with no path the built-in samples."""
    if path is None:
        return [Subject(s.name, s.image, "", s.depth, s.intrinsics) for s in SAMPLES.values()]
    if path.is_file():
        return _captioned([path], path.parent)
    files = [file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES]
    if not files:
        raise InvalidInput(f"There are no photos in {path}.")
    return _captioned(files, path)


def find_clips(path: Path) -> list[Subject]:
    """One posed clip, or those in a folder."""
    indexes = [*path.glob("cameras.json"), *path.glob("*/cameras.json")]
    if not indexes:
        raise InvalidInput(f"There is no posed clip (a folder with cameras.json) in {path}.")
    return _captioned([index.parent.resolve() for index in indexes], path)


def _captioned(paths: list[Path], folder: Path) -> list[Subject]:
    file, prompts = folder / "captions.json", {}
    if file.exists():
        try:
            captions = json.loads(read_file(file, "caption file"))
            prompts = validated(RootModel[dict[str, Prompt]], captions).root
        except ValueError as error:
            raise InvalidInput(f"{file} must map file names to prompts: {error}") from None
    return [Subject(path.name, path, prompts.get(path.name, "")) for path in sorted(paths)]


def _routes(spec: ModelSpec) -> dict[Suite, dict[str, Pose]]:
    def path(*legs: tuple[Keys | Move, float]) -> Pose:
        poses = np.eye(4)[None]
        for action, seconds in legs:
            poses = np.concatenate([poses, action.path(poses[-1], round(seconds * spec.fps), spec)])
        return poses

    def pressed(*commands: str) -> Pose:
        return path(*((Keys(keys=keys), COMMAND_SECONDS) for keys in commands))

    def ahead(metres: float) -> tuple[Move, float]:
        return Move(move=(0, 0, metres)), abs(metres) / WALK_MPS

    def right(degrees: float) -> tuple[Move, float]:
        return Move(turn=(degrees, 0)), degrees / TURN_DPS

    pivot, there = make_pose((0, 0, ORBIT_M)), np.linspace(0, ORBIT_DEG, 2 * spec.fps + 1)
    orbit = [pivot @ make_pose(yaw_deg=-deg) @ invert(pivot) for deg in (*there, *there[-2::-1])]
    return {
        Suite.FIDELITY: {"wdw": pressed(*"wdw")},
        Suite.REVISIT: {
            "out and back": path(ahead(5), ahead(-5)),
            "full turn": path(right(360)),
            "square": path(*[ahead(2), right(90)] * 4),
            ORBIT: np.stack(orbit),
        },
        Suite.CAMERA: {
            "forward": pressed("w"),
            "sideways": pressed("e"),
            "arc": pressed("wa"),
            "turn": pressed("d"),
        },
        Suite.WORLDBENCH: {group: pressed(*group) for group in WORLDBENCH_GROUPS},
    }
