"""A trained `mini` against `preview`.

python benchmarks/mini.py speed DIR...           frames a second at 832×480
python benchmarks/mini.py errors DIR [CLIPS]     PSNR of newly revealed pixels
python benchmarks/mini.py prompts DIR            what words change
python benchmarks/mini.py sheet DIR PHOTO...     a full turn, as sheet.png
"""

import sys
from pathlib import Path
from time import perf_counter

import numpy as np
from PIL import Image

from worldengine import Engine, Move, Poses
from worldengine.camera import Camera, make_pose
from worldengine.io.posed import read_posed_clip
from worldengine.io.scene import Scene
from worldengine.procedural import KINDS, photograph
from worldengine.samples import SAMPLES
from worldengine.tools.evaluation.metrics import psnr

SIZE = 416, 240
CAMERA = Camera.centred(*SIZE)
WORLDS = range(24)


def engine(model, size=SIZE):
    return Engine(model, size=size, depth_model="layout")


def rendered(seed, kind=None):
    image, depth = photograph(seed, CAMERA, kind=kind)
    return Scene(image, CAMERA, True, depth)


def speed(*folders):
    for model in ("preview", *folders):
        loaded = engine(model, (832, 480))
        for keys in ("d", "wd"):
            world = loaded.start(SAMPLES["trail"].image)
            started = perf_counter()
            frames = sum(len(step.frames) for step in world.act({"keys": keys, "seconds": 8}))
            print(f"{model}, holding {keys}: {frames / (perf_counter() - started):.1f} fps")


def revealed(loaded, scene, poses, truth):
    """PSNR at the last pose, on the pixels that the photo does not cover."""
    world = loaded.start(scene)
    unseen = ~world.state.cloud.render(poses[-1], scene.camera).seen
    *_, last = world.act(Poses.of(np.array(poses)))
    return psnr(last.frames[-1], truth, unseen)


def errors(folder, clips=None):
    engines = engine(folder), engine("preview")
    scores = []
    for seed in WORLDS:
        way = (-1) ** seed
        poses = [make_pose((0, 0, frame / 32), way * 1.25 * frame) for frame in range(1, 25)]
        scene, truth = rendered(seed), photograph(seed, CAMERA, poses[-1])[0]
        scores.append([revealed(loaded, scene, poses, truth) for loaded in engines])
    mini, preview = np.transpose(scores)
    spread = np.std(mini - preview, ddof=1) / np.sqrt(len(WORLDS))
    print(
        f"procedural: mini {mini.mean():.1f} dB, preview {preview.mean():.1f} dB (± {spread:.1f})"
    )
    for index in sorted(Path(clips).glob("*/cameras.json")) if clips else ():
        clip = read_posed_clip(index.parent, SIZE)
        mini, preview = (
            revealed(e, clip.scene(), clip.poses[1:], clip.frames[-1]) for e in engines
        )
        print(f"{index.parent.name}: mini {mini:.1f} dB, preview {preview:.1f} dB")


def prompts(folder):
    loaded, turn, changes, doors = engine(folder), Move(turn=(35, 0)), [], []
    for seed in WORLDS:
        scene = rendered(seed)
        worlds = [loaded.start(scene, prompt=f"{c} {KINDS[seed % 3]}") for c in ("red", "blue")]
        known = worlds[0].state.cloud.render(worlds[0].plan(turn)[-1], CAMERA)
        red, blue = (world.step(turn).frames[-1].astype(int) for world in worlds)
        change = red - blue
        redder, _, bluer = change[~known.seen].mean(0)
        moved = [np.abs(change[where]).mean() for where in (known.trust == 1, ~known.seen)]
        changes.append([*moved, redder > bluer])
    seen, unseen, obeyed = np.mean(changes, 0)
    print(f"red for blue: seen {seen:.2f}, unseen {unseen:.1f} of 255; right way in {obeyed:.0%}")
    for seed in WORLDS:
        scene, (opened, depth) = (
            rendered(seed, "room"),
            photograph(seed, CAMERA, kind="room", door=1),
        )
        door, world = depth > 1.3 * scene.depth, loaded.start(scene, prompt="a room")
        shut, asked = (world.step("", prompt) for prompt in ("a room", "the door opens"))
        through = asked.depth > 1.3 * scene.depth
        likeness = [psnr(step.frames[-1], opened, door) for step in (shut, asked)]
        doors.append([through[door].mean(), through[~door].mean(), *likeness])
    door, rest, shut, asked = np.mean(doors, 0)
    print(f"'the door opens': {door:.0%} of the door and {rest:.1%} of the rest give way")
    print(f"the doorway against a truly open one: {shut:.1f} dB before, {asked:.1f} dB after")


def sheet(folder, *photos):
    rows, engines = [], (engine(folder), engine("preview"))
    for photo in photos:
        for loaded in engines:
            world = loaded.start(photo)
            turn = [world.step(Move(turn=(15, 0))).frames[-1] for _ in range(24)]
            rows.append(np.hstack(turn[2::3]))
    Image.fromarray(np.vstack(rows)).reduce(2).save("sheet.png")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (speed, errors, prompts, sheet)}
    if len(sys.argv) < 3 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](*sys.argv[2:])
