"""The share of true matches that epipolar masks hold, and how sparse they are, at 52×30 patches.

python benchmarks/epipolar.py [FOLDER_OF_POSED_CLIPS]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.matches import MOTIONS, by_depth, by_features, contained, mask_between
from worldengine.actions import Keys
from worldengine.camera import Camera
from worldengine.io.posed import read_posed_clip
from worldengine.models.magicworld.specs import MAGICWORLD
from worldengine.procedural import photograph

CAMERA = Camera.centred(416, 240)
START = np.eye(4)


def report(name, pairs):
    """`pairs` holds (matches, camera, pose)."""
    counts = [len(matches[0]) for matches, _, _ in pairs]
    shares, densities = zip(*(contained(m, c, START, pose) for m, c, pose in pairs), strict=True)
    held = np.average(shares, weights=counts)
    print(f"{name}: {held:.2%} of {sum(counts)} matches, {np.mean(densities):.1%} of pairs")


depths = [photograph(seed, CAMERA)[1] for seed in range(6)]
for name, pose in MOTIONS.items():
    report(f"rendered, {name}", [(by_depth(d, CAMERA, START, pose), CAMERA, pose) for d in depths])

for index in sorted(Path(sys.argv[1]).glob("*/cameras.json")) if sys.argv[1:] else ():
    clip, name = read_posed_clip(index.parent), index.parent.name
    camera, later = clip.camera, range(1, min(len(clip.poses), 7), 2)
    if (depth := clip.depths[0]) is not None:
        poses = [*clip.poses[1:], *MOTIONS.values()]
        report(f"{name}, depth", [(by_depth(depth, camera, START, p), camera, p) for p in poses])
    pairs = []
    for frame in later:
        with TemporaryDirectory() as scratch:
            matches = by_features(clip.frames[[0, frame]], camera, Path(scratch))
        pairs.append((matches, camera, clip.poses[frame]))
    report(f"{name}, SIFT", pairs)

for keys in ("w", "e", "d", ""):
    poses = [START, *Keys(keys=keys).path(START, 32, MAGICWORLD)[3::4]]
    blocks = mask_between(CAMERA, poses, (30, 52)).blocks.to_dense()
    print(f"a step of {keys!r}: {blocks.float().mean():.0%} of the blocks are computed")
