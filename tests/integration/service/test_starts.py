"""Sessions from a clip and from a panorama, and a walk to the world's edge."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.clips import write_posed_clip
from tests.support.servers import problem, serve
from tests.support.viewers import watch
from worldengine.camera import Camera, make_pose
from worldengine.io.photo import encode_png
from worldengine.io.posed import PosedClip
from worldengine_server.client import Client

RED, BLUE = (200, 30, 30), (30, 30, 200)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("starts"), "--size=64x32", models=["preview"]) as server:
        yield server


@pytest.fixture
def clip(tmp_path):
    """A red wall 3 m ahead, and a blue one behind."""
    frames = np.stack([np.full((32, 64, 3), colour, np.uint8) for colour in (RED, BLUE)])
    poses = np.stack([np.eye(4), make_pose((0, 0, -0.5), 180)])
    depths = [np.full((32, 64), 3, np.float32)] * 2
    write_posed_clip(tmp_path / "clip", PosedClip(frames, poses, Camera.centred(64, 32), depths))
    return Path(shutil.make_archive(tmp_path / "clip", "zip", tmp_path / "clip")).read_bytes()


def started(server, files, **fields):
    return server.http.post("/sessions", files=files, data=fields).raise_for_status().json()["id"]


def colours_ahead_and_behind(server, session):
    ahead = server.frame(session)
    server.act(session, turn=[180, 0])
    return [
        Image.open(io.BytesIO(png)).getpixel((32, 16)) for png in (ahead, server.frame(session))
    ]


def test_a_zip_of_a_clip_starts_a_session(server, clip):
    assert colours_ahead_and_behind(server, started(server, {"clip": clip})) == [RED, BLUE]
    refused = server.http.post("/sessions", files={"clip": clip[:200]})
    assert problem(refused) == (422, "invalid_input")


def test_the_client_sends_a_clips_folder(server, clip, tmp_path):
    with Client(server.url) as client:
        session = client.create(clip=tmp_path / "clip").id
    assert colours_ahead_and_behind(server, session) == [RED, BLUE]


def test_a_panorama_starts_a_session(server):
    panorama = np.full((64, 128, 3), BLUE, np.uint8)
    panorama[:, 32:96] = RED
    session = started(server, {"image": encode_png(panorama)}, projection="equirectangular")
    assert colours_ahead_and_behind(server, session) == [RED, BLUE]


def test_acts_and_the_stream_say_when_a_move_is_blocked(server, clip):
    session = started(server, {"clip": clip})
    with watch(server, session) as viewer:
        viewer.wait_for("reset")
        assert not server.act(session, keys="w")["blocked"]
        assert not viewer.wait_for("step")["blocked"]
        act = server.act(session, move=[0, 0, 9])
        assert act["blocked"]
        assert act["steps"][0]["blocked"]
        assert viewer.wait_for("step", step=2)["blocked"]
        viewer.steer((0, 0, 9))
        assert viewer.wait_for("settled")["blocked"]
