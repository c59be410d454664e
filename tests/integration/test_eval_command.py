import json
import shutil

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from tests.support.browser import Visitor, chromium
from worldengine.runtime import progress
from worldengine.samples import SAMPLES
from worldengine_server.cli import build

MARKUP = "<img src=x onerror=throw 1> $x^$ [b]"


def run(*arguments):
    common = ["eval", "--model=preview", "--size=96x64", "--image-features=none"]
    return CliRunner().invoke(build(), [*common, *map(str, arguments)], env={"COLUMNS": "200"})


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    shutil.copy(SAMPLES["trail"].image, folder / f"{MARKUP}.jpg")
    variant = f"memory=off weights='{MARKUP}'"
    result = run(folder, "-o", folder / "run", "--variant", variant)
    assert result.exit_code == 0, result.output
    assert variant in result.output
    return folder / "run"


def test_memory_brings_preview_back_to_the_photo(output):
    on, off = (v["summary"] for v in json.loads((output / "results.json").read_text())["variants"])

    assert list(on) == ["fidelity", "revisit", "camera", "worldbench"]
    assert on["revisit"]["all"]["return_psnr"] > 40 > off["revisit"]["all"]["return_psnr"]
    assert off["fidelity"]["all"]["psnr"] < 40


def test_progress_shows_without_a_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0.02)
    result = run(SAMPLES["trail"].image, "-o", tmp_path, "--suite=revisit")
    assert "Walking: 25% after" in result.output
    assert "Depth was guessed with no network (layout)" in result.output


def test_the_report_plays_its_videos_side_by_side_and_shows_names_as_text(output):
    with chromium() as browser:
        reader = Visitor(browser, (output / "report.html").as_uri())
        page, viewer = reader.page, reader.page.locator(".viewer").nth(1)
        viewer.get_by_label("Walk").select_option(f"{MARKUP}.jpg: full turn")
        viewer.get_by_role("button").click()

        def of_videos(field):
            return viewer.locator("video").evaluate_all(f"videos => videos.map(v => v.{field})")

        reader.until(lambda: min(of_videos("currentTime")) > 0.2, "playback")
        assert of_videos("duration") == pytest.approx([289 / 16] * 2, abs=0.01)
        viewer.get_by_label("Position").fill("0.5")
        assert of_videos("currentTime") == pytest.approx([289 / 32] * 2, abs=0.01)
        expect(page.get_by_role("row", name="Paper: Full model")).to_contain_text("0.8412")
        expect(viewer).to_contain_text(f"weights='{MARKUP}'")
        widths = page.locator("img").evaluate_all("images => images.map(i => i.naturalWidth)")
        assert len(widths) >= 5
        assert all(widths)
        assert reader.faults == []


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--suite=fidelity", "needs a --variant"),
        ("--suite=posed", "needs --clips"),
        ("--suite=speed", "choose from"),
        ("--video-features=i3d.pt", "two or more --clips"),
    ],
)
def test_a_run_that_would_measure_nothing_is_refused(tmp_path, argument, cause):
    result = run("-o", tmp_path / "run", argument)

    assert result.exit_code == 2
    assert cause in result.output
    assert not (tmp_path / "run").exists()
