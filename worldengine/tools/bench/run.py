"""What to benchmark, and one measurement of it. This module loads no torch."""

import os
import platform
import resource
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from time import perf_counter
from typing import Any

from worldengine.engine import Engine, ModelLike
from worldengine.io.scene import Scene, open_scene
from worldengine.samples import SAMPLES
from worldengine.settings import Settings, validated
from worldengine.tools.bench.report import Report, Row
from worldengine.tools.bench.timing import TimedRun, h264, walk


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


def run(plan: Plan) -> Report:
    validated(Settings, plan.settings)
    engine = Engine(plan.model, **plan.options)
    spec, cpu = engine.spec(), f"{os.cpu_count()} {platform.machine()} cores"
    report = Report(spec.name, "none", f"{spec.width}×{spec.height}", h264() is not None, cpu)
    if spec.files:
        from worldengine.tools.bench.variants import run_variants

        run_variants(plan, report)
    else:
        report.rows.append(measure("default", plan, engine)[0])
        report.depth = engine.load().estimator.name
    return report


def measure(label: str, plan: Plan, engine: Engine) -> tuple[Row, TimedRun]:
    started = perf_counter()
    engine.load()
    ready = perf_counter() - started
    with ExitStack() as stack:
        worlds = [
            stack.enter_context(engine.start(plan.scene, **plan.settings))
            for _ in range(plan.viewers)
        ]
        done = walk(worlds, plan.seconds, h264())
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
    return row, done
