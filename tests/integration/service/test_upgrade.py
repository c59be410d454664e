"""Every release opens, continues and deletes the sessions that each earlier one stored.

`tests/data/stores/record.py` made the archives. Add a pair for each release, and never remake one.
"""

import io
import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from tests.support.servers import ROOT, cluster, serve, wait_until
from tests.support.viewers import watch
from worldengine.io.video import read_mp4

ARCHIVES = sorted((ROOT / "tests" / "data" / "stores").glob("*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def upgraded(request, tmp_path_factory):
    """This release's server on the old data, and the folder of the old release's answers."""
    folder = tmp_path_factory.mktemp("upgrade")
    shutil.unpack_archive(request.param, folder, filter="data")
    with ExitStack() as stack:
        if (dump := folder / "redis" / "dump.rdb").exists():
            dump.rename(dump.with_name("appendonly.aof"))  # which may begin with a dump
            pool = stack.enter_context(cluster(folder))
            server = pool.api(key="fixture")
            pool.worker("--size=48x32", models=["preview"])
        else:
            server = stack.enter_context(
                serve(folder, "--size=48x32", models=["preview"], key="fixture")
            )
        yield server.wait_ready(), folder / "expected"


def facts_in(expected):
    return json.loads((expected / "facts.json").read_text())


def includes(new, old):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return all(includes(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)), float)


def test_old_sessions_give_what_they_gave(upgraded):
    server, expected = upgraded
    for name, session in facts_in(expected)["sessions"].items():
        assert includes(
            server.session(session), json.loads((expected / f"{name}.json").read_text())
        )
        video = server.get(f"/sessions/{session}/video.mp4").content
        assert np.array_equal(read_mp4(video), read_mp4(expected / f"{name}-video.mp4"))
        path = server.get(f"/sessions/{session}/trajectory.txt").text
        # 0.1.0 gave fx as a share of a 16:9 picture, and not of these 48×32 frames.
        rows = np.loadtxt(expected / f"{name}-trajectory.txt", skiprows=1, ndmin=2)
        rows[:, 1] *= 32 * 16 / 9 / 48
        np.testing.assert_allclose(
            np.loadtxt(path.splitlines(), skiprows=1, ndmin=2), rows, rtol=1e-8
        )
        # The last frame is drawn again from the snapshot, where another CPU may round otherwise.
        frame, before = pixels(server.frame(session)), (expected / f"{name}.png").read_bytes()
        assert np.abs(frame - pixels(before)).mean() < 0.5


def test_old_acts_links_and_undone_steps_hold(upgraded):
    server, expected = upgraded
    facts = facts_in(expected)
    parent, action = facts["sessions"]["parent"], {"keys": "w", "seconds": 5}
    retried = server.http.post(
        f"/sessions/{parent}/act", json=action, headers={"Idempotency-Key": "first"}
    )
    assert includes(retried.json(), facts["first"])
    assert server.finish(facts["unfinished"]["url"]).json()["step"] == 40
    with watch(server, parent, token=facts["share"], headers={}) as viewer:
        assert viewer.wait_for("reset")["step"] == 21
    redone = server.post(f"/sessions/{parent}/undo", step=facts["undone"]["step_id"])
    assert redone["pose"] == facts["undone"]["pose"]


def test_old_sessions_go_on_and_can_be_deleted(upgraded):
    server, expected = upgraded
    for session in facts_in(expected)["sessions"].values():
        before = server.session(session)["step"]
        fork = server.post(f"/sessions/{session}/fork")["id"]
        assert server.act(session, keys="w")["step"] == before + 1
        assert server.post(f"/sessions/{session}/undo")["step"] == before
        assert server.act(fork, keys="s")["step"] == before + 1

    for session in server.get("/sessions").json()["sessions"]:
        assert server.http.delete(f"/sessions/{session['id']}").status_code == 204
    assert server.get("/sessions").json()["total"] == 0
    wait_until(lambda: not list(server.data.glob("blobs/*/*")), "the blobs to go")
