"""Damaged blobs, idle sessions, expiry and a full Redis, on one pool."""

import time
from datetime import datetime

import pytest

from tests.support.puppet import PUPPET
from tests.support.servers import PHOTO, cluster, problem, wait_until
from tests.support.viewers import watch
from worldengine.io.video import read_mp4
from worldengine_server.state.archiving import Archiver
from worldengine_server.state.database import Database
from worldengine_server.state.records import LEASES, SNAPSHOTS

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-99]),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(range(9))),
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("pool")) as pool:
        pool.server, _ = pool.ready("--idle-seconds=0", models=[PUPPET])
        pool.db = Database.open(pool.redis.url, str(pool.server.data))
        yield pool


@pytest.fixture
def server(pool):
    return pool.server


def resting(pool, seconds=2.5):
    """A session of four steps a second that no worker holds, and its act's steps by number."""
    session = pool.server.create()
    steps = pool.server.act(session, keys="w", seconds=seconds)["steps"]
    rest(pool, session)
    return session, {step["step"]: step["id"] for step in steps}


def rest(pool, session):
    wait_until(lambda: not pool.db.get(LEASES, session), "the worker to let go")


def parts(pool, session, number):
    """The files of the snapshot at a step."""
    (found,) = (m for m in pool.db.all(SNAPSHOTS.of(session)).values() if m.number == number)
    return {part: pool.server.data / "blobs" / session / file for part, file in found.files.items()}


@pytest.fixture(scope="module")
def undisturbed(pool):
    """The video of ten steps, and the frame after one more."""
    server, (session, _) = pool.server, resting(pool)
    video = server.get(f"/sessions/{session}/video.mp4").content
    server.act(session, keys="w")
    return video, server.frame(session)


def test_damaged_video_is_made_again(pool, server, undisturbed):
    session, steps = resting(pool)
    for number, damage in zip((1, 4, 5, 10), DAMAGE.values(), strict=True):
        damage(server.data / "blobs" / session / f"step-{steps[number]}")
    assert server.get(f"/sessions/{session}/video.mp4").content == undisturbed[0]
    assert (
        sum(
            record.get("session") == session and "again" in record["message"]
            for record in server.records()
        )
        == 4
    )


def test_a_stream_opens_on_a_damaged_step_and_map(pool, server):
    session, steps = resting(pool)
    for number in (8, 10):
        DAMAGE["empty"](server.data / "blobs" / session / f"step-{steps[number]}")
    with watch(server, session) as viewer:
        assert viewer.wait_for("reset")["id"] == steps[10]
        assert viewer.wait_for("map")["parts"]["points"]


def test_a_damaged_snapshot_gives_way_to_an_older_one_and_is_mended(pool, server, undisturbed):
    session, _ = resting(pool)
    files = [parts(pool, session, 8)["view"], parts(pool, session, 4)["rollout/past"]]
    before = [file.read_bytes() for file in files]
    DAMAGE["missing"](files[0])
    DAMAGE["changed"](files[1])
    for walker in (server.post(f"/sessions/{session}/fork")["id"], session):
        server.act(walker, keys="w")
        assert server.frame(walker) == undisturbed[1]
    assert [file.read_bytes() for file in files] == before


def test_the_photo_and_the_log_are_enough(pool, server, undisturbed):
    session, _ = resting(pool)
    photo = parts(pool, session, 0)["view"]
    for file in set(photo.parent.iterdir()) - {photo, photo.with_name("scene")}:
        file.unlink()
    assert server.get(f"/sessions/{session}/video.mp4").content == undisturbed[0]
    server.act(session, keys="w")
    assert server.frame(session) == undisturbed[1]


def test_a_cloud_is_never_rebuilt_from_less_than_the_whole_photo(pool, server):
    session, _ = resting(pool, 0.5)
    colours = parts(pool, session, 0)["cloud/0/view"]
    colours.unlink()
    colours.with_name("scene").unlink()
    assert problem(server.http.post(f"/sessions/{session}/act", json={"keys": "w"}))[0] == 410


