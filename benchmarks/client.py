"""One step of `preview` through plain HTTP, the Python client and the Gymnasium environment."""

import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.servers import PHOTO, serve
from worldengine_server.client import Client
from worldengine_server.gym import WalkEnv

STEPS = 30


def timed(label, step):
    seconds = []
    for _ in range(STEPS):
        started = perf_counter()
        step()
        seconds.append(perf_counter() - started)
    print(f"  {label}: {1000 * median(seconds):.0f} ms")


def measure(server):
    plain = server.create()
    timed("plain HTTP", lambda: server.act(plain, keys="d"))
    with Client(server.url) as client:
        session = client.create(PHOTO)
        timed("Session.act", lambda: session.act("d"))
    with WalkEnv(PHOTO, server.url, keys=["d"]) as env:
        env.reset()
        timed("WalkEnv.step", lambda: env.step(0))
        timed("WalkEnv.reset", env.reset)


if __name__ == "__main__":
    for size in ("160x96", "832x480"):
        print(size)
        with (
            TemporaryDirectory() as data,
            serve(data, "--size", size, models=["preview"]) as server,
        ):
            measure(server)
