import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import gymnasium
import httpx
import numpy as np
import pytest
from gymnasium.error import InvalidAction
from gymnasium.utils.env_checker import check_env
from PIL import ExifTags, Image

from tests.support import stand_ins
from tests.support.servers import PHOTO, serve
from tests.support.worlds import engine
from worldengine import Keys, Move, Poses
from worldengine.camera import heading, make_pose
from worldengine.errors import InvalidInput, ModelUnavailable
from worldengine.io.trajectory import read_trajectory
from worldengine.io.video import read_mp4
from worldengine_server import client as client_module
from worldengine_server.client import Client, Unreachable, problem_of
from worldengine_server.errors import (
    IdempotencyMismatch,
    LimitReached,
    NotFound,
    RateLimited,
    Unauthorized,
)

KEY = "a-key-for-the-client-tests"
WALK = "worldengine_server.gym:Walk-v0"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = ["preview", stand_ins.SLOW, stand_ins.BROKEN]
    arguments = "--size=96x64", "--max-minutes=0.1"
    with serve(tmp_path_factory.mktemp("client"), *arguments, models=models, key=KEY) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, KEY) as client:
        yield client
        for view in client.sessions():
            client.session(view.id).delete()


class Watched(httpx.HTTPTransport):
    """Notes each status. With `lossy`, every other answer is lost after the server has acted."""

    def __init__(self, lossy=False):
        super().__init__()
        self.lossy, self.statuses = lossy, []

    def handle_request(self, request):
        response = super().handle_request(request)
        response.read()
        self.statuses.append(response.status_code)
        if self.lossy and len(self.statuses) % 2:
            raise httpx.ReadError("lost on the way back")
        return response


def test_the_client_and_the_environment_load_no_torch_or_fastapi():
    code = "import sys, worldengine_server.gym; print({'torch', 'fastapi'} & sys.modules.keys())"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_remote_world_equals_a_local_one(client):
    photo = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    start = {"depth": np.full((64, 96), 5, np.float32), "intrinsics": (70, 70, 48, 32)}
    session = client.create(photo, **start, memory=False)
    world = engine(size=(96, 64)).start(photo, **start, memory=False)
    path = Poses.of(make_pose((0, 0, 1), 5)[None])

    np.testing.assert_array_equal(session.frame(), photo)
    for action in ("w", Keys(keys="wa", seconds=0.5), Move(turn=(9, 2)), path):
        act, steps = session.act(action), list(world.act(action))
        np.testing.assert_array_equal(
            session.frames(act), np.concatenate([s.frames for s in steps])
        )
        np.testing.assert_allclose(act.pose, world.pose)
    np.testing.assert_array_equal(session.depth(), world.depth)


def test_undo_fork_share_and_exports(client):
    with client.create(PHOTO, prompt="hills", seed=7) as session:
        first = session.act("w")
        session.act({"keys": "d", "seconds": 1}, "snow")
        fork = session.fork()

        assert session.undo().step == 1
        np.testing.assert_array_equal(session.frame(), session.frame(first))
        assert len(read_mp4(client.fetch(first.video_url))) == len(first.poses) == 4
        assert session.share().token
        session.unshare()
        assert not session.view().shared

    [view] = client.sessions()
    assert (view.id, view.step, view.prompt, view.settings.seed) == (fork.id, 5, "snow", 7)
    assert len(read_mp4(fork.video())) == 20
    assert len(read_trajectory(fork.trajectory().encode()).poses) == 21
    assert fork.cloud().startswith(b"ply")


