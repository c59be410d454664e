"""Both ways to install, run outside the checkout. Dependencies come from the test environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]

USE = """
from pathlib import Path
import worldengine, worldengine_server
from worldengine.samples import SAMPLES
PAGE = Path(worldengine_server.__file__).parent / "static" / "index.html"
for path in (worldengine.__file__, worldengine_server.__file__, PAGE):
    assert Path(path).is_file() and Path(path).is_relative_to(Path.cwd()), path
assert all(path.is_file() for s in SAMPLES.values() for path in (s.image, s.depth) if path)
assert (Path(worldengine.__file__).parent / "tools/evaluation/report.html").is_file()
assert len(list(Path(worldengine.__file__).parent.glob("models/*/recipes.toml"))) == 2
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(way, tmp_path):
    if way == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, source], check=True)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    subprocess.run([sys.executable, "-c", USE], **outside)
    explore = ["explore", "street", "--keys=w", "--size=160x96", "--model=preview"]
    subprocess.run([site / "bin" / "worldengine", *explore], **outside)
    assert (tmp_path / "walk.mp4").stat().st_size > 5000
