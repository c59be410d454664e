"""Backing up and restoring a running service, and Redis going back in time under one."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support.puppet import PUPPET, Gate
from tests.support.servers import Process, cluster, problem, serve, wait_until
from tests.support.viewers import watch
from worldengine.io.video import read_mp4


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """A server for each store, with the arguments that name the store."""
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("sqlite")
        embedded = stack.enter_context(serve(folder, models=[PUPPET], ready=False))
        pool = stack.enter_context(cluster(tmp_path_factory.mktemp("redis")))
        replica, _ = pool.ready(models=[PUPPET])
        replica.redis = pool.redis
        yield {
            "sqlite": (embedded.wait_ready(), []),
            "redis": (replica, [f"--redis={pool.redis.url}"]),
        }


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


@pytest.mark.parametrize(("source", "target"), [("sqlite", "redis"), ("redis", "sqlite")])
def test_a_backup_taken_in_mid_walk_opens_on_the_other_store(services, tmp_path, source, target):
    (old, _), (new, _) = services[source], services[target]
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

    assert run(services[source], "backup", tmp_path / "backup")[0] == 0
    assert old.get(f"/sessions/{walker}").json()["step"] < 4 + 8 * 480
    old.post(f"/sessions/{walker}/undo", step=0)
    assert run(services[target], "restore", tmp_path / "backup")[0] == 0

    assert (video(new, fork), new.frame(fork)) == (video(old, fork), old.frame(fork))
    assert (new.http.post(**retry).json(), new.post(f"/sessions/{fork}/share")) == (acted, link)
    steps = new.act(walker, keys="w")["step"]
    assert len(read_mp4(video(new, walker))) == 4 * steps
    assert not any("snapshot" in record["message"] for record in new.records())
    for server in (old, new):
        for session in (walker, fork):
            server.http.delete(f"/sessions/{session}")


def test_a_restore_under_a_live_worker_is_like_an_undo(services, tmp_path):
    service, gate = services["redis"], Gate(tmp_path / "gate").shut()
    server, backup = service[0], tmp_path / "backup"
    session, deleted = walked(server, 2.5), walked(server, 1)
    saved = {key: (video(server, key), server.frame(key)) for key in (session, deleted)}
    assert run(service, "backup", backup) == (0, "Saved 2 of 2 sessions whole.\n")

    server.http.delete(f"/sessions/{deleted}")
    later, newer = server.act(session, keys="d", seconds=10), walked(server, 1)
    running = server.begin(session, keys="w", prompt=gate.prompt)
    gate.wait_reached()
    with watch(server, session) as viewer:
        assert run(service, "restore", backup)[0] == 0
        viewer.wait_for("reset", step=10)
    assert problem(server.finish(running)) == (409, "undone")
    assert {key: (video(server, key), server.frame(key)) for key in saved} == saved
    assert server.act(session, keys="w", prompt="")["step"] == 11
    assert server.session(newer)["step"] == 4
    assert server.post(f"/sessions/{session}/undo", step=later["step_id"])["step"] == 50

    status, output = run((server, []), "backup", tmp_path / "empty")
    assert (status, "--redis" in output) == (1, True)
    status, output = run(service, "backup", backup)
    assert (status, "new folder" in output) == (1, True)
    lost = next(backup.glob(f"blobs/{deleted}/step-*"))
    lost.write_bytes(b"")
    status, output = run(services["sqlite"], "restore", backup, f"--session={deleted}")
    assert (status, lost.name in output, session in output) == (1, True, False)
    (backup / "blobs" / "index.json.gz").unlink()
    assert "unfinished" in run(service, "restore", backup)[1]


def test_workers_and_viewers_recover_when_redis_goes_back(services, tmp_path):
    server, _ = services["redis"]
    redis, session, expected = server.redis, walked(server, 2.5), walked(server, 2.75)
    expected = server.frame(expected)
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
