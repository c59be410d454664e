"""A directed walk, taken elsewhere: `dataset.zip`, each frame's depth, and the cloud's marks."""

import io
import json
import zipfile

import numpy as np
import pycolmap
import pytest
from PIL import Image

from tests.support.checkpoints import tiny_engine, tiny_world
from tests.support.servers import serve
from worldengine import Engine, read_trajectory
from worldengine.camera import Camera, invert, transform
from worldengine.io.posed import read_posed_clip
from worldengine_server.client import Client

PHOTO = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
WALL = np.full((64, 96), 3, np.float32)
ACTIONS = [
    {"shot": "orbit", "amount": 25, "seconds": 1},
    {"move": [0, -0.1, -0.3], "turn": [5, 8], "seconds": 0.5},
    {"keyframes": [{"seconds": 0.5, "pose": np.eye(4).tolist()}]},
    {"keys": "w", "speed": 0.5},
]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        serve(tmp_path_factory.mktemp("dataset"), "--size=96x64", models=["preview"]) as server,
        Client(server.url) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def walk(client, tmp_path_factory):
    """The session, its acts, every pose, and the folder of its unpacked dataset."""
    session, folder = client.create(PHOTO, depth=WALL), tmp_path_factory.mktemp("walk")
    acts = [session.act(action) for action in ACTIONS]
    session.write_dataset(folder / "walk.zip")
    zipfile.ZipFile(folder / "walk.zip").extractall(folder)
    return session, acts, np.concatenate([[np.eye(4)], *(act.poses for act in acts)]), folder


def pictures(folder):
    return np.stack([Image.open(file) for file in sorted(folder.iterdir())])


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_it_reads_back_as_a_clip_of_the_photo_and_every_frame(walk):
    session, acts, poses, folder = walk
    clip = read_posed_clip(folder)
    assert np.array_equal(clip.frames, np.concatenate([[PHOTO], *map(session.frames, acts)]))
    np.testing.assert_allclose(clip.poses, poses, atol=1e-8)
    assert clip.camera.intrinsics == pytest.approx(session.view().intrinsics)


def test_masks_show_where_the_photo_is_and_depth_puts_it_on_its_wall(walk):
    _, _, poses, folder = walk
    camera, masks = Camera.centred(96, 64), pictures(folder / "masks") == 255
    for pose, millimetres, mask in zip(poses, pictures(folder / "depth"), masks, strict=True):
        points = transform(pose, camera.rays() * millimetres[..., None] / 1000)
        np.testing.assert_allclose(points[mask][:, 2], 3, rtol=0.01)
        ways = camera.rays() @ pose[:3, :3].T
        on_wall = pose[:3, 3] + ways * (3 - pose[2, 3]) / ways[..., 2:]
        in_photo = (np.abs(camera.project(on_wall) - (48, 32)) < (48, 32)).all(-1)
        assert (mask == in_photo).mean() > 0.95
    assert masks[0].all()
    assert masks.mean((1, 2)).min() < 0.8


def test_colmap_nerfstudio_and_tum_agree_with_the_session(walk):
    session, _, poses, folder = walk
    model = pycolmap.Reconstruction(folder / "sparse/0")
    images = sorted(model.images.values(), key=lambda image: image.name)
    matrices = [image.cam_from_world().matrix() for image in images]
    np.testing.assert_allclose(matrices, invert(poses)[:, :3], atol=1e-7)
    assert [image.name for image in images] == sorted(f.name for f in (folder / "images").iterdir())
    assert tuple(model.cameras[1].params) == session.view().intrinsics
    np.testing.assert_allclose([p.xyz[2] for p in model.points3D.values()], [3] * 96 * 64, 1e-3)

    meta = json.loads((folder / "transforms.json").read_text())
    right, up, back, position = np.transpose([f["transform_matrix"] for f in meta["frames"]])
    np.testing.assert_allclose(np.transpose([right, -up, -back, position]), poses, atol=1e-8)
    assert tuple(meta[key] for key in ("fl_x", "fl_y", "cx", "cy")) == session.view().intrinsics
    named = [path for frame in meta["frames"] for key, path in frame.items() if "path" in key]
    assert all((folder / path).is_file() for path in [*named, meta["ply_file_path"]])

    tum = read_trajectory(folder / "trajectory.tum")
    np.testing.assert_allclose(tum.path(16), poses, atol=1e-6)


def test_the_library_writes_the_same_files(walk, tmp_path):
    with Engine("preview", size=(96, 64)).start(PHOTO, depth=WALL) as world:
        steps = (step for action in ACTIONS for step in world.act(action))
        world.write_dataset(tmp_path / "walk.zip", steps)
    assert contents(tmp_path / "walk.zip") == contents(walk[3] / "walk.zip")


def test_each_frame_has_its_own_depth(client):
    session = client.create(PHOTO, depth=WALL)
    url = session.act({"keys": "w"}).depth_url
    depths = [np.load(io.BytesIO(client.fetch(f"{url}?index={i}")))[32, 48] for i in range(4)]
    assert depths == pytest.approx([2.9, 2.8, 2.7, 2.6], abs=0.01)


def test_a_walk_longer_than_undo_reaches_is_replayed_whole_between_acts(client, tmp_path):
    session = client.create(PHOTO, depth=WALL)
    first = session.act({"keys": "d"})
    frames = session.frames(first)
    session.act({"shot": "pan", "amount": 30, "seconds": 24})
    later = session.submit({"keys": "a", "seconds": 2})
    session.write_dataset(tmp_path / "walk.zip")
    assert later.result().step == 105
    files = contents(tmp_path / "walk.zip")
    listed = json.loads(files["cameras.json"])["frames"]
    assert len(listed) == sum(name.startswith("images/") for name in files) >= 389
    assert np.array_equal([Image.open(io.BytesIO(files[f["image"]])) for f in listed[1:5]], frames)


def test_the_cloud_marks_what_was_invented(walk):
    header, body = walk[0].cloud().split(b"end_header\n")
    assert header.endswith(b"property uchar invented\n")
    points = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "B", 3), ("invented", "?")])
    real = points[~points["invented"]]
    assert sorted(real["rgb"].tolist()) == sorted(PHOTO.reshape(-1, 3).tolist())
    assert len(points) > len(real)


def test_a_generated_frame_has_depth_and_is_masked_outside_the_photo():
    world = tiny_world(tiny_engine("magicworld-fast"))
    step = world.step({"turn": [120, 0]})
    (depth, first), (last_depth, last) = step.geometry(0), step.geometry()
    assert np.array_equal(last_depth, step.depth)
    assert (depth > 0).all()
    assert first[16:24, :40].all()  # elsewhere, the depth estimated from noise may hide the photo
    assert not first[:, -1].any()
    assert not last.any()
