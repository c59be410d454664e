"""A walk of release 0.1.0 through several copies of its photo. With that release first on the path:

python tests/support/released_places.py tests/data/places-0.1.0.npz
"""

import sys

import numpy as np

from worldengine import Engine
from worldengine.samples import SAMPLES

if __name__ == "__main__":
    street = SAMPLES["street"]
    world = Engine("preview", size=(48, 32)).start(street.image, depth=street.depth)
    stored = {f"start/{name}": np.frombuffer(part, "B") for name, part in world.snapshot().items()}
    moves = [(4, 0, 1)] * 3 + [(0, 0, 9)] * 3 + [(-3, 0, -9)] * 2
    steps = [world.step({"move": move, "turn": [10, 0]}) for move in moves]
    stored |= {f"end/{name}": np.frombuffer(part, "B") for name, part in world.snapshot().items()}
    frames, poses = [step.frames for step in steps], [step.poses for step in steps]
    np.savez_compressed(sys.argv[1], frames=frames, poses=poses, **stored)
