"""Where `preview` repeats the photo, so that its world never ends and never costs more to draw.

A place is the photo and its surround, moved to a centre. It holds the positions from which it
still looks right. The first place that holds a position is the one shown there, so a place added
later never changes what was seen before.
"""

import math

import numpy as np

from worldengine.arrays import Floats
from worldengine.models.preview.surround import Surround

MAX_PLACES = 4096

_REACH_M = 1.2, 20.0
"""However near its walls, and however far: by then the ground is a smear."""
_REACH_SHARE = 0.75
"""Of the way to the walls, which are then enlarged four times."""
_CONE_COS = math.cos(math.radians(15))
_PAST_OBSTACLES = 0.7
"""This quantile of the distances in a cone is the wall's, and not a tree's or a table's."""


class Places:
    def __init__(self, surround: Surround) -> None:
        points_N3 = surround.outline()
        self._distances_N = np.linalg.norm(points_N3, axis=1)
        self._directions_N3 = points_N3 / self._distances_N[:, None]

    def find(self, centres_N3: Floats, position: Floats) -> Floats | None:
        """The centre of the first place that holds `position`."""
        near_N3 = centres_N3[np.linalg.norm(position - centres_N3, axis=1) < _REACH_M[1]]
        return next((centre for centre in near_N3 if self._holds(position - centre)), None)

    def _holds(self, offset: Floats) -> bool:
        distance = np.linalg.norm(offset)
        if distance < _REACH_M[0]:
            return True
        ahead = self._distances_N[self._directions_N3 @ offset > _CONE_COS * distance]
        return bool(distance < _REACH_SHARE * np.quantile(ahead, _PAST_OBSTACLES))


def with_new_place(centres_N3: Floats, position: Floats, way: Floats) -> Floats:
    """Centred a little behind the walker. Over the bound the oldest goes; never the photo's."""
    centre = position - way * _REACH_M[0] / 3
    return np.vstack([centres_N3[:1], centres_N3[1:][2 - MAX_PLACES :], centre])
