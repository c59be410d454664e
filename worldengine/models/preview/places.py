"""The copies of the photo that release 0.1.0 showed, to replay the steps that it stored.

A place is the photo and its surround, moved to a centre. It holds the positions from which it
still looks right, and the first place that holds a position is the one shown there. A walker who
left them all got a new one. A stored walk goes on in the place where it stands, and gets no more.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from worldengine.arrays import Floats, Pixels
from worldengine.geometry.canvas import lay_over

_MAX_PLACES = 4096
_REACH_M = 1.2, 20.0
_REACH_SHARE = 0.75
_CONE_COS = math.cos(math.radians(15))
_PAST_OBSTACLES = 0.7


@dataclass(frozen=True)
class Places:
    centres_N3: Floats
    """The photo's first."""
    outline_M3: Floats
    """Of each place's walls, from its centre."""

    def find(self, position: Floats) -> Floats | None:
        """The centre of the first place that holds `position`."""
        near_N3 = self.centres_N3[np.linalg.norm(position - self.centres_N3, axis=1) < _REACH_M[1]]
        return next((centre for centre in near_N3 if self._holds(position - centre)), None)

    def reaching(self, here: Floats, there: Floats) -> Self:
        """With a new place, a little behind `there`, if none holds it."""
        if self.find(there) is not None:
            return self
        way = (there - here) / max(float(np.linalg.norm(there - here)), 1e-9)
        kept = self.centres_N3[:1], self.centres_N3[1:][2 - _MAX_PLACES :]
        return replace(self, centres_N3=np.vstack([*kept, there - way * _REACH_M[0] / 3]))

    def _holds(self, offset: Floats) -> bool:
        distance = np.linalg.norm(offset)
        if distance < _REACH_M[0]:
            return True
        walls_M = np.linalg.norm(self.outline_M3, axis=1)
        ahead = walls_M[self.outline_M3 @ offset > _CONE_COS * distance * walls_M]
        return bool(distance < _REACH_SHARE * np.quantile(ahead, _PAST_OBSTACLES))


def dissolve(old: Pixels, frames: Pixels) -> None:
    """Ease `frames` in over `old`. The last is left pure, since the walker may stop on it."""
    for number, beneath in enumerate(old[:-1]):
        share = np.sin(np.pi / 2 * (number + 1) / len(frames)) ** 2
        lay_over(frames[number], np.full(beneath.shape[:2], share, np.float32), beneath)
