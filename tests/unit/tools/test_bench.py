import json
import re
import subprocess
import sys
from functools import partial

import pytest

from tests.support.checkpoints import SIZE, tiny_weights
from worldengine.errors import InvalidInput
from worldengine.models.magicworld import seeded
from worldengine.models.wan.dit import DiTConfig
from worldengine.runtime import progress
from worldengine.tools.bench import run as bench_run
from worldengine.tools.bench.measure import Plan
from worldengine.tools.bench.run import run

BARE = (
    "import sys; sys.modules.update(av=None, fastapi=None); "
    "from worldengine_server.cli import main; main()"
)


def test_the_command_prints_a_table_and_json_without_av_or_fastapi():
    options = "--model preview --size 160x96 --seconds 0.3 --viewers 2"
    done = subprocess.run(
        [sys.executable, "-c", BARE, "bench", *options.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    report = json.loads(done.stdout)
    (row,) = report["rows"]
    assert (report["weights"], report["h264"]) == ("none", False)
    assert row["seconds"] >= 0.3
    assert f"{row['fps']:.1f}" in done.stderr
    assert "encoding is left out" in done.stderr


def test_each_turbo_part_has_its_own_gain_and_error():
    options = {
        "weights": tiny_weights(),
        "size": (16, 16),
        "depth_model": "layout",
        "device": "cpu",
    }
    report = run(Plan("wan-camera", options, {"steps": 6}, seconds=0, compare=True))
    rows = {row.path: row for row in report.rows}
    assert list(rows) == ["default", "eager", "fp8", "step-cache", "tiny-vae", "turbo", "baseline"]
    assert (report.weights, report.h264) == ("real", True)
    assert rows["eager"].psnr_db == 100
    assert rows["tiny-vae"].psnr_db < 60
    assert rows["default"].fps * rows["default"].seconds == pytest.approx(64)
    assert {"denoise", "decode", "depth", "encode"} <= set(rows["default"].stages_ms)
    assert rows["default"].share_of_limit > 0


def test_without_weights_it_runs_seeded_ones_and_says_so(monkeypatch):
    monkeypatch.setattr(bench_run, "find", lambda *_: None)
    monkeypatch.setattr(seeded, "DiTConfig", partial(DiTConfig, 32, 32, 2, 1, image_dim=32))
    monkeypatch.setattr(seeded, "PictureEncoder", partial(seeded.PictureEncoder, 32, 32, 2))
    monkeypatch.setattr(seeded, "WanVAE", partial(seeded.WanVAE, 4))
    options = {"size": SIZE, "device": "cpu", "depth_model": "layout"}
    report = run(Plan("magicworld-fast", options, {"steps": 1}, seconds=0))
    assert report.weights == "seeded"
    assert [round(row.fps * row.seconds) for row in report.rows] == [160, 80]


def test_a_slow_run_shows_progress_in_a_log_and_names_the_refresh_pass(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0.02)
    options = {"weights": tiny_weights(), "size": (16, 16), "depth_model": "layout"}
    plan = Plan("magicworld-fast", options | {"device": "cpu"}, {"steps": 1}, 0, baseline=False)
    (row,) = run(plan).rows
    assert re.search(r"Timing magicworld-fast: \d+% .* of at least 14\n", capsys.readouterr().err)
    assert row.stages_ms["refresh"] > row.stages_ms["remember"]


def test_a_memory_cap_is_never_silently_ignored():
    with pytest.raises(InvalidInput, match="needs a CUDA GPU"):
        run(Plan("magicworld", {"device": "cpu"}, memory_cap_gb=20))


@pytest.mark.soak
def test_a_group_has_its_gain_over_one_device_and_its_share_of_communication():
    options = {"weights": tiny_weights(), "size": SIZE, "depth_model": "layout", "device": "cpu"}
    report = run(Plan("magicworld", options | {"parallel": 2}, {"steps": 2}, seconds=0))
    group, one, baseline = report.rows
    assert (one.path, baseline.path) == ("one device", "baseline")
    assert (report.parallel, report.parallel_gain) == (2, group.fps / one.fps)
    assert 0 < group.communication_share < 1
    assert one.communication_share is None
    assert one.psnr_db > 60
