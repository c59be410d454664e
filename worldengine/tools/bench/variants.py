"""Benchmarks a model that needs a GPU: as configured, in its variants, and the plain way."""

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
from worldengine.models.magicworld.flops import flops_per_frame
from worldengine.models.magicworld.specs import WanSpec
from worldengine.runtime.accelerator import Accelerator, open_accelerator
from worldengine.runtime.attention import is_installed
from worldengine.runtime.probe import require_gpu
from worldengine.runtime.progress import reporting
from worldengine.settings import Settings
from worldengine.tools.bench.communication import communication_share
from worldengine.tools.bench.measure import Plan, measure, open_engine
from worldengine.tools.bench.report import Report, Row
from worldengine.tools.bench.timing import TimedRun, h264
from worldengine.tools.evaluation.metrics import psnr


def run_variants(plan: Plan, report: Report) -> None:
    engine = Engine(plan.model, **_with(plan, turbo=()).options)
    spec, accelerator = engine.spec(), open_accelerator(engine.runtime)
    require_gpu(spec.name, engine.runtime.options.device, 0)
    if accelerator.device.type == "cuda":
        report.hardware = torch.cuda.get_device_name(accelerator.device)
        if plan.memory_cap_gb:
            total = torch.cuda.get_device_properties(accelerator.device).total_memory
            share = min(1.0, plan.memory_cap_gb * 1e9 / total)
            torch.cuda.set_per_process_memory_fraction(share, accelerator.device)
    elif plan.memory_cap_gb:
        raise InvalidInput("A memory cap needs a CUDA GPU.")
    report.matrix_tflops = _matrix_rate(accelerator) / 1e12

    label = " + ".join(sorted(plan.options.get("turbo", ()))) or "default"
    first, parts = _add_row(label, plan, report)
    if (devices := engine.runtime.options.parallel) > 1:
        _add_row(
            "one device", _with(replace(plan, seconds=plan.seconds / 6), parallel=1), report, first
        )
        report.parallel, report.parallel_gain = devices, report.rows[0].fps / report.rows[1].fps
    if plan.compare:
        for label, variant in _variants(plan, parts, causal=len(spec.step_frames) > 1):
            try:
                _add_row(label, variant, report, first)
            except (ModelUnavailable, StepFailed) as error:
                report.rows[0].notes.append(f"No run of {label}: {error}")
    if plan.baseline and isinstance(spec, WanSpec):
        report.rows.append(_baseline(_with(plan, eager=True, turbo=(), parallel=1), report, first))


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


def _open(plan: Plan, report: Report) -> Engine:
    gc.collect()  # the engine before this one gives its memory back
    engine = open_engine(plan, report)
    if (device := open_accelerator(engine.runtime).device).type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return engine


def _add_row(
    label: str, plan: Plan, report: Report, first: TimedRun | None = None
) -> tuple[TimedRun, list[str]]:
    """Gives the run, and the turbo parts that act on this model."""
    with _open(plan, report) as engine:
        row, done = measure(label, plan, engine, report)
        _annotate(row, plan, engine, report)
    # Two seeded decoders have nothing in common, so their difference says nothing.
    if first and not (report.weights == "seeded" and "tiny-vae" in engine.runtime.options.turbo):
        row.psnr_db = psnr(done.opening, first.opening)
    return done, sorted(filter(is_installed, engine.load().generator.approximations))


def _annotate(row: Row, plan: Plan, engine: Engine, report: Report) -> None:
    accelerator, model = open_accelerator(engine.runtime), engine.load().generator
    row.notes += [*accelerator.setbacks, *[str(model.tuning)] * bool(model.tuning)]
    devices, on_gpu = engine.runtime.options.parallel, accelerator.device.type == "cuda"
    if on_gpu:
        row.peak_memory_gb = torch.cuda.max_memory_reserved(accelerator.device) / 1e9
    if report.matrix_tflops and not accelerator.turbo and isinstance(model, DiffusionGenerator):
        flops = flops_per_frame(model, engine.settings(**plan.settings)) * row.fps * plan.viewers
        row.share_of_limit = flops / 1e12 / report.matrix_tflops / devices
    if devices > 1:
        with engine.start(plan.scene, **plan.settings) as world:
            row.communication_share = communication_share(world, on_gpu)


def _baseline(plan: Plan, report: Report, first: TimedRun) -> Row:
    engine, scene, encode = _open(plan, report), plan.scene, h264()
    model = engine.load().generator
    assert isinstance(model, DiffusionGenerator)
    assert scene.depth is not None
    path = scene.image, scene.depth, scene.camera, np.concatenate([np.eye(4)[None], first.poses])
    settings = Settings(**plan.settings)
    Baseline(model, settings.model_copy(update={"steps": 1})).run(*path)  # first-use costs
    with reporting(None, "Running the baseline", 1):
        started = perf_counter()
        frames = Baseline(model, settings).run(*path)
    if encode:
        encode(frames, model.spec.fps)
    seconds = perf_counter() - started
    row = Row("baseline", len(frames) / seconds, seconds, 1000 * seconds, 1000 * seconds)
    _annotate(row, replace(plan, viewers=1), engine, report)
    return row


def _matrix_rate(accelerator: Accelerator) -> float:
    """FLOP/s of large matrix products, in the networks' precision."""
    side, repeats = (8192, 100) if accelerator.device.type == "cuda" else (512, 20)
    matrix = torch.randn(side, side, device=accelerator.device, dtype=accelerator.dtype)
    torch.mm(matrix, matrix)
    accelerator.wait()
    started = perf_counter()
    for _ in range(repeats):
        torch.mm(matrix, matrix)
    accelerator.wait()
    return 2 * side**3 * repeats / (perf_counter() - started)
