"""Benchmarks a diffusion model: as configured, in its variants, and the plain way."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import torch

from worldengine.engine import Engine
from worldengine.errors import InvalidInput, ModelUnavailable, StepFailed
from worldengine.models.magicworld.baseline import Baseline
from worldengine.models.magicworld.diffusion import DiffusionGenerator
from worldengine.models.magicworld.flops import flops_per_frame, matrix_rate
from worldengine.models.magicworld.inventory import needed
from worldengine.models.magicworld.seeded import seeded_engine
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.hub import find
from worldengine.settings import Settings
from worldengine.tools.bench.report import Report, Row
from worldengine.tools.bench.run import Plan, measure
from worldengine.tools.bench.timing import TimedRun, h264
from worldengine.tools.evaluation.metrics import psnr


def run_variants(plan: Plan, report: Report) -> None:
    engine = Engine(plan.model, **_with(plan, turbo=()).options)
    spec, runtime, accelerator = engine.spec(), engine.runtime, open_accelerator(engine.runtime)
    named = spec.folder or runtime.options.weights
    real = named or all(find(files, runtime) for files in needed(spec, runtime))
    report.weights = "real" if real else "seeded"
    if accelerator.device.type == "cuda":
        report.hardware = torch.cuda.get_device_name(accelerator.device)
        if plan.memory_cap_gb:
            total = torch.cuda.get_device_properties(accelerator.device).total_memory
            share = min(1.0, plan.memory_cap_gb * 1e9 / total)
            torch.cuda.set_per_process_memory_fraction(share, accelerator.device)
    elif plan.memory_cap_gb:
        raise InvalidInput("A memory cap needs a CUDA GPU.")
    elif not (named or runtime.options.device):
        raise InvalidInput(
            f"There is no CUDA GPU, and {spec.name} would take hours. To run it all the same, "
            "give --device cpu and a small --size."
        )
    report.matrix_tflops = matrix_rate(accelerator) / 1e12

    label = " + ".join(sorted(plan.options.get("turbo", ()))) or "default"
    first, parts = _add_row(label, plan, report)
    if plan.compare:
        for label, variant in _variants(plan, parts, causal=len(spec.step_frames) > 1):
            try:
                _add_row(label, variant, report, first)
            except (ModelUnavailable, StepFailed) as error:
                report.rows[0].notes.append(f"No run of {label}: {error}")
    if plan.baseline:
        report.rows.append(_baseline(_with(plan, eager=True, turbo=()), report, first))


def _with(plan: Plan, **options: Any) -> Plan:
    return replace(plan, options=plan.options | options)


def _variants(plan: Plan, parts: list[str], causal: bool) -> Iterator[tuple[str, Plan]]:
    plan = replace(plan, seconds=plan.seconds / 6)
    yield "eager", _with(plan, eager=True)
    if causal:
        yield "two viewers", replace(plan, viewers=2)
    for part in parts:
        yield part, _with(plan, turbo=[part])
    turbo = _with(plan, turbo=parts)
    yield "turbo", turbo
    if causal:
        yield "turbo, 2 steps", replace(turbo, settings=plan.settings | {"steps": 2})


def _open(plan: Plan, report: Report) -> tuple[Engine, float]:
    """A loaded engine, and the seconds that it took."""
    gc.collect()  # the engine before this one gives its memory back
    engine, started = Engine(plan.model, **plan.options), perf_counter()
    if report.weights == "seeded":
        engine = seeded_engine(engine, plan.scene)
    if (device := _generator(engine).accelerator.device).type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return engine, perf_counter() - started


def _generator(engine: Engine) -> DiffusionGenerator:
    generator = engine.load().generator
    assert isinstance(generator, DiffusionGenerator)
    return generator


def _add_row(
    label: str, plan: Plan, report: Report, first: TimedRun | None = None
) -> tuple[TimedRun, list[str]]:
    """Gives the walk, and the turbo parts that act on this model."""
    engine, ready = _open(plan, report)
    model = _generator(engine)
    model.capacity = plan.viewers  # no room need be kept for other models
    row, done = measure(label, plan, engine)
    row.ready_seconds = ready
    _annotate(row, plan, model, report)
    # Two seeded decoders have nothing in common, so their difference says nothing.
    if first and not (report.weights == "seeded" and "tiny-vae" in model.accelerator.turbo):
        row.psnr_db = psnr(done.opening, first.opening)
    report.rows.append(row)
    report.depth = engine.load().estimator.name
    return done, sorted(model.approximations)


def _annotate(row: Row, plan: Plan, model: DiffusionGenerator, report: Report) -> None:
    accelerator = model.accelerator
    row.notes += accelerator.setbacks
    if accelerator.device.type == "cuda":
        row.peak_memory_gb = torch.cuda.max_memory_reserved(accelerator.device) / 1e9
    if report.matrix_tflops and not accelerator.turbo:
        flops = flops_per_frame(model, Settings(**plan.settings).steps) * row.fps * plan.viewers
        row.share_of_limit = flops / 1e12 / report.matrix_tflops


def _baseline(plan: Plan, report: Report, first: TimedRun) -> Row:
    model, scene, encode = _generator(_open(plan, report)[0]), plan.scene, h264()
    assert scene.depth is not None
    path = scene.image, scene.depth, scene.camera, np.concatenate([np.eye(4)[None], first.poses])
    settings = Settings(**plan.settings)
    Baseline(model, settings.model_copy(update={"steps": 1})).run(*path)  # first-use costs
    started = perf_counter()
    frames = Baseline(model, settings).run(*path)
    if encode:
        encode(frames, model.spec.fps)
    seconds = perf_counter() - started
    row = Row("baseline", len(frames) / seconds, seconds, 1000 * seconds, 1000 * seconds)
    _annotate(row, replace(plan, viewers=1), model, report)
    return row
