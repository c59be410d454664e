"""Workers coming and going: admission, draining, hangs, crashes and restarts."""

import os
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.puppet import PUPPET, Gate
from tests.support.redis import free_port
from tests.support.servers import PHOTO, cluster, problem, serve, wait_until
from tests.support.stand_ins import BROKEN
from tests.support.viewers import watch
from worldengine_server.worker.loop import EXIT_HUNG


@pytest.fixture
def pool(tmp_path):
    with cluster(tmp_path) as pool:
        yield pool


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate").shut()


def undisturbed(server, seconds):
    session = server.create()
    server.act(session, keys="w", seconds=seconds)
    return server.frame(session)


def test_readiness_follows_the_workers_and_a_failed_model_says_why(pool):
    server, port = pool.api().wait_listening(), free_port()
    assert problem(server.http.get("/readyz")) == (503, "model_unavailable")
    worker = pool.worker(f"--health-port={port}", models=[BROKEN, PUPPET])
    server.wait_ready().get("/readyz")
    probes = (f"http://127.0.0.1:{port}/{probe}" for probe in ("healthz", "readyz"))
    assert [httpx.get(probe, trust_env=False).status_code for probe in probes] == [200, 503]

    broken, puppet = server.get("/models").json()["models"]
    assert (broken["state"], puppet["state"], puppet["depth_source"]) == (
        "failed",
        "ready",
        "layout",
    )
    refused = server.http.post("/sessions", files={"image": PHOTO.read_bytes()})
    assert problem(refused) == (503, "model_unavailable")
    assert broken["error"] in refused.json()["detail"]
    assert any(broken["error"] in record["message"] for record in worker.records())

    server.act(server.create(model="puppet"), keys="w")
    wait_until(lambda: server.metric("worldengine_stage_seconds_count", stage="model") == 1)
    assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
    assert worker.stop() == 0
    assert server.http.get("/readyz").status_code == 503


def test_a_full_pool_refuses_calls_and_queues_viewers(pool, gate):
    server, _ = pool.ready("--slots=1", models=[PUPPET])
    resting, working = server.create(), server.create()
    running = server.begin(working, keys="w", prompt=gate.prompt)
    gate.wait_reached()

    for refused in (
        server.http.post(f"/sessions/{resting}/act", json={"keys": "w"}),
        server.http.post("/sessions", files={"image": PHOTO.read_bytes()}),
    ):
        assert (*problem(refused), refused.headers["Retry-After"]) == (429, "at_capacity", "1")
    with watch(server, resting) as viewer, viewer.steering((0, 0, 1)):
        viewer.wait_for("status", state="queued", place=1)
        assert server.metric("worldengine_queue_depth") == 1
        patient = {"Prefer": "respond-async"}
        new = server.http.post("/sessions", files={"image": PHOTO.read_bytes()}, headers=patient)
        assert (new.status_code, new.json()["place"]) == (202, 2)
        early = server.http.post(f"/sessions/{new.json()['id']}/act", json={"keys": "w"})
        assert problem(early) == (404, "not_found")
        gate.open()
        viewer.wait_for("settled")
    wait_until(lambda: server.get(new.headers["Location"]).status_code == 200, "the new session")
    assert server.session(new.json()["id"])["step"] == 0
    assert server.finish(running).json()["step"] == server.session(resting)["step"] == 1


def test_idle_sessions_free_their_slot_then_expire_without_a_trace(pool):
    server, _ = pool.ready("--idle-seconds=0.2", models=[PUPPET])
    keys, session = set(pool.redis.client.keys()), server.create()
    server.act(session, keys="w", seconds=1.5)
    wait_until(lambda: server.metric("worldengine_active_sessions") == 0)
    assert not pool.redis.client.exists(f"worldengine:world:{session}")
    server.act(session, keys="w")
    assert server.frame(session) == undisturbed(server, 1.75)
    server.post(f"/sessions/{session}/share")
    server.post(f"/sessions/{session}/fork")

    pool.api(f"--expire-days={1 / 86400}")
    wait_until(lambda: not list(server.data.glob("blobs/*")), "the blobs to go")
    of_the_pool = "pool", "finished", "bell", "probe", "expiry"
    signals = tuple(f"worldengine:{name}".encode() for name in of_the_pool)
    wait_until(lambda: all(key.startswith(signals) for key in {*pool.redis.client.keys()} - keys))


