import numpy as np
import pytest

from worldengine.camera import Camera, make_pose
from worldengine.errors import InvalidInput
from worldengine.io.posed import PosedClip, read_posed_clip, write_posed_clip
from worldengine.io.trajectory import format_trajectory, read_trajectory

CAMERA = Camera.centred(832, 480)
POSES = np.stack([make_pose((i / 10, 0, i), 7 * i, -i) for i in range(4)])
TEXT = format_trajectory(POSES, CAMERA)
ROWS = TEXT.partition("\n")[2]

FORMS = {
    "plain": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "BOM": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("title", ["", "\n", "https://example.com/watch?v=1\n", "Take 2\n"])
def test_a_path_reads_back_whole_however_it_was_saved(form, title):
    trajectory = read_trajectory(FORMS[form](title + ROWS).encode())
    np.testing.assert_allclose(trajectory.poses, POSES, atol=1e-7)
    assert trajectory.cameras(832, 480)[0].intrinsics == pytest.approx(CAMERA.intrinsics)


@pytest.mark.parametrize("form", FORMS)
def test_real_paths_load_whole(real_data, form):
    lengths = {"cameractrl": 16, "videox": 81, "magicworld": 406}
    files = list((real_data / "trajectories").iterdir())
    assert len(files) == 6
    for file in files:
        poses = read_trajectory(FORMS[form](file.read_text()).encode()).poses
        assert len(poses) == lengths[file.name.partition("-")[0]]
        np.testing.assert_allclose(poses[0], np.eye(4), atol=1e-9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("only a title\n", "no poses"),
        (ROWS.replace(" 0 0 1 ", " 0 0 nan ", 1), "Line 1 .* NaN"),
        (ROWS.replace(" 0 0 1 ", " 0 0 2 ", 1), "Pose 0 is not rigid"),
        (ROWS.replace(" 0 0 1 ", " 0 0 -1 ", 1), "mirrors"),
        (ROWS.replace(".", ","), "Line 1 .* point"),
        (ROWS.replace(" ", ","), "Line 1 .* spaces"),
        (TEXT[:-40], r"Line 5 .* has \d+ numbers"),
    ],
    ids=range(7),
)
def test_a_bad_path_is_refused_with_its_line(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_trajectory(text.encode())


def test_a_posed_clip_reads_back(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 16, 32, 3), dtype=np.uint8)
    depths = [np.full((16, 32), 2.5, np.float32), None, None, None]
    write_posed_clip(tmp_path, PosedClip(frames, POSES, Camera.centred(32, 16), depths))
    clip = read_posed_clip(tmp_path)
    assert (clip.frames == frames).all()
    assert clip.camera == Camera.centred(32, 16)
    np.testing.assert_allclose(clip.poses, POSES)
    np.testing.assert_allclose(clip.depths[0], 2.5)
