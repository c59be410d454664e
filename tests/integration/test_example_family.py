"""The family in `examples/`, installed with pip, works wherever a built-in model does."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import Visitor, chromium
from tests.support.servers import PHOTO, ROOT, serve, wait_until
from worldengine.io.video import read_mp4


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the example."""
    site, pip = tmp_path_factory.mktemp("site"), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--target", site, ROOT / "examples" / "fog"], check=True)
    return {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}


def test_it_explores_benchmarks_and_evaluates(installed, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "worldengine_server", *arguments, "--size=96x64"]
        environment = os.environ | installed | {"WORLDENGINE_MODEL": "fog"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment)

    run("explore", "street", "--keys=w")
    assert read_mp4(tmp_path / "walk.mp4").shape == (32, 64, 96, 3)
    report = json.loads(run("bench", "--seconds=0"))
    assert (report["model"], len(report["rows"])) == ("fog", 1)
    run("eval", PHOTO, "--suite=revisit", "--image-features=none")
    (variant,) = json.loads((tmp_path / "evaluation" / "results.json").read_text())["variants"]
    assert variant["identity"] == "fog-1"
    assert variant["summary"]["revisit"]["all"]["frozen"] == 0


def test_it_is_served_and_walked_in_the_page(installed, tmp_path):
    with (
        serve(tmp_path, "--size=160x96", models=["fog"], env=installed) as server,
        chromium() as browser,
    ):
        visitor = Visitor(browser, server.url)
        expect(visitor.page.get_by_role("radio", name="fog")).to_be_checked()
        visitor.choose_sample()
        visitor.page.keyboard.down("w")
        wait_until(lambda: server.session(visitor.session)["pose"][2][3] > 0.5, "a step forward")
        assert server.session(visitor.session)["model"] == "fog"
        assert visitor.faults == []
