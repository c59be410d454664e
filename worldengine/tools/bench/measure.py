"""What to benchmark, and one measurement of it. This module loads no torch."""

import resource
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from time import perf_counter
from typing import Any

from worldengine.engine import Engine, ModelLike
from worldengine.family import finish
from worldengine.io.scene import Scene, open_scene
from worldengine.samples import SAMPLES
from worldengine.tools.bench.report import Report, Row
from worldengine.tools.bench.timing import TimedRun, h264, time_steps


@dataclass(frozen=True)
class Plan:
    model: ModelLike
    options: dict[str, Any] = field(default_factory=dict)
    """Of the engine."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Of its worlds."""
    seconds: float = 60
    viewers: int = 1
    compare: bool = False
    """Also run eager, two viewers and each turbo part, for a sixth of the time each."""
    baseline: bool = True
    memory_cap_gb: float | None = None

    @cached_property
    def scene(self) -> Scene:
        spec, sample = Engine(self.model, **self.options).spec(), SAMPLES["street"]
        return open_scene(sample.image, (spec.width, spec.height), sample.depth)


def open_engine(plan: Plan, report: Report) -> Engine:
    engine = Engine(plan.model, **plan.options)
    if report.weights != "seeded":
        return engine
    from worldengine.tools.bench.stand_ins import seeded_engine

    return seeded_engine(engine, plan.scene)


def measure(label: str, plan: Plan, engine: Engine, report: Report) -> tuple[Row, TimedRun]:
    """Adds the row to the report."""
    started = perf_counter()
    loaded = engine.load()
    ready = perf_counter() - started
    loaded.generator.capacity = plan.viewers  # no room need be kept for other models
    if not loaded.generator.warm_up_steps:  # or the first row would pay for all first uses
        finish(loaded.warm_up(1))
    with ExitStack() as stack:
        worlds = [
            stack.enter_context(engine.start(plan.scene, **plan.settings))
            for _ in range(plan.viewers)
        ]
        done = time_steps(worlds, plan.seconds, h264())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    row = Row(
        path=label,
        fps=done.frames / done.seconds,
        seconds=done.seconds,
        first_frame_ms=1000 * median(done.waits),
        slowest_ms=1000 * max(done.waits),
        peak_memory_gb=peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024),
        ready_seconds=ready,
        stages_ms={name: 1000 * spent for name, spent in done.stages.items()},
    )
    report.rows.append(row)
    report.depth = loaded.estimator.name
    return row, done
