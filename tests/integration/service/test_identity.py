"""Workers whose models have one name and different identities."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support.puppet import PUPPET
from tests.support.servers import cluster, problem
from tests.support.viewers import watch
from worldengine.errors import CheckpointMismatch
from worldengine.io.video import read_mp4
from worldengine_server.client import Client
from worldengine_server.state.database import Database
from worldengine_server.state.records import HEADS, WORKERS

TURBO = {"models": [PUPPET], "env": {"PUPPET_IDENTITY": "puppet + turbo"}}


def as_released(db, session):
    """Release 0.1.0 kept no identity in a session's head."""
    head = db.get(HEADS, session)
    db.change().put(HEADS, session, replace(head, setup=replace(head.setup, identity=None))).apply()


def forget_stopped_workers(db):
    """As if they had been gone for too long to be waited for."""
    for name, status in db.all(WORKERS).items():
        if status.expires <= db.now():
            db.change().put(WORKERS, name, None).apply()


def test_a_world_goes_only_to_its_own_identity_and_is_not_lost_without_it(tmp_path):
    with cluster(tmp_path) as pool:
        server, plain = pool.ready(models=[PUPPET])
        db = Database.open(pool.redis.url, str(server.data))
        session = server.create(seed=5)
        last = server.act(session, keys="w", seconds=1.5, prompt="dusk")
        exact, setup = server.frame(session), db.get(HEADS, session).setup
        assert (setup.identity, setup.estimator) == ("puppet", "layout")
        pool.worker(**TURBO)
        server.wait_workers(2)

        # The other worker is the less loaded one, so load alone would send these to it.
        forks = [server.post(f"/sessions/{session}/fork")["id"] for _ in range(2)]
        as_released(db, forks[0])
        assert [server.act(fork, keys="w")["step"] for fork in forks] == [7, 7]

        assert plain.stop() == 0
        forget_stopped_workers(db)
        for orphan in (session, forks[0]):
            refused = server.http.post(f"/sessions/{orphan}/act", json={"keys": "w"})
            assert problem(refused) == (409, "checkpoint_mismatch")
            assert "made with puppet, and the server has puppet + turbo" in refused.json()["detail"]

        video = read_mp4(server.get(f"/sessions/{session}/video.mp4").content)
        frame, depth = server.get(last["frame_url"]), server.get(last["depth_url"])
        cloud = server.get(f"/sessions/{session}/cloud.ply")
        assert np.array_equal(Image.open(io.BytesIO(frame.content)), video[-1])
        assert np.allclose(np.load(io.BytesIO(depth.content)), np.full((64, 96), 5), rtol=1e-3)
        assert cloud.content.startswith(b"ply")
        for headers in (frame.headers, depth.headers, cloud.headers):
            assert (headers["Worldengine-Exact"], headers["Cache-Control"]) == ("no", "no-store")

        with Client(server.url) as client:
            old = client.session(session)
            with pytest.raises(CheckpointMismatch):
                old.act("w")
            with pytest.warns(UserWarning, match="exactly"):
                shown = old.frame()
            new = old.continue_(idempotency_key="once")
            assert old.continue_(idempotency_key="once").id == new.id
            view, before = new.view(), old.view()
            assert (view.step, view.prompt, view.settings.seed) == (0, "dusk", 5)
            assert view.intrinsics == before.intrinsics
            assert np.array_equal(new.frame(), shown)
            assert new.act("w").step == 1

        with watch(server, session) as viewer, viewer.steering((0, 0, 3)):
            assert "made with puppet," in viewer.wait_for("status", state="unavailable")["detail"]
            assert viewer.of("reset")[0]["id"] == last["step_id"]
            pool.worker(models=[PUPPET])
            viewer.wait_for("step", parent=last["step_id"])
        assert server.get(last["frame_url"]).content == exact
