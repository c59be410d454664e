"""Holding a path back from what it may not cross, so that it slides along it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from worldengine.arrays import Floats, Mask, Pose

Barrier = Callable[[Floats], Floats]
"""For positions `[N, 3]`, the room that each has left, in metres; negative if it is past."""

_STRIDE_M = 0.2
"""Longer strides are cut up, so that none jumps a barrier."""
_SHARES = np.arange(1, 33) / 32
_DEFLECTIONS_RAD = np.radians(np.outer(np.arange(2.5, 86, 2.5), (1, -1)).ravel())


@dataclass(frozen=True)
class Route:
    """The poses of one step."""

    poses: Pose
    blocked: bool = False
    """Whether a surface or the world's edge cut the move short."""


def slide(start: Pose, poses: Pose, barriers: Sequence[Barrier]) -> Route:
    """Follow `poses` from `start`, keeping of each stride the part that runs along the barriers.

    Turning is free. A walker who is already past a barrier may go anywhere but further past it.
    """
    here: Floats = start[:3, 3]
    held, blocked = poses.copy(), False
    for frame, stride in enumerate(np.diff(poses[:, :3, 3], axis=0, prepend=here[None])):
        pieces = int(np.ceil(np.linalg.norm(stride) / _STRIDE_M))
        for _ in range(pieces):
            room, wanted = _Room(barriers, here), here + stride / pieces
            if room.holds(wanted[None])[0]:
                here = wanted
                continue
            before, here, blocked = here, room.towards(wanted), True
            if np.array_equal(here, before):
                break
        if blocked:
            held[frame, :3, 3] = here
    return Route(held, blocked)


class _Room:
    """Where a walker may go from one position."""

    def __init__(self, barriers: Sequence[Barrier], here: Floats) -> None:
        self._here = here
        self._least = [(barrier, min(barrier(here[None])[0], 0)) for barrier in barriers]

    def holds(self, positions_N3: Floats) -> Mask:
        holds = np.ones(len(positions_N3), bool)
        for barrier, least in self._least:
            holds &= barrier(positions_N3) >= least
        return holds

    def towards(self, wanted: Floats) -> Floats:
        """Up to the barrier, then along it: on the level, and up or down as far as was asked."""
        touching = self._advance(self._here, wanted - self._here)
        x, y, z = wanted - touching
        # A stride that is turned by an angle and shortened by its cosine is its own projection.
        turned_rad = np.arctan2(x, z) + np.append(0, _DEFLECTIONS_RAD)
        lengths = np.hypot(x, z) * np.cos(np.append(0, _DEFLECTIONS_RAD))
        level_N3 = np.stack([np.sin(turned_rad), 0 * turned_rad, np.cos(turned_rad)], 1)
        choices_N3 = touching + level_N3 * lengths[:, None]
        along = next(iter(choices_N3[self.holds(choices_N3)]), touching)
        return self._advance(along, np.array([0, y, 0])) if y else along

    def _advance(self, origin: Floats, stride: Floats) -> Floats:
        """As far along `stride` as there is room, to a thousandth of it."""
        for _ in range(2):
            free = np.logical_and.accumulate(self.holds(origin + _SHARES[:, None] * stride)).sum()
            origin = origin + stride * (free / len(_SHARES))
            if free == len(_SHARES):
                break
            stride = stride / len(_SHARES)
        return origin
