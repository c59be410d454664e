"""The README's examples, run as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.puppet import PUPPET
from tests.support.servers import PHOTO, ROOT, serve
from worldengine.io.video import read_mp4


def example(language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    (block,) = (block for block in blocks if containing in block)
    return block


def test_the_python_example_walks(capsys):
    exec(example("python", "Engine"), {})
    assert capsys.readouterr().out.startswith("(4, 480, 832, 3)")


@pytest.mark.skipif(not all(map(shutil.which, ("curl", "jq"))), reason="needs curl and jq")
def test_the_shell_example_acts_and_writes_a_video(tmp_path):
    shutil.copy(PHOTO, tmp_path / "photo.jpg")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "WORLDENGINE_MODEL": "preview",
        "WORLDENGINE_SIZE": "96x64",
        "no_proxy": "*",
    }
    with serve(tmp_path, models=[PUPPET]) as server:
        script = example("sh", "curl").replace("localhost:8000", f"127.0.0.1:{server.port}")
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, check=True)
        (session,) = server.get("/sessions").json()["sessions"]
    assert session["pose"][2][3] == pytest.approx(3.2)
    assert len(read_mp4(tmp_path / "walk.mp4")) == 128
