"""Long and crowded runs of `preview` at full size. Each prints its figures."""

import socket
import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from tests.support.servers import cluster, wait_until
from tests.support.viewers import open_stream, watch

pytestmark = pytest.mark.soak

MB = 1e6


@pytest.fixture
def pool(tmp_path):
    with cluster(tmp_path) as pool:
        yield pool


def resident_mb(process):
    return psutil.Process(process.pid).memory_info().rss / MB


def test_two_hundred_viewers_slow_nobody_though_some_stop_reading(pool):
    server, _ = pool.ready(models=["preview"])
    session = server.create()

    def pace(driver, seconds):
        first = len(driver.of("step"))
        for turn in range(seconds // 2):
            with driver.steering((30 * (-1) ** turn, 0, 0), number=turn):
                time.sleep(2)
        return 4 / np.median(np.diff([step["at"] for step in driver.of("step")[first:]]))

    with watch(server, session) as driver, ExitStack() as stack:
        alone = pace(driver, 10)
        readers = [
            stack.enter_context(watch(server, session, keep_parts=False)) for _ in range(149)
        ]
        for _ in range(50):
            deaf = stack.enter_context(open_stream(server, session, max_queue=1, close_timeout=0))
            deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(lambda: server.metric("worldengine_viewers") == 200, "all the viewers")
        crowded = pace(driver, 40)
        wait_until(lambda: server.metric("worldengine_viewers") == 150, "the deaf to be dropped")
        print(f"\nLive: {alone:.1f} fps alone, {crowded:.1f} fps with 200 viewers")
        assert crowded > 0.9 * alone
        last = driver.of("step")[-1]["id"]
        for reader in readers:
            reader.wait_for("step", id=last)
            assert len(reader.of("reset")) == 1


def test_memory_is_flat_over_two_hundred_sessions(pool):
    server, worker = pool.ready(models=["preview"])

    def after(cycles):
        for _ in range(cycles):
            session = server.create()
            with watch(server, session):
                server.get(server.act(session, keys="w")["frame_url"])
            server.http.delete(f"/sessions/{session}")
        redis_mb = pool.redis.client.info("memory")["used_memory"] / MB
        return np.array([resident_mb(server), resident_mb(worker), redis_mb])

    early, late = after(50), after(200)
    print(f"\nMB in API, worker, Redis: {early.round(1)} before 200 cycles, {late.round(1)} after")
    assert (late < 1.1 * early + 2).all()
    assert not list(server.data.glob("blobs/*"))


def test_half_an_hour_stays_small_and_as_fast_as_its_start(pool):
    server, _ = pool.ready(models=["preview"])
    old, random, redis_mb = server.create(), np.random.default_rng(0), []

    def wander(until_step):
        while server.session(old)["step"] < until_step:
            server.act(old, keys=random.choice(["w", "w", "wa", "wd", "a", "d", "q"]), seconds=4)
            redis_mb.append(pool.redis.client.info("memory")["used_memory"] / MB)

    wander(2000)
    young, seconds = server.create(), []
    server.act(young, keys="w", seconds=5)
    # The two take turns, so that whatever else the machine does weighs on both.
    for session in [old, young] * 32:
        started = time.perf_counter()
        server.act(session, keys="wd")
        seconds.append(time.perf_counter() - started)
    late, early = np.median(np.reshape(seconds, (-1, 2)), axis=0)
    print(f"\nStep 2,000 costs {late / early:.2f} of step 20 ({late * 1000:.0f} ms)")
    server.http.delete(f"/sessions/{young}")

    wander(30 * 60 * 4)
    blobs_mb = sum(path.stat().st_size for path in server.data.glob("blobs/*/*")) / MB
    print(f"30 minutes: at most {max(redis_mb):.0f} MB in Redis, {blobs_mb:.0f} MB of blobs")
    for export in ("video.mp4", "trajectory.txt", "cloud.ply"):
        started = time.perf_counter()
        with server.http.stream("GET", f"/sessions/{old}/{export}") as response:
            size = sum(map(len, response.raise_for_status().iter_raw())) / MB
        print(f"{export}: {size:.0f} MB in {time.perf_counter() - started:.1f} s")
    assert max(redis_mb) < 100
    assert blobs_mb < 1000
    assert late < 1.2 * early
