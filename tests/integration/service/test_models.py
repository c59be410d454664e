"""The released models through HTTP, on tiny seeded checkpoints in the released layout."""

import pytest

from tests.support.checkpoints import RELEASED, SIZE, tiny_weights
from tests.support.servers import serve
from worldengine.io.video import read_mp4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    options = "--device=cpu", f"--weights={tiny_weights()}", "--size={}x{}".format(*SIZE)
    env = {"XDG_CACHE_HOME": str(folder)}
    with serve(folder, *options, models=RELEASED, env=env) as server:
        yield server


@pytest.mark.parametrize("model", RELEASED)
def test_a_photo_becomes_an_mp4(server, model):
    session = server.create(model=model, prompt="a trail", steps=2)
    first, second = server.act(session, keys="w"), server.act(session, keys="d")
    frames = read_mp4(server.get(f"/sessions/{session}/video.mp4").content)
    count = 20 if model == "magicworld-fast" else 64
    assert frames.shape == (count, SIZE[1], SIZE[0], 3)
    assert len(first["poses"] + second["poses"]) == count
    assert frames.std(axis=0).mean() > 1


def test_the_answers_say_what_had_no_effect(server):
    session = server.create(model="magicworld-fast", steps=1, guidance=3, prompt="a trail")
    idle = "The setting guidance has no effect on magicworld-fast."
    assert server.session(session)["warnings"] == [idle]
    cut = "The prompt is too long for magicworld-fast: its last 4 tokens are unread."
    assert server.act(session, keys="w", prompt="a trail at dusk")["warnings"] == [idle, cut]
    assert server.session(server.create(model="magicworld", guidance=3))["warnings"] == []


@pytest.mark.parametrize("model", ["magicworld", "magicworld-fast"])
def test_memory_changes_the_frames_and_survives_a_fork(server, model):
    def go_on(session):
        server.act(session, keys="a", seconds=2)
        return server.frame(session)

    on, off = (server.create(model=model, steps=2, memory=memory) for memory in (True, False))
    for session in (on, off):
        server.act(session, keys="wd", seconds=2.5)
    fork = server.post(f"/sessions/{on}/fork")["id"]
    assert go_on(fork) == go_on(on) != go_on(off)
