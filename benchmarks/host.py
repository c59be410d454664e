"""The host's time in a step at 832×480, minute by minute of video, and a step's H.264.

The time is all of `World.step`, on the wall clock, with steps taken back to back. It therefore
includes every wait for work that was left to other threads. `CPU` is that of all threads.
"""

import sys
import time
from dataclasses import replace
from statistics import median

import numpy as np

from tests.support.inventor import INVENTOR
from worldengine import Engine
from worldengine.family import Rollout, StepOutput
from worldengine.geometry.depth.base import Estimate
from worldengine.io.video import encode_segment
from worldengine.samples import SAMPLES
from worldengine.world import World

MINUTES = 5
KEYS = "w", "wd", "w", "wa", "we", "w"


class Instant(Rollout):
    """Stands in for `magicworld-fast` and its depth network, and takes no time.

    It gives the photo and its depth at every pose, so each view contradicts the cloud.
    """

    def __init__(self, world, takes_s):
        self.frame, self.depth, self.takes_s = world.frame, world.depth, takes_s

    def step(self, request):
        yield time.sleep(self.takes_s)
        return StepOutput(np.broadcast_to(self.frame, (len(request.poses) - 1, *self.frame.shape)))

    def estimate(self, image, camera):
        return Estimate(self.depth)


def instant(memory, takes_s=0):
    street, engine = SAMPLES["street"], Engine(INVENTOR, depth_model="layout")
    start = engine.start(street.image, depth=street.depth, memory=memory)
    spec = replace(INVENTOR, step_frames=Engine("magicworld-fast").spec().step_frames)
    model = Instant(start, takes_s)
    return World(replace(start.setup, spec=spec), start.state, model, model)


def inventor():
    """Its time includes its own work: it draws the cloud four times, and paints the rest."""
    return Engine(INVENTOR, depth_model="layout").start(SAMPLES["trail"].image)


def minute(world, takes_s):
    """Mean wall and CPU time of a step, and the slowest step, in milliseconds."""
    fps, frames, seconds, cpu_from = world.setup.spec.fps, 0, [], time.process_time()
    while frames < 60 * fps:
        started = time.perf_counter()
        frames += len(world.step(KEYS[frames // (5 * fps) % len(KEYS)]).frames)
        seconds.append(time.perf_counter() - started - takes_s)
    cpu_s = (time.process_time() - cpu_from) / len(seconds)
    return 1000 * np.array([np.mean(seconds), cpu_s, max(seconds)])


def report(what, start, takes_s=0):
    list(start().act({"keys": "wd", "seconds": 8}))  # Numba loads its kernels
    world = start()
    wall, cpu, slowest = np.transpose([minute(world, takes_s) for _ in range(MINUTES)])
    print(f"{what}: {wall.round(1)} ms a step; CPU {cpu.round()}; slowest {slowest.max():.0f}")


def h264():
    world = Engine("preview", depth_model="layout").start(SAMPLES["trail"].image)
    frames, seconds = np.concatenate([world.step("wd").frames for _ in range(3)]), []
    for _ in range(15):
        started = time.perf_counter()
        encode_segment(frames, 16)
        seconds.append(time.perf_counter() - started)
    print(f"H.264 of 12 frames: {1000 * median(seconds):.0f} ms")


RUNS = {
    "off": lambda: report("instant, memory off", lambda: instant(False)),
    "on": lambda: report("instant, memory on", lambda: instant(True)),
    "paced": lambda: report("beyond a model's 40 ms", lambda: instant(False, 0.04), 0.04),
    "inventor": lambda: report("inventor, memory on", inventor),
    "h264": h264,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        RUNS[name]()
