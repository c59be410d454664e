"""One timed run, as a worker runs it: a step's video is encoded while the next is made."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from time import perf_counter

import numpy as np

from worldengine.arrays import Pixels, Pose
from worldengine.runtime.progress import reporting
from worldengine.world import World

Encode = Callable[[Pixels, int], object]

_KEYS = ("w", "wd", "w", "wa")


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    frames: int
    """Of each viewer."""
    waits: list[float]
    """For each step, from its action to its video's bytes."""
    stages: dict[str, float]
    """Mean seconds in a step."""
    opening: Pixels
    """The first viewer's frames up to the second anchor, to compare runs by."""
    poses: Pose
    """Of those frames."""


def h264() -> Encode | None:
    """None on a machine without av."""
    try:
        from worldengine.io.video import encode_segment
    except ImportError:
        return None
    return encode_segment


def time_steps(worlds: Sequence[World], seconds: float, encode: Encode | None) -> TimedRun:
    """Step the worlds in turn for at least `seconds`, in whole periods between anchors."""
    spec = worlds[0].setup.spec
    period, frames = len(spec.step_frames), 0
    stages: Counter[str] = Counter()
    opening, sent = [], list[Future[tuple[float, float]]]()

    def send(video: Pixels, asked: float) -> tuple[float, float]:
        begun = perf_counter()
        if encode:
            encode(video, spec.fps)
        return perf_counter() - asked, perf_counter() - begun

    started, least = perf_counter(), 2 * period  # since the first period has no history
    with ThreadPoolExecutor(1) as encoder, reporting(None, f"Timing {spec.name}", 100) as advance:
        for number in count():
            share = min(number / least, (perf_counter() - started) / seconds if seconds else 1)
            advance.reach(int(100 * share), f"step {number + 1} of at least {least}")
            if number % period == 0 and share >= 1:
                break
            keys = _KEYS[frames // (2 * spec.fps) % len(_KEYS)]
            for world in worlds:
                asked = perf_counter()
                step = world.step(keys)
                if sent:
                    sent[-1].result()
                sent.append(encoder.submit(send, step.frames, asked))
                stages.update(step.timings)
                if world is worlds[0] and number < period:
                    opening.append(step)
            frames += len(step.frames)
    elapsed = perf_counter() - started
    waits, encoding = zip(*(done.result() for done in sent), strict=True)
    totals = {**stages, "encode": sum(encoding)} if encode else dict(stages)
    return TimedRun(
        elapsed,
        frames,
        list(waits),
        {name: total / len(sent) for name, total in totals.items()},
        np.concatenate([step.frames for step in opening]),
        np.concatenate([step.poses for step in opening]),
    )