def test_sessions_reads_every_page(client, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE", 2)
    ids = {client.create(PHOTO).id for _ in range(5)}

    assert {view.id for view in client.sessions()} == ids


def test_a_request_whose_answer_is_lost_applies_once(server, client):
    with Client(server.url, KEY, transport=Watched(lossy=True)) as unlucky:
        session = unlucky.create(PHOTO)
        assert [session.act("w").step for _ in range(3)] == [1, 2, 3]
        assert session.undo().step == 2
        fork = session.fork()
        session.delete()

    assert [(view.id, view.step) for view in client.sessions()] == [(fork.id, 2)]


def test_the_callers_own_key_outlives_the_client(server, client):
    session = client.create(PHOTO, idempotency_key="world")
    act = session.act("w", idempotency_key="first")

    with Client(server.url, KEY) as later:
        again = later.create(PHOTO, idempotency_key="world")
        assert again.act("w", idempotency_key="first") == act
        with pytest.raises(IdempotencyMismatch):
            again.act("s", idempotency_key="first")


def test_a_long_act_is_polled(server, monkeypatch):
    monkeypatch.setattr(client_module, "_HOLD_S", 0)
    wire = Watched()
    with Client(server.url, KEY, transport=wire) as client:
        session = client.create(PHOTO, model="slow")
        pending = session.submit("w")
        assert pending.poll() is None
        assert session.act("w").step == 2
        assert pending.result().step == 1
        session.delete()

    assert wire.statuses.count(202) >= 3


def test_errors_arrive_as_the_servers_own_classes(server, client):
    with pytest.raises(InvalidInput, match="photo") as refused:
        client.create(b"not a picture")
    assert problem_of(refused.value).status == 422
    with pytest.raises(NotFound):
        client.session("../models").view()
    with pytest.raises(ModelUnavailable, match="weights are missing"):
        client.create(PHOTO, model="broken")
    with pytest.raises(LimitReached):
        client.create(PHOTO).act({"keys": "w", "seconds": 7})
    with Client(server.url, "wrong") as stranger, pytest.raises(Unauthorized):
        stranger.sessions()


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as threads:
        acts = threads.map(client.create(PHOTO).act, "w" * 8)

    assert sorted(act.step for act in acts) == list(range(1, 9))


def test_a_rate_limit_is_raised_or_waited_out(tmp_path):
    wire = Watched()
    with (
        serve(tmp_path, "--max-rate=1", models=["preview"], ready=False) as server,
        Client(server.url, patience_s=0, transport=wire) as client,
    ):
        with pytest.raises(RateLimited):
            [client.sessions() for _ in range(100)]
        client.patience_s, wire.statuses = 60, []
        while 429 not in wire.statuses:
            assert client.sessions() == []

    assert wire.statuses[-2:] == [429, 200]
    assert wire.statuses.count(429) == 1


def test_a_gateway_is_retried_until_patience_ends():
    calls = []

    def gateway(request):
        calls.append(request)
        return httpx.Response(502, text="<html>Bad Gateway</html>")

    with pytest.raises(Unreachable, match="502 Bad Gateway"):
        Client(patience_s=0.5, transport=httpx.MockTransport(gateway)).models()

    assert 1 < len(calls) < 10


@pytest.mark.parametrize("keys", [("w", "ad", ""), None])
@pytest.mark.filterwarnings("error")
def test_the_environment_passes_gymnasiums_checker(server, client, keys):
    with gymnasium.make(WALK, photo=PHOTO, url=server.url, api_key=KEY, keys=keys) as env:
        check_env(env.unwrapped)

    assert client.sessions() == []


def test_an_episode_walks_is_rewarded_and_is_truncated_at_the_servers_limit(server):
    def ahead(frame, pose):
        return pose[2, 3]

    with gymnasium.make(WALK, photo=PHOTO, url=server.url, api_key=KEY, reward=ahead) as env:
        photo, _ = env.reset(seed=5)
        frame, reward, _, truncated, info = env.step(1)
        assert env.unwrapped.session.view().settings.seed == 5
        assert reward == pytest.approx(0.4)
        assert (frame != photo).any()
        assert np.array_equal(info["depth"], env.unwrapped.session.depth())
        assert tuple(info["intrinsics"]) == env.unwrapped.session.view().intrinsics
        assert info["blocked"] is False
        with pytest.raises(InvalidAction):
            env.step(-1)
        while not truncated:
            *_, truncated, info = env.step(0)
        assert info["step"] == 24


def test_an_environment_has_its_own_size_and_rate_and_tells_of_a_wall(server):
    photo, wall = np.zeros((90, 60, 3), np.uint8), np.ones((9, 6), np.float32)
    world = {"photo": photo, "depth": wall, "size": "auto", "fps": 8, "collision": True}
    with gymnasium.make(WALK, url=server.url, api_key=KEY, **world) as env:
        assert env.reset()[0].shape == env.observation_space.shape == (96, 64, 3)
        assert heading(env.step(4)[4]["pose"])[0] == pytest.approx(10)
        assert [env.step(1)[4]["blocked"] for _ in range(2)][-1]


def test_a_session_has_its_own_size_rate_lens_and_depth_scale(client):
    exif, photo = Image.Exif(), io.BytesIO()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 50
    Image.open(PHOTO).resize((120, 90)).save(photo, "JPEG", exif=exif)
    depth = {"depth": np.full((30, 40), 10_000, np.uint16), "depth_scale": 5000}
    session = client.create(photo.getvalue(), size=(54, 98), fps=24, **depth)
    assert session.depth() == pytest.approx(np.full((98, 54), 2), abs=1e-3)
    assert session.act({"keys": "w", "seconds": 0.5}).pose[2][3] == pytest.approx(0.8)
    fork = session.fork()
    assert fork.act({"keys": "s", "seconds": 0.5}).pose[2][3] == pytest.approx(0, abs=1e-6)
    with av.open(io.BytesIO(fork.video())) as video:
        assert video.duration == 1_000_000
    assert read_mp4(fork.video()).shape == (24, 98, 54, 3)
    assert fork.view().intrinsics_source == "exif"
    continued = client._post(fork._url("/continue"), None).json()
    assert (continued["width"], continued["height"], continued["fps"]) == (54, 98, 24)
    plain = client.create(photo.getvalue(), intrinsics="ignore-exif").view()
    assert (plain.intrinsics_source, plain.width, plain.height, plain.fps) == (
        "default",
        96,
        64,
        16,
    )
    with pytest.raises(InvalidInput, match="from 8 to 60"):
        client.create(PHOTO, fps=61)


def test_continuous_actions_are_shares_of_the_top_speeds(server):
    with gymnasium.make(WALK, photo=PHOTO, url=server.url, api_key=KEY, keys=None) as env:
        env.reset()
        pose = env.step(np.array([0, 0, 0.5, 3, 0], np.float32))[-1]["pose"]

    assert pose[:3, 3] == pytest.approx([0, 0, 0.5 * 4.8 / 4])
    assert heading(pose) == pytest.approx((120 / 4, 0))
