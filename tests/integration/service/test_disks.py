"""Data on a real file system that fills up or turns read-only."""

import pytest

from tests.support.disk import small_disk
from tests.support.puppet import PUPPET
from tests.support.servers import cluster, problem, serve, wait_until
from tests.support.viewers import watch


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "data") as disk:
        yield disk


def everything(server, session):
    view = server.session(session)
    files = [f"/sessions/{session}/{name}" for name in ("video.mp4", "trajectory.txt", "cloud.ply")]
    files += [view[name] for name in ("frame_url", "depth_url", "thumbnail_url")]
    with watch(server, session) as viewer:
        picture = viewer.wait_for("reset")["parts"]["picture"]
    return [picture, *(server.get(url).content for url in files)]


def two_sessions(server):
    sessions = server.create(), server.create()
    for session in sessions:
        server.act(session, keys="w", seconds=2)
    return sessions


def test_a_full_disk_is_named_and_still_reads_and_deletes(tmp_path, disk):
    options = {"prefix": disk.enter, "env": {"TMPDIR": str(disk.folder)}, "models": [PUPPET]}
    with serve(tmp_path, **options) as server:
        kept, deleted = two_sessions(server)
        before = everything(server, kept)
        disk.fill()
        refused = server.http.post(f"/sessions/{kept}/act", json={"keys": "w"})
        assert problem(refused) == (507, "disk_full")
        server.wait_unready("data", "full", "is full")
        assert everything(server, kept) == before
        disk.fill()
        assert server.http.delete(f"/sessions/{deleted}").status_code == 204
        assert not (disk.seen / "blobs" / deleted).exists()

        server.kill()
        disk.fill()
        server.start()
        assert server.wait_listening().get(f"/sessions/{kept}/video.mp4").content == before[1]
        disk.free()
        assert server.act(kept, keys="w")["step"] == 9
        wait_until(lambda: server.http.get("/readyz").is_success, "readiness")


@pytest.mark.soak
def test_read_only_data_is_named_and_its_deletions_are_finished_later(tmp_path, disk):
    with cluster(tmp_path) as pool:
        server = pool.api(prefix=disk.enter)
        pool.worker(prefix=disk.enter, models=[PUPPET])
        kept, deleted = two_sessions(server.wait_ready())
        before = everything(server, kept)
        disk.remount("ro")
        refused = server.http.post(f"/sessions/{kept}/act", json={"keys": "w"})
        assert problem(refused) == (503, "data_unavailable")
        server.wait_unready("data", "unavailable", "Read-only file system")
        assert everything(server, kept) == before
        assert server.http.delete(f"/sessions/{deleted}").status_code == 204
        assert server.metric("worldengine_pending_deletions") == 1
        assert any(
            record.get("session") == deleted and "--data" in record["message"]
            for record in server.records()
        )

        disk.remount("rw")
        wait_until(lambda: not (disk.seen / "blobs" / deleted).exists(), "the sweep")
        assert server.act(kept, keys="w")["step"] == 9


@pytest.mark.soak
def test_a_delete_frees_a_redis_that_shares_the_full_disk(tmp_path, disk):
    (disk.seen / "redis").mkdir()
    (tmp_path / "redis").symlink_to(disk.seen / "redis")
    with cluster(tmp_path) as pool:
        server = pool.api(prefix=disk.enter)
        pool.worker(prefix=disk.enter, models=[PUPPET])
        deleted = server.wait_ready().create()
        server.act(deleted, keys="w", seconds=30)
        fork = server.post(f"/sessions/{deleted}/fork", step=8)["id"]
        video = server.get(f"/sessions/{fork}/video.mp4").content
        pool.redis.client.hset("worldengine:used", fork, 1)
        disk.fill()
        server.wait_unready("store", "full", "Redis cannot save")
        assert server.get(f"/sessions/{fork}/video.mp4").content == video
        with watch(server, fork) as viewer:
            assert viewer.wait_for("reset")["step"] == 8
        assert server.http.delete(f"/sessions/{deleted}").status_code == 204
        assert [view["id"] for view in server.get("/sessions").json()["sessions"]] == [fork]
        assert len(list((disk.seen / "blobs" / deleted).iterdir())) == 9
