"""Backing up and restoring a running service, and Redis going back in time under one."""

import shutil

import pytest

from tests.support.puppet import PUPPET, Gate
from tests.support.servers import Process, cluster, problem, serve, wait_until
from tests.support.viewers import watch
from worldengine.io.video import read_mp4
from worldengine_server.state import sign_outs
from worldengine_server.state.database import Database


@pytest.fixture(scope="module")
def on_sqlite(tmp_path_factory):
    """A server, and the arguments that name its store."""
    with serve(tmp_path_factory.mktemp("sqlite"), models=[PUPPET]) as server:
        yield server, []


@pytest.fixture(scope="module")
def on_redis(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("redis")) as pool:
        server, _ = pool.ready(models=[PUPPET])
        server.redis = pool.redis
        yield server, [f"--redis={pool.redis.url}"]


def run(service, *arguments):
    """The exit status and the output of a command on a service's store and data."""
    server, store = service
    command = Process(server.data.parent, *arguments, *store)
    return command.process.wait(), command.log.read_text()


def video(server, session):
    return server.get(f"/sessions/{session}/video.mp4").content


def walked(server, seconds):
    session = server.create()
    server.act(session, keys="w", seconds=seconds)
    return session


@pytest.mark.soak
@pytest.mark.parametrize("order", [1, -1], ids=["to redis", "to sqlite"])
def test_a_backup_taken_in_mid_walk_opens_on_the_other_store(on_sqlite, on_redis, tmp_path, order):
    source, target = (on_sqlite, on_redis)[::order]
    old, new = source[0], target[0]
    parent = walked(old, 3)
    fork = old.post(f"/sessions/{parent}/fork", step=6)["id"]
    old.http.delete(f"/sessions/{parent}")
    retry = {
        "url": f"/sessions/{fork}/act",
        "json": {"keys": "d"},
        "headers": {"Idempotency-Key": "k"},
    }
    acted, link = old.http.post(**retry).json(), old.post(f"/sessions/{fork}/share")
    walker = walked(old, 1)
    for _ in range(8):
        old.begin(walker, keys="w", seconds=120)

    assert run(source, "backup", tmp_path / "backup")[0] == 0
    assert old.get(f"/sessions/{walker}").json()["step"] < 4 + 8 * 480
    old.post(f"/sessions/{walker}/undo", step=0)
    assert run(target, "restore", tmp_path / "backup")[0] == 0

    assert (video(new, fork), new.frame(fork)) == (video(old, fork), old.frame(fork))
    assert (new.http.post(**retry).json(), new.post(f"/sessions/{fork}/share")) == (acted, link)
    steps = new.act(walker, keys="w")["step"]
    assert len(read_mp4(video(new, walker))) == 4 * steps
    for server in (old, new):
        for session in (walker, fork):
            server.http.delete(f"/sessions/{session}")


def test_a_restore_under_a_live_worker_is_like_an_undo(on_redis, tmp_path):
    service, gate = on_redis, Gate(tmp_path / "gate").shut()
    server, backup = service[0], tmp_path / "backup"
    session, deleted = walked(server, 2.5), walked(server, 1)
    saved = {key: (video(server, key), server.frame(key)) for key in (session, deleted)}
    files = set((server.data / "blobs" / deleted).iterdir())
    db = Database.open(server.redis.url, str(server.data))
    sign_outs.add(db, "owner", "before")
    assert run(service, "backup", backup) == (0, "Saved 2 of 2 sessions whole.\n")

    sign_outs.add(db, "owner", "since")
    server.http.delete(f"/sessions/{deleted}")
    later, newer = server.act(session, keys="d", seconds=10), walked(server, 1)
    running = server.begin(session, keys="w", prompt=gate.prompt)
    gate.wait_reached()
    with watch(server, session) as viewer:
        assert run(service, "restore", backup)[0] == 0
        viewer.wait_for("reset", step=10)
    assert problem(server.finish(running)) == (409, "undone")
    assert {key: (video(server, key), server.frame(key)) for key in saved} == saved
    assert set((server.data / "blobs" / deleted).iterdir()) == files
    assert sign_outs.includes(db, "owner", "since")
    assert server.act(session, keys="w", prompt="")["step"] == 11
    assert server.session(newer)["step"] == 4
    assert server.post(f"/sessions/{session}/undo", step=later["step_id"])["step"] == 50


@pytest.mark.soak
def test_the_commands_say_what_they_could_not_do(on_sqlite, on_redis, tmp_path):
    server, backup = on_redis[0], tmp_path / "backup"
    whole, damaged = walked(server, 1), walked(server, 1)
    status, output = run((server, []), "backup", backup)
    assert (status, "--redis" in output) == (1, True)
    run(on_redis, "backup", backup)
    status, output = run(on_redis, "backup", backup)
    assert (status, "new folder" in output) == (1, True)

    lost = next(backup.glob(f"blobs/{damaged}/step-*"))
    lost.write_bytes(b"")
    status, output = run(on_sqlite, "restore", backup, f"--session={damaged}")
    assert (status, lost.name in output) == (1, True)
    assert on_sqlite[0].http.get(f"/sessions/{whole}").status_code == 404
    assert video(on_sqlite[0], damaged) == video(server, damaged)
    (backup / "blobs" / "index.json.gz").unlink()
    assert "unfinished" in run(on_redis, "restore", backup)[1]


def test_workers_and_viewers_recover_when_redis_goes_back(on_redis, tmp_path):
    server, _ = on_redis
    expected = server.frame(walked(server, 2.75))
    redis, session = server.redis, walked(server, 2.5)
    # As if the worker had claimed the session anew since: the old copy has another fence.
    fence = redis.client.hget("worldengine:fences", session)
    redis.client.hset("worldengine:fences", session, '"older"')
    shutil.copytree(redis.folder, tmp_path / "old")
    redis.client.hset("worldengine:fences", session, fence)
    server.act(session, keys="d", seconds=10)

    with watch(server, session) as viewer:
        redis.kill()
        shutil.rmtree(redis.folder)
        shutil.copytree(tmp_path / "old", redis.folder)
        redis.start()
        viewer.wait_for("reset", step=10)
        wait_until(lambda: server.http.get("/readyz").is_success, "readiness")
        step = server.act(session, keys="w")
        viewer.wait_for("step", id=step["step_id"])
    assert server.frame(session) == expected
