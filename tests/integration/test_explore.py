import os
import subprocess
import sys

import numpy as np
import pytest

from worldengine.camera import Camera, make_pose
from worldengine.io.posed import read_posed_clip
from worldengine.io.trajectory import format_trajectory
from worldengine.io.video import read_mp4
from worldengine.samples import SAMPLES


def explore(folder, *arguments):
    command = [sys.executable, "-m", "worldengine_server", "explore", *map(str, arguments)]
    environment = os.environ | {"WORLDENGINE_SIZE": "208x128", "WORLDENGINE_MODEL": "preview"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_keys_and_the_same_path_from_a_file_give_the_same_video(tmp_path):
    poses = np.stack([make_pose((0, 0, frame / 10)) for frame in range(65)])
    (tmp_path / "path.txt").write_text(format_trajectory(poses, Camera.centred(208, 128)))
    by_keys = explore(tmp_path, SAMPLES["trail"].image, "--keys", "w,w")
    by_file = explore(tmp_path, "trail", "--trajectory", "path.txt", "-o", "path.mp4")
    assert by_keys.stdout == "walk.mp4: 64 frames from preview, depth: layout\n", by_keys.stderr
    assert by_file.returncode == 0, by_file.stderr
    keys, path = (read_mp4(tmp_path / name).astype(int) for name in ("walk.mp4", "path.mp4"))
    assert keys.shape == path.shape == (64, 128, 208, 3)
    assert np.abs(keys - path).mean() < 2 < 10 < np.abs(keys[0] - keys[-1]).mean()


def test_a_shot_is_written_as_a_dataset_at_its_own_size_and_rate(tmp_path):
    shot = "--shot", "pan", "--amount", "-9", "--seconds", "0.5"
    result = explore(tmp_path, "street", *shot, "--size", "54x98", "--fps", "8", "-o", "pan.zip")
    assert result.stdout == "pan.zip: 4 frames from preview, depth: given\n", result.stderr
    clip = read_posed_clip(tmp_path / "pan.zip")
    assert clip.frames.shape == (5, 98, 54, 3)
    np.testing.assert_allclose(clip.poses[-1], make_pose(yaw_deg=-9), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trail --keys w,x", "Unknown key 'x'"),
        ("trail", "--keys or --trajectory"),
        ("gone.jpg --keys w", "No such file"),
        ("trail --keys w --set history=all", "history"),
        ("trail --keys w -o gone/walk.mp4", "folder that exists"),
        ("photo.jpg --keys w -o photo.jpg", ".mp4"),
    ],
)
def test_a_mistake_gives_one_message_and_no_file(tmp_path, arguments, cause):
    result = explore(tmp_path, *arguments.split())
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())
