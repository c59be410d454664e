"""The tuned path on a real card. `make gpu` runs this file, and prints the benchmarks."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from rich import print as show

from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from worldengine.camera import Camera, make_pose
from worldengine.models.egosim.plugin import EpipolarLayers
from worldengine.runtime.accelerator import keep_compiled_code, open_accelerator
from worldengine.tools.bench.measure import Plan
from worldengine.tools.bench.run import run
from worldengine.tools.evaluation.metrics import psnr

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"),
]

DEVICE = "cuda"
RESULTS = Path("runs", "gpu")
BFLOAT16_DB = 28
CACHE = Path.home() / ".cache" / "worldengine"


@pytest.fixture(scope="module", autouse=True)
def _compiled_code_outlives_the_run():
    """A process's first engine settles the folder, and the tiny ones have a temporary cache."""
    keep_compiled_code(CACHE / "compiled")


def uncompiled(model):
    """With CUDA graphs; the time to compile is kept for the full-size models."""
    engine = tiny_engine(model, device=DEVICE)
    accelerator = open_accelerator(engine.runtime)
    accelerator.compiler, accelerator.candidates = None, {}
    return engine


@pytest.mark.parametrize(("model", "keys"), [("magicworld-fast", "wwddawww"), ("magicworld", "wd")])
def test_worlds_that_take_turns_agree_with_the_cpu(model, keys):
    engine = uncompiled(model)
    ours, theirs = tiny_world(engine), tiny_world(engine, seed=1, prompt="rain", memory=True)
    turns = [world.step(key).frames for key in keys for world in (ours, theirs)]
    frames = np.concatenate(turns[::2])
    assert psnr(frames, frames_of(tiny_world(tiny_engine(model)), keys)) > BFLOAT16_DB
    assert open_accelerator(engine.runtime).setbacks == []


def test_a_world_resumes_between_anchors():
    world = tiny_world(uncompiled("magicworld-fast"))
    frames_of(world, "wwdd")
    resumed = uncompiled("magicworld-fast").restore(world.snapshot())
    assert psnr(frames_of(resumed, "ww"), frames_of(world, "ww")) > 45


def test_block_sparse_epipolar_layers_agree_with_the_cpu():
    torch.manual_seed(0)
    camera, walk = Camera.centred(416, 240), [make_pose((0, 0, z), 10 * z) for z in range(3)]
    layers, tokens = EpipolarLayers(64, 64, [0]), torch.randn(2, 3 * 15 * 26, 64)
    for weight in layers.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    expected, result = (
        layers.to(device)(0, tokens.to(device), layers.prepare(camera, np.array(walk), 15, 26))
        for device in ("cpu", DEVICE)
    )
    torch.testing.assert_close(result.cpu(), expected, atol=1e-2, rtol=1e-2)


def benchmark(name, model, **plan):
    """From a real photo to H.264, on the tuned path."""
    report = run(Plan(model, {"device": DEVICE, "cache": CACHE}, **plan))
    show(report)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(asdict(report), indent=2))
    torch.cuda.set_per_process_memory_fraction(1.0)
    return {row.path: row for row in report.rows}


@pytest.mark.parametrize(("model", "seconds"), [("magicworld-fast", 60), ("magicworld", 15)])
def test_full_size_agrees_with_eager(model, seconds):
    rows = benchmark(model, model, seconds=seconds, compare=True)
    notes = " ".join(rows["default"].notes)
    assert "Running without" not in notes
    assert ". Not " not in notes, "the tuning rejected a candidate"
    assert rows["eager"].psnr_db > BFLOAT16_DB


@pytest.mark.parametrize(("model", "gb"), [("magicworld-fast", 12), ("magicworld", 8)])
def test_full_size_fits_the_smallest_card(model, gb):
    """The cap binds only torch's own memory, so it leaves 0.5 GB of the card for CUDA's."""
    rows = benchmark(f"{model}-{gb}gb", model, seconds=0, baseline=False, memory_cap_gb=gb - 0.5)
    assert rows["default"].peak_memory_gb < gb
