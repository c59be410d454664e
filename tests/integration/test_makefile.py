"""What `make serve` sets up for a GPU. The driver, pip and apt are scripts that print calls."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = """
case "$2" in
  *include*) echo "$PWD/include";;
  *version_info*) echo python3.12-dev;;
  *) echo "python $*";;
esac
"""


@pytest.fixture
def make_serve(tmp_path):
    def run(driver, *arguments, apt_works=True):
        scripts = {
            "bin/nvidia-smi": f"echo {driver}; echo {driver}" if driver else "echo failed; exit 9",
            ".ci/tools": f'echo "apt $*"; exit {int(not apt_works)}',
            ".venv/bin/python": PYTHON,
            ".venv/bin/pip": "",
            ".venv/bin/worldengine": 'echo "worldengine $*"',
        }
        for name, body in scripts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        return subprocess.check_output(
            ["make", "--silent", "serve", *arguments],
            cwd=tmp_path,
            env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"},
            stderr=subprocess.STDOUT,
            text=True,
        )

    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy2(ROOT / name, tmp_path)
    return run


@pytest.mark.parametrize(
    ("driver", "arguments", "cuda_12"),
    [
        ("570.133.20", [], True),
        ("580.65.06", [], False),
        ("580.65.06", ["TORCH_BUILD=cu126"], True),
        (None, [], False),
    ],
)
def test_torch_suits_the_driver_and_is_installed_once(make_serve, driver, arguments, cuda_12):
    first, *_ = make_serve(driver, *arguments).splitlines()
    pinned = (ROOT / "constraints.txt").read_text().split()[0]
    assert first.endswith(f"/whl/cu126 {pinned}+cu126" if cuda_12 else "--editable .")
    assert "pip install" not in make_serve(driver, *arguments)


def test_only_a_gpu_machine_gets_what_compilation_lacks(make_serve, tmp_path):
    assert "apt" not in make_serve(None)
    assert "apt gcc g++\napt python3.12-dev\n" in make_serve("580.65.06")
    (tmp_path / "include").mkdir()
    (tmp_path / "include/Python.h").touch()
    assert "-dev" not in make_serve("580.65.06")


def test_what_cannot_be_installed_is_named_and_the_server_still_starts(make_serve):
    said = make_serve("580.65.06", apt_works=False)
    assert "Install gcc and g++" in said
    assert "Python.h" in said
    assert said.endswith("worldengine serve\n")
