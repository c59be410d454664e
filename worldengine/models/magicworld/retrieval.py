"""The history cache: clean latent frames of earlier steps, and which of them to show again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from worldengine.arrays import Floats, Pixels, Pose
from worldengine.snapshot import Snapshot, pack, unpack

CAPACITY = 20
RETRIEVED = 3

Policy = Literal["code", "paper"]


@dataclass(frozen=True)
class LatentFrames:
    """Latent frames, with the pose and a thumbnail of each."""

    latents_FCHW: Floats
    poses: Pose
    thumbnails: Pixels

    @classmethod
    def of(cls, latents_FCHW: Floats, poses: Pose, pictures: Pixels) -> Self:
        return cls(latents_FCHW, poses.copy(), pictures[:, ::4, ::4].copy())

    def __len__(self) -> int:
        return len(self.poses)

    def frame(self, index: int) -> "LatentFrames":
        return LatentFrames(*(values[index : index + 1] for values in vars(self).values()))


@dataclass(frozen=True)
class History:
    """Immutable. Over capacity the oldest entry goes, except the first."""

    entries: tuple[LatentFrames, ...] = ()

    def plus(self, start: LatentFrames, chunk: LatentFrames, policy: Policy = "code") -> "History":
        """After a step that made `chunk` from the picture `start`.

        The released code keeps whole chunks. The paper keeps single frames: the photo's first,
        then all of each chunk but its last.
        """
        if policy == "code":
            entries = (*self.entries, chunk)
        else:
            entries = (*(self.entries or [start]), *map(chunk.frame, range(len(chunk) - 1)))
        return History((entries[0], *entries[1:][1 - CAPACITY :]))

    @property
    def poses(self) -> Pose:
        return np.concatenate([entry.poses for entry in self.entries])

    def similarity(self, latent_CHW: Floats) -> Floats:
        """The cosine between the mean of a latent frame and that of each cached one."""
        cached = np.concatenate([_descriptor(entry.latents_FCHW) for entry in self.entries])
        scores: Floats = (cached * _descriptor(latent_CHW)).sum(-1)
        return scores

    def best(self, scores: Floats) -> list[LatentFrames]:
        """The frames with the highest scores, best first."""
        places = [(entry, index) for entry in self.entries for index in range(len(entry))]
        ranked = np.argsort(-scores, kind="stable")[:RETRIEVED]
        return [LatentFrames.frame(*places[place]) for place in ranked]

    def snapshot(self) -> Snapshot:
        return {str(place): pack(**vars(entry)) for place, entry in enumerate(self.entries)}

    @classmethod
    def restore(cls, parts: Mapping[str, bytes]) -> Self:
        return cls(tuple(LatentFrames(**unpack(parts[str(place)])) for place in range(len(parts))))


def _descriptor(latents: Floats) -> Floats:
    mean: Floats = latents.mean((-2, -1))
    unit: Floats = mean / (np.linalg.norm(mean, axis=-1, keepdims=True) + 1e-6)
    return unit