def test_sigterm_hands_an_act_over_and_the_last_worker_finishes_its_own(pool, gate):
    server, *workers = pool.ready(workers=2, models=[PUPPET])
    session, expected = server.create(), undisturbed(server, 6)
    running = server.begin(session, keys="w", seconds=3, prompt=gate.prompt)
    first, second = sorted(workers, key=lambda worker: worker.pid != gate.wait_reached())
    first.signal(signal.SIGTERM)
    wait_until(lambda: server.metric("worldengine_slots") == 32)
    gate.open()
    assert (server.finish(running).json()["step"], first.process.wait(60)) == (12, 0)
    wait_until(lambda: server.metric("worldengine_worker_events_total", event="step") >= 11)
    assert server.metric("worldengine_worker_events_total", event="takeover") == 0

    running = server.begin(session, keys="w", seconds=3, prompt=gate.shut().prompt)
    gate.wait_reached()
    second.signal(signal.SIGTERM)
    wait_until(lambda: server.http.get("/readyz").status_code == 503)
    gate.open()
    assert (server.finish(running).json()["step"], second.process.wait(60)) == (24, 0)
    pool.worker(models=[PUPPET])
    assert server.frame(session) == expected


def test_a_takeover_finds_the_current_world_in_redis(pool):
    server, worker = pool.ready(models=[PUPPET])
    session, expected = server.create(), undisturbed(server, 2.75)
    world = f"worldengine:world:{session}"
    first = pool.redis.client.hgetall(world)
    server.act(session, keys="w", seconds=2.5)
    current = pool.redis.client.hgetall(world)
    assert len(current) == len(first) > len(current.keys() & first.keys()) > 0

    worker.kill()
    for file in current:
        (server.data / "blobs" / session / file.decode()).unlink()
    pool.worker(models=[PUPPET])
    server.act(session, keys="w")
    assert server.frame(session) == expected


def test_a_hung_step_loses_its_lease_and_a_slow_one_keeps_it(pool, gate):
    server, *workers = pool.ready("--hang-seconds=2", workers=2, models=[PUPPET])
    session = server.create()
    server.act(session, keys="w", prompt="sleep 3")
    assert [worker.process.poll() for worker in workers] == [None, None]

    session = server.create()
    running = server.begin(session, keys="w", prompt=f"hang {gate.folder}")
    (hung,) = (worker for worker in workers if worker.pid == gate.wait_reached())
    assert hung.process.wait(60) == EXIT_HUNG
    gate.open()
    assert server.finish(running).json()["step"] == 1


def test_a_session_that_keeps_crashing_workers_is_quarantined(tmp_path):
    with serve(tmp_path, models=[PUPPET]) as server:
        poison, bystander = server.create(), server.create()
        server.act(poison, keys="w")
        running = server.begin(bystander, keys="w", seconds=1, prompt="sleep 0.2")
        response = server.http.post(
            f"/sessions/{poison}/act", json={"keys": "w", "prompt": "crash"}
        )
        assert problem(response) == (409, "quarantined")
        assert sum("starting another" in record["message"] for record in server.records()) == 3
        assert server.finish(running).json()["step"] == 4

        assert problem(server.http.post(f"/sessions/{poison}/fork")) == (409, "quarantined")
        assert server.get(f"/sessions/{poison}/video.mp4").content


def test_embedded_sessions_survive_restarts(tmp_path, gate):
    with serve(tmp_path, models=[PUPPET]) as server:
        session, worker = server.create(), server.worker_pid
        server.act(session, keys="w", seconds=1.5)
        assert server.stop() == 0
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)

        server.start()
        running = server.wait_listening().begin(session, keys="w", seconds=1, prompt=gate.prompt)
        gate.wait_reached()
        server.kill()
        gate.open()
        server.start()
        assert server.wait_listening().finish(running).json()["step"] == 10
        assert server.frame(session) == undisturbed(server, 2.5)
