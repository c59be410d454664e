"""The world is still there when you turn back, through the API. `-s` prints the figures."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.inventor import INVENTOR
from tests.support.servers import serve
from tests.support.worlds import SIZE
from worldengine.camera import Camera, make_pose, transform
from worldengine.io.photo import encode_png
from worldengine.procedural import photograph
from worldengine.tools.evaluation.metrics import psnr

CAMERA = Camera.centred(*SIZE)
WALKS = {
    "a full turn": [{"turn": [30, 0]}] * 12,
    "5 m out and back": [{"move": [0, 0, 1]}] * 5 + [{"move": [0, 0, -1]}] * 5,
}
MODELS = pytest.mark.parametrize("model", ["preview", "inventor"])


def street(pose=None):
    return photograph(5, CAMERA, pose, kind="street", supersample=2)


@pytest.fixture(scope="module")
def start():
    return street()


@pytest.fixture(scope="module")
def walk(tmp_path_factory, start):
    """Takes the actions with memory on and off, and gives each act's last frame."""
    folder, depth = tmp_path_factory.mktemp("revisit"), io.BytesIO()
    np.save(depth, start[1])
    with serve(folder, "--size", "416x240", models=["preview", INVENTOR]) as server:

        def frames(model, actions, memory):
            files = {"image": encode_png(start[0]), "depth": depth.getvalue()}
            created = server.http.post(
                "/sessions", files=files, data={"model": model, "memory": memory}
            )
            session = created.raise_for_status().json()["id"]
            for action in actions:
                png = server.http.get(server.act(session, **action)["frame_url"]).content
                yield np.asarray(Image.open(io.BytesIO(png)))

        yield lambda model, actions: [list(frames(model, actions, on)) for on in (True, False)]


def report(what, on_db, off_db):
    print(f"\n{what}: {on_db:.1f} dB with memory, {off_db:.1f} dB without")


@MODELS
@pytest.mark.parametrize("name", WALKS)
def test_the_photo_comes_back(walk, start, model, name):
    on, off = walk(model, WALKS[name])
    report(f"{model}, {name}", psnr(on[-1], start[0]), psnr(off[-1], start[0]))
    assert psnr(on[-1], start[0]) >= 30 > psnr(off[-1], start[0])
    assert max(psnr(frame, start[0]) for frame in on[:-1]) < 22


@MODELS
def test_a_place_first_seen_on_the_way_comes_back(walk, start, model):
    there = [{"move": [0, 0, 1], "turn": [40, 0]}] * 3
    away_and_back = [{"move": [0, 0, -1]}, *[{"turn": [60, 0]}] * 6, {"move": [0, 0, 1]}]
    on, off = walk(model, there + away_and_back)
    report(f"{model}, a place on the way", psnr(on[-1], on[2]), psnr(off[-1], off[2]))
    assert psnr(on[-1], on[2]) >= 28 > psnr(off[-1], off[2])
    assert max(psnr(frame, on[2]) for frame in [start[0], *on[4:-3]]) < 22


@MODELS
def test_a_return_that_is_a_little_off_shows_the_true_view(walk, start, model):
    pose = make_pose((0.3, 0, 0), yaw_deg=5)
    truth, depth = street(pose)
    # Seen pixels are those whose true surface is in the first view, unhidden.
    points = transform(pose, CAMERA.rays() * depth[..., None])
    pixels = np.floor(CAMERA.project(points)).astype(int)
    columns, rows = np.moveaxis(pixels.clip(0, np.subtract(SIZE, 1)), -1, 0)
    seen = ((pixels >= 0) & (pixels < SIZE)).all(-1)
    seen &= np.abs(start[1][rows, columns] / points[..., 2] - 1) < 0.05

    on, off = walk(model, [*WALKS["5 m out and back"], {"poses": [pose.tolist()]}])
    report(f"{model}, off by 0.3 m and 5°", psnr(on[-1], truth, seen), psnr(off[-1], truth, seen))
    assert seen.mean() > 0.8
    assert psnr(on[-1], truth, seen) >= 25 > psnr(off[-1], truth, seen)
