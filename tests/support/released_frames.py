"""Frames that later releases must still give. To write them, put a release first on the path:

python tests/support/released_frames.py tests/data/frames-0.1.0.npz
"""

import sys

import numpy as np

from tests.support.checkpoints import RELEASED, tiny_engine, tiny_world

MODELS = RELEASED


def walk(model):
    """The model's identity, and the last frame of each step."""
    with tiny_world(tiny_engine(model), seed=3, prompt="rain") as world:
        keys = "wwddawsw" if model == "magicworld-fast" else "wd"
        return world.setup.identity, np.stack([world.step(key).frames[-1] for key in keys])


if __name__ == "__main__":
    walks = {model: walk(model) for model in MODELS}
    identities = [identity for identity, _ in walks.values()]
    np.savez_compressed(sys.argv[1], identities=identities, **{m: w[1] for m, w in walks.items()})
