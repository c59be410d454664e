"""Times what people call besides a model's step: imports, commands, large photos, long exports."""

import io
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from PIL import Image

from worldengine import Engine
from worldengine.io.scene import open_scene
from worldengine.io.video import encode_segment, join
from worldengine.samples import SAMPLES
from worldengine.world import marked_ply

COMMAND = [sys.executable, "-m", "worldengine_server"]


def report(what, call, *args, repeats=3):
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        call(*args)
        seconds.append(time.perf_counter() - started)
    print(f"{what}: {median(seconds):.3f} s", flush=True)


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


def main():
    report("import the engine", run, sys.executable, "-c", "from worldengine import Engine")
    report("--help", run, *COMMAND, "--help")
    with TemporaryDirectory() as folder:
        explore = ["explore", "trail", "--model=preview", "--depth-model=layout", "--keys=w,w,a,wd"]
        report("explore, 128 frames", run, *COMMAND, *explore, "-o", Path(folder, "walk.mp4"))

    large = Image.open(SAMPLES["trail"].image).resize((8064, 6048))
    for name in ("JPEG", "WEBP", "PNG"):
        file = io.BytesIO()
        large.save(file, name, method=0, compress_level=2)
        what = f"open a 48-megapixel {name} of {file.tell() / 1e6:.0f} MB"
        report(what, open_scene, file.getvalue(), (832, 480))

    engine = Engine("preview", depth_model="layout")
    report("start a world", engine.start, SAMPLES["trail"].image)
    for sample in SAMPLES.values():
        world = engine.start(sample.image, depth=sample.depth)
        started = time.perf_counter()
        frames = sum(
            len(step.frames)
            for keys in ("w", "wd", "d", "e", "s", "wa", "w")
            for step in world.act({"keys": keys, "seconds": 4})
        )
        print(f"preview, {sample.name}: {frames / (time.perf_counter() - started):.0f} fps")

    report("snapshot", world.snapshot)
    report("restore", engine.restore, world.snapshot())
    points = len(world.state.cloud.points()[0])
    report(f"PLY of {points:,} points", marked_ply, world.state.cloud)
    segment = encode_segment(world.step("w").frames, 16)
    what = f"MP4 of 30 minutes, {len(segment.fragment) * 7200 / 1e6:.0f} MB"
    report(what, lambda: sum(map(len, join([segment] * 7200))), repeats=1)


if __name__ == "__main__":
    main()
