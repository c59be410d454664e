"""`preview` through REST, what the service adds to a step, every route, and failover."""

import signal
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support import traffic
from tests.support.puppet import PUPPET
from tests.support.servers import checked, cluster, serve, wait_until
from tests.support.viewers import watch

MODELS = "preview", PUPPET
LONG_MINUTES = 30


def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - started, result


def preview(server, store):
    starts = [timed(server.create) for _ in range(5)]
    session = starts[-1][1]
    seconds, long = timed(server.act, session, keys="wd", seconds=10)
    singles = [timed(server.act, session, keys="wd") for _ in range(40)]
    walls = [wall for wall, _ in singles]
    encoding = median(result["timings"]["encode"] for _, result in singles)
    added = median(wall - r["timings"]["model"] - r["timings"]["encode"] for wall, r in singles)
    overlapped = (seconds - long["timings"]["model"]) / len(long["steps"])
    print(f"\npreview at 832x480 on {store}")
    print(f"  new session            {median(wall for wall, _ in starts) * 1000:6.0f} ms")
    print(f"  one long act           {len(long['poses']) / seconds:6.1f} fps")
    print(f"  one step for each call {4 / median(walls):6.1f} fps")
    print(f"  added to a lone step   {added * 1000:6.1f} ms, and {encoding * 1000:.1f} ms of H.264")
    print(f"  added in a long act    {overlapped * 1000:6.1f} ms a step, H.264 included")


def redis_commands(redis, server):
    session = server.create()
    print(f"  commands for a step    {traffic.per_act(redis, server, session, acts=96):6.1f}")
    print(f"  commands a live second {traffic.per_live_second(redis, server, session, 10):6.1f}")


def route_times(server, session):
    base, times = f"/sessions/{session}", {}

    def call(name, method, url, **request):
        seconds, response = timed(server.http.request, method, url, **request)
        times.setdefault(name, []).append(seconds)
        return checked(response)

    def open_stream():
        with watch(server, session) as viewer:
            return viewer.of("reset")[0]["at"], viewer.of("map")[0]["at"]

    for _ in range(5):
        act = call("act", "POST", f"{base}/act", json={"keys": "w"}).json()
        call("poll an act", "GET", act["url"])
        for url in (act["video_url"], act["frame_url"], act["depth_url"]):
            call(f"step {url.rpartition('/')[2]}", "GET", url)
        call("thumbnail.jpg", "GET", call("get", "GET", base).json()["thumbnail_url"])
        call("list", "GET", "/sessions")
        call("undo", "POST", f"{base}/undo")
        call("share", "POST", f"{base}/share")
        call(
            "delete a fork",
            "DELETE",
            f"/sessions/{call('fork', 'POST', f'{base}/fork').json()['id']}",
        )
        started = time.monotonic()
        for name, at in zip(("stream to picture", "stream to map"), open_stream(), strict=True):
            times.setdefault(name, []).append(at - started)
    for export in ("video.mp4", "trajectory.txt", "cloud.ply"):
        call(export, "GET", f"{base}/{export}")
    call("delete", "DELETE", base)
    return {name: median(seconds) for name, seconds in times.items()}


def routes(server):
    """The model costs next to nothing, so these are the service's own times."""
    short, long = server.create(model="puppet"), server.create(model="puppet")
    server.act(short, keys="w", seconds=5)
    for _ in range(LONG_MINUTES // 2):
        server.act(long, keys="w", seconds=120)
    print(f"\nroutes on Redis, 96x64     5 s  {LONG_MINUTES} min")
    shorts, longs = route_times(server, short), route_times(server, long)
    for name in shorts:
        print(f"  {name:20}{shorts[name] * 1000:8.1f}{longs[name] * 1000:8.1f} ms")


def failover(pool, server, worker):
    print("\nlongest gap between a live viewer's steps, preview at 832x480, rebuild included")
    with watch(server, server.create()) as viewer, viewer.steering(to_and_fro=True):

        def gap(name, fault):
            steps_before = len(viewer.of("step"))
            wait_until(lambda: len(viewer.of("step")) > steps_before + 4)
            first = len(viewer.of("step")) - 1
            fault()
            wait_until(lambda: len(viewer.of("step")) > first + 4)
            times = [step["at"] for step in viewer.of("step")[first:]]
            print(f"  {name:20}{max(b - a for a, b in pairwise(times)):6.1f} s")

        for number in (signal.SIGKILL, signal.SIGSTOP):
            standby = pool.worker(models=MODELS)
            server.wait_workers(2 * len(MODELS))
            gap(number.name, partial(worker.signal, number))
            worker = standby
        gap("Redis restart", lambda: (pool.redis.kill(), pool.redis.start()))


def main():
    with TemporaryDirectory() as folder:
        with serve(Path(folder, "embedded"), models=MODELS) as server:
            preview(server, "SQLite")
        with cluster(Path(folder, "pool")) as pool:
            server, worker = pool.ready(models=MODELS)
            preview(server, "Redis")
            redis_commands(pool.redis, server)
            routes(server)
            failover(pool, server, worker)


if __name__ == "__main__":
    main()