def test_what_cannot_be_rebuilt_is_named_and_the_rest_goes_on(pool, server, undisturbed):
    session, steps = resting(pool)
    photo = parts(pool, session, 0)["view"]
    photo.unlink()
    (photo.parent / f"step-{steps[2]}").unlink()
    response = server.http.get(f"/sessions/{session}/video.mp4")
    assert problem(response) == (410, "damaged")
    assert "step 2 " in response.json()["detail"]
    assert photo.name in response.json()["detail"]
    server.act(session, keys="w")
    assert server.frame(session) == undisturbed[1]
    assert server.http.delete(f"/sessions/{session}").status_code == 204
    wait_until(lambda: not photo.parent.exists(), "the sweep")


def held_in_redis(pool, session):
    client = pool.redis.client
    return sum(client.memory_usage(key, samples=0) for key in client.keys(f"*:{session}"))


def test_an_idle_session_is_flat_in_redis_and_loses_nothing(pool, server):
    session, url = server.create(), "/sessions/{}/act"
    acts = [
        server.http.post(url.format(session), json={"keys": "w"}, headers={"Idempotency-Key": key})
        for key in "abcdefghijkl"
    ]
    server.act(session, keys="w", seconds=30)
    exports = [f"/sessions/{session}/{name}" for name in ("video.mp4", "trajectory.txt")]
    before = [server.get(export).content for export in exports]
    rest(pool, session)
    Archiver(pool.db).run()
    # The manifests of its snapshots and a few loose rows. The log was 170 KB.
    assert held_in_redis(pool, session) < 20_000

    for copy in (server.data / "blobs").glob(f"*-{session}/*-a"):
        DAMAGE["cut"](copy)
    assert [server.get(export).content for export in exports] == before
    again = server.http.post(
        url.format(session), json={"keys": "w"}, headers={"Idempotency-Key": "c"}
    )
    assert again.json() == acts[2].json() == server.get(acts[2].json()["url"]).json()

    fork = server.post(f"/sessions/{session}/fork", step=12)["id"]
    server.http.delete(f"/sessions/{session}")
    server.act(fork, keys="w")
    assert len(read_mp4(server.get(f"/sessions/{fork}/video.mp4").content)) == 13 * 4
    wait_until(lambda: len(pool.db.store.keys(f"steps:{session}")) <= 9)
    server.http.delete(f"/sessions/{fork}")
    wait_until(lambda: not list(server.data.glob(f"blobs/*{session}")), "the sweep")
    assert held_in_redis(pool, session) == 0


def test_a_full_redis_is_named_and_still_reads_and_deletes(pool, server, undisturbed):
    (session, _), (other, _) = resting(pool), resting(pool, 0.25)
    frame = server.frame(session)
    pool.redis.client.hset("worldengine:used", session, time.time() - 1000)
    pool.redis.client.config_set("maxmemory", 1)
    try:
        for refused in (
            server.http.post(f"/sessions/{session}/act", json={"keys": "w"}),
            server.http.post(f"/sessions/{session}/fork"),
            server.http.post("/sessions", files={"image": PHOTO.read_bytes()}),
        ):
            assert problem(refused) == (507, "disk_full")
            assert "Redis is full" in refused.json()["detail"]
        server.wait_unready("store", "full", "Redis is full")
        assert server.get(f"/sessions/{session}/video.mp4").content == undisturbed[0]
        assert server.frame(session) == frame
        with watch(server, session) as viewer:
            assert viewer.wait_for("reset")["step"] == 10
        assert server.http.delete(f"/sessions/{other}").status_code == 204
        assert not (server.data / "blobs" / other).exists()
    finally:
        pool.redis.client.config_set("maxmemory", 0)
    server.act(session, keys="w")
    assert server.frame(session) == undisturbed[1]
    wait_until(lambda: server.http.get("/readyz").is_success, "readiness")


def test_only_a_chosen_expiry_deletes_and_it_is_shown_and_logged(pool, server):
    session = server.create()

    def listed():
        return {view["id"]: view for view in server.get("/sessions").json()["sessions"]}

    pool.redis.client.hset("worldengine:used", session, time.time() - 400 * 86400)
    pool.api("--expire-days=0").wait_listening()
    assert listed()[session]["expires"] is None

    started = time.time()
    expiring = pool.api(f"--expire-days={2 / 86400}")
    date = wait_until(lambda: listed()[session]["expires"], "the date")
    assert datetime.fromisoformat(date).timestamp() > started + 1
    wait_until(lambda: session not in listed(), "the expiry")
    assert time.time() > started + 2
    wait_until(lambda: any(record.get("session") == session for record in expiring.records()))
    expiring.kill()
