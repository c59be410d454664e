import numpy as np
import pytest

from tests.support.clips import write_posed_clip
from worldengine.camera import Camera, make_pose
from worldengine.errors import InvalidInput
from worldengine.io.posed import PosedClip, read_posed_clip
from worldengine.io.trajectory import format_trajectory, format_tum, read_trajectory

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
        ("0 0 0 0 0 0 1\n1 0 0 0 0 0 0 1", "Line 1 .* has 7 numbers"),
        ("0 1 0 0 0 5 6 7", "Pose 0 .* quaternion"),
        (TEXT[:-40], r"Line 5 .* has \d+ numbers"),
    ],
    ids=range(9),
)
def test_a_bad_path_is_refused_with_its_line(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_trajectory(text.encode())


def lines(rows):
    return "\n".join(" ".join(map(str, np.ravel(row))) for row in rows).encode()


def stamped(microseconds, zoom=(1, 1, 1, 1), poses=POSES):
    rows = np.loadtxt(format_trajectory(poses, CAMERA).splitlines(), skiprows=1)
    rows[:, 0] = microseconds
    rows[:, 1:3] *= np.reshape(zoom, (4, 1))
    return read_trajectory(lines(rows))


@pytest.mark.parametrize(
    "write",
    [lambda poses: format_tum(poses, 1).encode(), lambda poses: lines(poses[:, :3]), lines],
    ids=["TUM", "KITTI", "4x4"],
)
def test_camera_to_world_formats_are_made_relative_to_their_first_pose(write):
    on_a_map = make_pose((350_000, 20, 4000), 70, 10) @ POSES
    trajectory = read_trajectory(write(on_a_map))
    np.testing.assert_allclose(trajectory.path(1), POSES, atol=1e-3)
    assert not trajectory.warnings(1)


def test_tum_follows_its_uneven_timestamps():
    def line(seconds):
        half_turn = np.radians(40 * seconds) / 2
        return (
            1305031102.175304 + seconds,
            0,
            0,
            seconds,
            0,
            np.sin(half_turn),
            0,
            np.cos(half_turn),
        )

    trajectory = read_trajectory(lines(map(line, [0, 0.01, 0.3, 0.3, 1.7, 2])))
    expected = [make_pose((0, 0, frame / 16), 40 * frame / 16) for frame in range(33)]
    np.testing.assert_allclose(trajectory.path(16), expected, atol=1e-5)
    assert len(trajectory.path(16, timestamps=False)) == 6


def test_a_line_is_a_frame_unless_the_timestamps_are_asked_for():
    trajectory = stamped([0, 1e6, 2e6, 3e6])
    assert len(trajectory.path(16)) == 4
    assert "takes 0.188 s. Its timestamps span 3 s" in trajectory.warnings(16)[0]
    np.testing.assert_allclose(trajectory.path(16, timestamps=True)[::16], POSES, atol=1e-7)
    assert not trajectory.warnings(16, timestamps=True)
    assert not stamped(range(4)).warnings(16)


@pytest.mark.parametrize(
    ("stamps", "cause"),
    [([0, 2e6, 1e6, 3e6], "Pose 2 is stamped before"), (0, "span 0 s"), ([0, 1, 2, 1e15], "hour")],
)
def test_timestamps_that_cannot_be_followed_are_refused(stamps, cause):
    with pytest.raises(InvalidInput, match=cause):
        stamped(stamps).path(16, timestamps=True)


def test_a_zoom_is_named():
    assert "zooms (2 times)" in stamped(0, (1, 1.3, 1.6, 2)).warnings(16)[0]
    with pytest.raises(InvalidInput, match="only zooms"):
        stamped(0, (1, 1.3, 1.6, 2), POSES[[0] * 4]).path(16)


@pytest.mark.parametrize("size", [(144, 256), (832, 480), (1280, 400)])
def test_the_focal_length_is_a_share_of_the_frames_own_size(size):
    camera = Camera.centred(*size, 266.7)
    text = format_trajectory(POSES, camera)
    shares = np.loadtxt(text.splitlines(), skiprows=1)[0, 1:5]
    assert shares * (size * 2) == pytest.approx(camera.intrinsics)
    read_back = read_trajectory(text.encode()).cameras(*size)[0]
    assert read_back.intrinsics == pytest.approx(camera.intrinsics)


def test_a_posed_clip_reads_back(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 16, 32, 3), dtype=np.uint8)
    depths = [np.full((16, 32), 2.5, np.float32), None, None, None]
    write_posed_clip(tmp_path, PosedClip(frames, POSES, Camera.centred(32, 16), depths))
    clip = read_posed_clip(tmp_path)
    assert (clip.frames == frames).all()
    assert clip.camera == Camera.centred(32, 16)
    np.testing.assert_allclose(clip.poses, POSES)
    np.testing.assert_allclose(clip.depths[0], 2.5)
